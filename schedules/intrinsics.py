"""The few instructions that LLVM would not choose by itself."""

import tvm_ffi
from tvm import tirx
from tvm.ir import Expr, TensorLoad

from tvm_rnn.schedules.settings import Machine

IMPORTS = "tvm_rnn.imports"  # the attribute of a function that calls a wrapper in LLVM's own language


def bounded(machine: Machine, x: Expr, bound: Expr, above: bool) -> Expr:
    """A minimum or maximum that keeps a NaN in x, which TVM's own would lose. It is one instruction."""
    if machine.neon:
        return tirx.call_llvm_pure_intrin(x.ty, "llvm.minimum" if above else "llvm.maximum", x, bound)
    return tirx.Select(x > bound if above else x < bound, bound, x)


def dot4(machine: Machine, total: Expr, x: Expr, weight: Expr) -> Expr:
    """Each lane gains the dot product of four pairs of bytes, in the form that `machine` asks for."""
    lanes = total.ty.dtype.lanes
    if lanes > machine.lanes:
        parts = [list(range(start, start + machine.lanes)) for start in range(0, lanes, machine.lanes)]
        same_x = tirx.Broadcast(x.value, machine.lanes)
        totals = [dot4(machine, tirx.Shuffle([total], part), same_x, tirx.Shuffle([weight], part)) for part in parts]
        return tirx.Shuffle(totals, list(range(lanes)))
    if machine.dot == "plain":
        return sum((_byte(x, index) * _byte(weight, index) for index in range(4)), total)
    x, weight = (tirx.reinterpret(f"int8x{4 * lanes}", words) for words in (x, weight))
    return {"sdot": _sdot, "smull": _smull, "vnni": _vnni, "maddubs": _maddubs}[machine.dot](total, x, weight)


def _byte(words: Expr, index: int) -> Expr:
    return (words << (24 - 8 * index)) >> 24


# ld1 fills four registers in fewer micro-operations than two ldp, and those bound a product of one row on a
# Cortex-A76. LLVM never chooses it, and TIR cannot hold the structure that it returns, hence the wrapper.
_LOAD_FOUR = """
declare {<4 x i32>, <4 x i32>, <4 x i32>, <4 x i32>} @llvm.aarch64.neon.ld1x4.v4i32.p0(ptr)
define <16 x i32> @tvm_rnn_load_four(ptr %address) alwaysinline {
  %all = call {<4 x i32>, <4 x i32>, <4 x i32>, <4 x i32>} @llvm.aarch64.neon.ld1x4.v4i32.p0(ptr %address)
  %a = extractvalue {<4 x i32>, <4 x i32>, <4 x i32>, <4 x i32>} %all, 0
  %b = extractvalue {<4 x i32>, <4 x i32>, <4 x i32>, <4 x i32>} %all, 1
  %c = extractvalue {<4 x i32>, <4 x i32>, <4 x i32>, <4 x i32>} %all, 2
  %d = extractvalue {<4 x i32>, <4 x i32>, <4 x i32>, <4 x i32>} %all, 3
  %with_a = call <16 x i32> @llvm.vector.insert.v16i32.v4i32(<16 x i32> poison, <4 x i32> %a, i64 0)
  %with_b = call <16 x i32> @llvm.vector.insert.v16i32.v4i32(<16 x i32> %with_a, <4 x i32> %b, i64 4)
  %with_c = call <16 x i32> @llvm.vector.insert.v16i32.v4i32(<16 x i32> %with_b, <4 x i32> %c, i64 8)
  %with_d = call <16 x i32> @llvm.vector.insert.v16i32.v4i32(<16 x i32> %with_c, <4 x i32> %d, i64 12)
  ret <16 x i32> %with_d
}
"""


def with_loads_of_four(function: tirx.PrimFunc, buffer: str) -> tirx.PrimFunc:
    """Reads each 64 bytes of the named buffer with one NEON instruction."""

    def load(node: TensorLoad) -> Expr:
        if node.source.name != buffer or node.ty.dtype.itemsize != 64:
            return node
        address = tirx.address_of(tirx.BufferLoad(node.source, [node.indices[0].base]))
        return tirx.reinterpret(node.ty.dtype, tirx.call_pure_extern("int32x16", "tvm_rnn_load_four", address))

    return function.with_body(tvm_ffi.structural_map(function.body, (TensorLoad, load))).with_attr(IMPORTS, _LOAD_FOUR)


def _sdot(total: Expr, x: Expr, weight: Expr) -> Expr:
    return tirx.call_llvm_pure_intrin("int32x4", "llvm.aarch64.neon.sdot", total, weight, x)


def _smull(total: Expr, x: Expr, weight: Expr) -> Expr:
    """ARMv8.0: smull, smull2, addp and sadalp. Values are within ±127, so two products fit in 16 bits."""
    products = x.astype("int16x16") * weight.astype("int16x16")
    pairs = tirx.Shuffle([products], list(range(0, 16, 2))) + tirx.Shuffle([products], list(range(1, 16, 2)))
    return total + tirx.call_llvm_pure_intrin("int32x4", "llvm.aarch64.neon.saddlp", pairs)


def _vnni(total: Expr, x: Expr, weight: Expr) -> Expr:
    return tirx.call_llvm_pure_intrin(
        total.ty, f"llvm.x86.avx512.vpdpbusd.{32 * total.ty.dtype.lanes}", total, weight, x
    )


def _maddubs(total: Expr, x: Expr, weight: Expr) -> Expr:
    lanes = total.ty.dtype.lanes
    of_bytes, of_words = {
        8: ("llvm.x86.avx2.pmadd.ub.sw", "llvm.x86.avx2.pmadd.wd"),
        16: ("llvm.x86.avx512.pmaddubs.w.512", "llvm.x86.avx512.pmaddw.d.512"),
    }[lanes]
    pairs = tirx.call_llvm_pure_intrin(f"int16x{2 * lanes}", of_bytes, weight, x)
    ones = tirx.Broadcast(tirx.const(1, "int16"), 2 * lanes)
    return _in_order(total + tirx.call_llvm_pure_intrin(total.ty, of_words, pairs, ones))


def _in_order(total: Expr) -> Expr:
    """Costs no instruction. Without it LLVM regroups a chain of integer additions, and runs out of registers."""
    floats = tirx.reinterpret(f"float32x{total.ty.dtype.lanes}", total)
    return tirx.reinterpret(total.ty.dtype, tirx.call_llvm_pure_intrin(floats.ty, "llvm.arithmetic.fence", floats))
