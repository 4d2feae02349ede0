"""What all Cortex-M cores share. They issue an instruction or two at a time, so the fewest instructions win."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from tvm import tirx

from tvm_rnn.schedules.backends.cortex_m import indices, ordering
from tvm_rnn.schedules.backends.machine import Machine

if TYPE_CHECKING:
    from tvm_rnn.schedules.matmul.families import Family


@dataclass(frozen=True)
class CortexM(Machine):
    loads: ClassVar[ordering.Loads]
    is_small = True
    abreast = slots_per_panel = 1

    def spare_registers(self, family: "Family") -> float:
        return 0

    def step_slots(self, family: "Family", arithmetic: float, loads: float, rows: int) -> float:
        return arithmetic + loads + rows + 0.5

    def usual_prefetch(self, family: "Family", size: int, is_one_row: bool) -> int:
        return 0

    def ordered(self, function: tirx.PrimFunc, roles: Mapping[str, str]) -> tirx.PrimFunc:
        names = [name for wanted in ("factors", "vectors") for name, role in roles.items() if role == wanted]
        return ordering.ordered(function, names, self.loads)

    def finished(self, function: tirx.PrimFunc) -> tirx.PrimFunc:
        return indices.in_32_bits(function)
