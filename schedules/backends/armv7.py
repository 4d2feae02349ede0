"""NEON on 32-bit ARM, which has half the registers and cannot divide."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tvm import tirx
from tvm.ir import Expr

from tvm_rnn.ops.approximations import Keep
from tvm_rnn.schedules.backends.arm import Arm
from tvm_rnn.schedules.backends.arm.instructions import halves
from tvm_rnn.schedules.backends.arm.ordering import UNITS, Pipeline
from tvm_rnn.schedules.backends.assembly import assembly
from tvm_rnn.schedules.backends.machine import Machine, as_bytes

if TYPE_CHECKING:
    from tvm_rnn.schedules.matmul.families import Family


def _spelled(code: Expr) -> Expr:
    """One instruction where LLVM would take two to multiply and add, and widen a lane at a time."""
    if str(code.ty.dtype) != "float32x4":
        return code
    if isinstance(code, tirx.Cast) and str(code.value.ty.dtype) == "float16x4":
        return tirx.call_llvm_pure_intrin(code.ty, "llvm.arm.neon.vcvthf2fp", tirx.reinterpret("int16x4", code.value))
    if not isinstance(code, tirx.Add) or not isinstance(code.b, tirx.Mul):
        return code
    vector, factor = sorted((code.b.a, code.b.b), key=lambda operand: isinstance(operand, tirx.Broadcast))
    if isinstance(factor, tirx.Broadcast):
        return assembly("float32x4", "vmla.f32 ${0:q}, ${2:q}, ${3:y}", "=w,0,w,t", code.a, vector, factor.value)
    return assembly("float32x4", "vmla.f32 ${0:q}, ${2:q}, ${3:q}", "=w,0,w,w", code.a, vector, factor)


@dataclass(frozen=True)
class Armv7(Arm):
    divides = False

    @property
    def issuing(self) -> Pipeline:
        """A Cortex-A7 or A8 takes two cycles to issue 128 bits of arithmetic, so few instructions cover a latency."""
        return Pipeline(UNITS, 3, 5, {"factors": 8}, registers=15, spelled=_spelled)

    def bounded(self, x: Expr, bound: Expr, above: bool) -> Expr:
        """There is no such instruction for float64, and LLVM would end the process."""
        if str(x.ty.dtype).startswith("float64"):
            return Machine.bounded(self, x, bound, above)
        return super().bounded(x, bound, above)

    def reciprocal(self, keep: Keep, x: Expr) -> Expr:
        """Two of Newton's steps bring the estimate within two roundings."""
        if (lanes := x.ty.dtype.lanes) == 1:
            return 1 / x
        x, parts = keep(x), []
        for first in range(0, lanes, 4):
            places = [min(first + lane, lanes - 1) for lane in range(4)]
            part = x if lanes == 4 else keep(tirx.Shuffle([x, x], places))  # TVM gives no more lanes than it is given
            guess = keep(tirx.call_llvm_pure_intrin(part.ty, "llvm.arm.neon.vrecpe", part))
            for _ in range(2):
                guess = keep(guess * tirx.call_llvm_pure_intrin(part.ty, "llvm.arm.neon.vrecps", part, guess))
            parts.append(guess)
        return parts[0] if lanes == 4 else tirx.Shuffle(parts, list(range(lanes)))

    def tile_registers(self, family: "Family", rows: int, vectors: int) -> int:
        """Half a register holds a row's next steps, and products of bytes take two more."""
        return family.sum_registers(rows, vectors) + math.ceil(rows / 2) + (5 if family.instruction else 3)


MACHINE = Armv7(4, 16, frozenset({"neon32"}), in_order=True)


def vmlal(total: Expr, weight: Expr, *pairs: Expr, apart: bool = False) -> Expr:
    """vmull, vmlal and vpadal: like aarch64's `smlal`, where each half of a register is a register of its own."""

    def products(half: int) -> Expr:
        operands = *halves([as_bytes(weight)], half), as_bytes(tirx.Broadcast(pairs[half].value, 4))
        return tirx.call_llvm_pure_intrin("int16x8", "llvm.arm.neon.vmulls", *operands)

    for term in [products(0), products(1)] if apart else [products(0) + products(1)]:
        total = tirx.call_llvm_pure_intrin("int32x4", "llvm.arm.neon.vpadals", total, term)
    return total
