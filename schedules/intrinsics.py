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
    """Each lane gains the dot product of four int8 pairs. All are within ±127, so two products fit in 16 bits."""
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
    """ARMv8.0: smull, smull2, addp and sadalp."""
    products = x.astype("int16x16") * weight.astype("int16x16")
    pairs = tirx.Shuffle([products], list(range(0, 16, 2))) + tirx.Shuffle([products], list(range(1, 16, 2)))
    return total + tirx.call_llvm_pure_intrin("int32x4", "llvm.aarch64.neon.saddlp", pairs)


def _unsigned_by_signed(x: Expr, weight: Expr) -> tuple[Expr, Expr]:
    """x86 multiplies unsigned bytes by signed ones, so the sign of x moves to the weight."""
    dtype = str(x.ty.dtype)
    zero = tirx.Broadcast(tirx.const(0, "int8"), x.ty.dtype.lanes)
    magnitude = tirx.Select(x < zero, zero - x, x)
    if dtype == "int8x32":
        return magnitude, tirx.call_llvm_pure_intrin(dtype, "llvm.x86.avx2.psign.b", weight, x)
    return magnitude, tirx.Select(x < zero, zero - weight, weight)  # AVX-512 has a masked subtraction instead


def _vnni(total: Expr, x: Expr, weight: Expr) -> Expr:
    name = f"llvm.x86.avx512.vpdpbusd.{32 * total.ty.dtype.lanes}"
    return tirx.call_llvm_pure_intrin(total.ty, name, total, *_unsigned_by_signed(x, weight))


def _maddubs(total: Expr, x: Expr, weight: Expr) -> Expr:
    lanes = total.ty.dtype.lanes
    of_bytes, of_words = {
        8: ("llvm.x86.avx2.pmadd.ub.sw", "llvm.x86.avx2.pmadd.wd"),
        16: ("llvm.x86.avx512.pmaddubs.w.512", "llvm.x86.avx512.pmaddw.d.512"),
    }[lanes]
    pairs = tirx.call_llvm_pure_intrin(f"int16x{2 * lanes}", of_bytes, *_unsigned_by_signed(x, weight))
    ones = tirx.Broadcast(tirx.const(1, "int16"), 2 * lanes)
    return total + tirx.call_llvm_pure_intrin(total.ty, of_words, pairs, ones)
