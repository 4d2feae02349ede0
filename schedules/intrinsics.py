"""The few instructions that LLVM would not choose by itself."""

from tvm import tirx
from tvm.ir import Expr

from tvm_rnn.schedules.settings import Machine


def bounded(machine: Machine, x: Expr, bound: Expr, above: bool) -> Expr:
    """A minimum or maximum that keeps a NaN in x, which TVM's own would lose. It is one instruction."""
    if machine.neon:
        return tirx.call_llvm_pure_intrin(x.ty, "llvm.minimum" if above else "llvm.maximum", x, bound)
    return tirx.Select(x > bound if above else x < bound, bound, x)


def dot4(machine: Machine, total: Expr, x: Expr, weight: Expr) -> Expr:
    """Each lane gains the dot product of four pairs of bytes, in the form that `machine` asks for."""
    lanes = total.ty.dtype.lanes
    if machine.dot == "plain":
        return sum((_byte(x, index) * _byte(weight, index) for index in range(4)), total)
    x, weight = (tirx.reinterpret(f"int8x{4 * lanes}", words) for words in (x, weight))
    return {"sdot": _sdot, "smull": _smull, "vnni": _vnni, "maddubs": _maddubs}[machine.dot](total, x, weight)


def _byte(words: Expr, index: int) -> Expr:
    return (words << (24 - 8 * index)) >> 24


def _sdot(total: Expr, x: Expr, weight: Expr) -> Expr:
    return tirx.call_llvm_pure_intrin("int32x4", "llvm.aarch64.neon.sdot", total, weight, x)


def _smull(total: Expr, x: Expr, weight: Expr) -> Expr:
    """ARMv8.0: smull, smull2, addp and sadalp. Values are within ±127, so two products fit in 16 bits."""
    products = x.astype("int16x16") * weight.astype("int16x16")
    pairs = tirx.Shuffle([products], list(range(0, 16, 2))) + tirx.Shuffle([products], list(range(1, 16, 2)))
    return total + tirx.call_llvm_pure_intrin("int32x4", "llvm.aarch64.neon.saddlp", pairs)


def _vnni(total: Expr, x: Expr, weight: Expr) -> Expr:
    return tirx.call_llvm_pure_intrin(total.ty, f"llvm.x86.avx512.vpdpbusd.{32 * total.ty.dtype.lanes}", total, weight, x)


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
