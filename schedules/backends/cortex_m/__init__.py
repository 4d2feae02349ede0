"""Cortex-M: Helium's vectors, or else a scalar FPU and the DSP instructions."""

from collections.abc import Set
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tvm import tirx
from tvm.ir import Expr

from tvm_rnn.schedules.backends.machine import Machine

if TYPE_CHECKING:
    from tvm_rnn.schedules.matmul.families import Family


@dataclass(frozen=True)
class CortexM(Machine):
    is_small = True

    def bounded(self, x: Expr, bound: Expr, above: bool) -> Expr:
        return tirx.Select(x > bound if above else x < bound, bound, x)

    def tile_registers(self, family: "Family", rows: int, vectors: int) -> int:
        return family.sum_registers(rows, vectors) + 2

    def usual_prefetch(self, family: "Family", size: int, is_one_row: bool) -> int:
        return 0

    def usual_unroll(self, family: "Family", is_one_row: bool) -> int:
        return 2


def machine(features: Set[str]) -> Machine:
    return CortexM(4, 8, frozenset()) if "mve.fp" in features else CortexM(2, 16, frozenset())
