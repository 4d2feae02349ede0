"""The cores without Helium. A "vector" here is a pair of the FPU's 32 registers, which LLVM works on one by one."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tvm import tirx
from tvm.ir import Expr

from tvm_rnn.schedules.backends.assembly import assembly
from tvm_rnn.schedules.backends.cortex_m.core import CortexM
from tvm_rnn.schedules.backends.cortex_m.ordering import Load

if TYPE_CHECKING:
    from tvm_rnn.schedules.matmul.families import Family

_REACH = range(0, 1024, 4)
_PAIRS = 15, 14, 13  # that weights take turns in, as assembly can name the halves only of a pair that it chooses
# A pair takes one load. LLVM would take two, and bring halves through the core's own registers.
_LOADS = {
    ("float32x2", "float32x2"): [
        Load(f"vldr d{n}, [$2, $3]", f"={{s{2 * n}}},={{s{2 * n + 1}}}", _REACH) for n in _PAIRS
    ],
    ("float16x2", "float32x2"): [
        Load("vldr $1, [$2, $3]; vcvtb.f32.f16 $0, $1; vcvtt.f32.f16 $1, $1", "=t,=t", _REACH)
    ],
    ("int32x2", "int32x2"): [Load("ldrd $0, $1, [$2, $3]", "=r,=r", _REACH)],
}


@dataclass(frozen=True)
class Scalar(CortexM):
    loads = _LOADS

    def tile_registers(self, family: "Family", rows: int, vectors: int) -> int:
        """Sums of integers go to the core's own registers, which have room for six with each row's widened inputs."""
        if family.instruction:
            return rows * (vectors + 1) * self.lanes * self.registers // 6
        kept = math.ceil(rows / 2) if rows <= vectors else 1 + max(vectors - len(_PAIRS), 0)
        return family.sum_registers(rows, vectors) + kept + len(_PAIRS)

    def usual_unroll(self, family: "Family", is_one_row: bool) -> int:
        return 8 if family.instruction else 4 if is_one_row else 2

    def step_slots(self, family: "Family", arithmetic: float, loads: float, rows: int) -> float:
        return super().step_slots(family, self.lanes * arithmetic, loads, rows)


MACHINE = Scalar(2, 16, frozenset({"dsp"}))


def smlad(total: Expr, weight: Expr, x: Expr) -> Expr:
    """sxtb16 widens the even or the odd bytes of a word, and smlad adds both of their products."""

    def widened(word: Expr, is_odd: bool) -> Expr:
        word = tirx.call_llvm_pure_intrin("int32", "llvm.fshr", word, word, tirx.const(8, "int32")) if is_odd else word
        return tirx.call_llvm_pure_intrin("int32", "llvm.arm.sxtb16", word)

    def column(lane: int) -> Expr:
        result, *words = (tirx.Shuffle([vector], [lane]) for vector in (total, weight, x))
        for is_odd in False, True:
            result = tirx.call_llvm_pure_intrin("int32", "llvm.arm.smlad", *(widened(w, is_odd) for w in words), result)
        return result

    # Without this, LLVM starts on the next columns with no registers for them.
    return assembly("int32x2", "", "=r,=r,0,1", column(0), column(1))
