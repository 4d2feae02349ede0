"""Helium: eight vector registers, arithmetic that takes a factor from the core's own, and no vector division."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import tvm_ffi
from tvm import tirx
from tvm.ir import Expr

from tvm_rnn.ops.approximations import Keep, bits_of, from_bits, like
from tvm_rnn.schedules.backends.assembly import assembly
from tvm_rnn.schedules.backends.cortex_m.core import CortexM
from tvm_rnn.schedules.backends.cortex_m.ordering import Load
from tvm_rnn.schedules.backends.machine import as_bytes

if TYPE_CHECKING:
    from tvm_rnn.schedules.matmul.families import Family

_RECIPROCAL_BITS = 0x7EF311C7  # less the bits of a float, it gives the reciprocal's within 5%
# The sides that LLVM may test for being the greater. It takes `x == x` as `x > 0 or 0 >= x`, and `!=` likewise.
_HIDDEN = {tirx.LT: (1,), tirx.LE: (1,), tirx.GT: (0,), tirx.GE: (0,), tirx.EQ: (0,), tirx.NE: (0, 1)}


def _load(instruction: str, size: int, widening: str = "") -> list[Load]:
    """An offset counts up to 127 elements of `size` bytes, either way. A load that widens takes only r0 to r7."""
    reach = range(-127 * size, 128 * size, size)
    return [Load(f"{instruction} $0, [$1, $2]{widening}", "=w", reach, "l" if widening else "r")]


_LOADS = {
    ("float32x4", "float32x4"): _load("vldrw.u32", 4),
    ("int32x4", "int32x4"): _load("vldrw.u32", 4),
    ("float16x8", "float16x8"): _load("vldrw.u32", 4),
    ("float16x4", "float32x4"): _load("vldrh.u32", 2, "; vcvtb.f32.f16 $0, $0"),
    ("int8x4", "float32x4"): _load("vldrb.s32", 1, "; vcvt.f32.s32 $0, $0"),
}


@dataclass(frozen=True)
class Helium(CortexM):
    loads = _LOADS
    divides = False

    def tile_registers(self, family: "Family", rows: int, vectors: int) -> int:
        """Sums of integers go to the core's even registers, of which only one vector's worth is free."""
        if family.instruction:
            return rows * vectors * self.registers
        return family.sum_registers(rows, vectors) + (vectors // family.columns if rows > vectors else 1)

    def usual_unroll(self, family: "Family", is_one_row: bool) -> int:
        return 8 if is_one_row or family.instruction else 4

    def reciprocal(self, keep: Keep, x: Expr) -> Expr:
        """Of a number from 1 to 1.6e38. No instruction estimates it, so one step cubes the error and one squares it."""
        if x.ty.dtype.lanes == 1:
            return 1 / x
        x = keep(x)
        guess = keep(from_bits(_RECIPROCAL_BITS - bits_of(x)))
        error = keep(like(x, 1) - x * guess)
        guess = keep(guess * keep(error * error + error) + guess)
        return keep(guess * (like(x, 1) - x * guess) + guess)

    def finished(self, function: tirx.PrimFunc) -> tirx.PrimFunc:
        body = tvm_ffi.structural_map(function.body, [(tuple(_HIDDEN), _false_for_nan), (tirx.Cast, _unscaled)])
        return super().finished(function.with_body(body))


def _hidden(value: Expr) -> Expr:
    """The same float, at no cost, but LLVM cannot see where it is from."""
    return tirx.call_llvm_pure_intrin(value.ty, "llvm.arithmetic.fence", value)


def _unscaled(cast: tirx.Cast) -> Expr:
    """LLVM 22 folds a power of two into a conversion, and may then put its exponent in a register, which is invalid."""
    is_from_float, is_to_float = (str(each.ty.dtype).startswith("float") for each in (cast.value, cast))
    if is_from_float == is_to_float:
        return cast
    return _hidden(cast) if is_to_float else tirx.Cast(cast.ty.dtype, _hidden(cast.value))


def _false_for_nan(comparison: Expr) -> Expr:
    """Helium's `x < c` is true for a NaN, yet LLVM 22 turns `c > x` into it if it can see that c is one number.

    So a side is hidden from it. Of scalars both are, or LLVM might make vectors of them first.
    """
    dtype, sides = comparison.a.ty.dtype, [comparison.a, comparison.b]
    if not str(dtype).startswith("float"):
        return comparison
    for side in (0, 1) if dtype.lanes == 1 else _HIDDEN[type(comparison)]:
        sides[side] = _hidden(sides[side])
    return type(comparison)(*sides)


MACHINE = Helium(4, 8, frozenset({"helium", "dsp", "round"}))


def vmladava(total: Expr, weight: Expr, x: Expr) -> Expr:
    """Sixteen products of bytes, added across the vector to one of the core's registers."""
    is_unsigned = is_subtracted = is_exchanged = tirx.const(0, "int32")
    operands = is_unsigned, is_subtracted, is_exchanged, total, as_bytes(weight), as_bytes(x)
    return tirx.call_llvm_pure_intrin("int32", "llvm.arm.mve.vmldava", *operands)


def gather(x: Expr, positions: Expr) -> Expr:
    """Sixteen bytes from the address `x`: those at four positions of words, or at sixteen of bytes."""

    def load(dtype: str, text: str, offsets: Expr) -> Expr:
        return assembly(dtype, text, "=&w,r,w", x, offsets.astype(dtype))

    if positions.ty.dtype.lanes == 4:
        return load("int32x4", "vldrw.u32 $0, [$1, $2, uxtw #2]", positions)
    bits = positions.ty.dtype.bits
    lanes, parts = 128 // bits, []  # wider positions take several loads
    for first in range(0, 16, lanes):
        offsets = tirx.Shuffle([positions], list(range(first, first + lanes)))
        parts.append(load(f"int{bits}x{lanes}", f"vldrb.u{bits} $0, [$1, $2]", offsets))
    return tirx.reinterpret("int32x4", tirx.Shuffle(parts, list(range(16))).astype("int8x16"))
