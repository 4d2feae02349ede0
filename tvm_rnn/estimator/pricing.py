"""Turns a trace into cycles and time."""

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from tvm_rnn.estimator.cores import CoreTable, V, table_for
from tvm_rnn.estimator.simulation import LINE, Places, Simulation, Totals
from tvm_rnn.estimator.tracing import Trace


class Estimate(NamedTuple):
    cycles: float
    instructions: float
    floor: float  # cycles that the vector arithmetic, or the bytes from any one level, would take at peak rates
    blind_prefetches: float  # those whose address could not be inferred, and which so fetched nothing
    table: str  # the core whose table was used
    board: str
    megahertz: int
    borrowed: bool  # whether the core that was asked for has no table of its own

    @property
    def microseconds(self) -> float:
        return self.cycles / self.megahertz


def price(trace: Trace, core: str, cold: bool = False, leave_out: Places = ()) -> list[Estimate]:
    """An estimate for each region. Caches start empty, and carry over from region to region unless `cold`.

    `leave_out` names code that costs nothing and touches no cache, such as an interpreter. Each item is a `range` of
    addresses, a file's `Path`, or a glob for a file's path or name, as in `["python3*", "*/numpy/*"]`; `trace.files`
    lists them all. The C, maths and C++ libraries count only when code that counts has called them.
    """
    table = table_for(core)
    simulation = Simulation(trace, table, leave_out)
    return [_estimate(simulation.run(region, cold), table, core) for region in trace.regions]


def mean(estimates: Sequence[Estimate]) -> Estimate:
    return estimates[0]._replace(
        cycles=fmean(e.cycles for e in estimates),
        instructions=fmean(e.instructions for e in estimates),
        floor=fmean(e.floor for e in estimates),
        blind_prefetches=fmean(e.blind_prefetches for e in estimates),
    )


def _estimate(totals: Totals, table: CoreTable, core: str) -> Estimate:
    moved = [totals.loaded_bytes, *(LINE * lines for lines in totals.lines[1:])]
    floors = [size / level.bandwidth for size, level in zip(moved, table.levels, strict=False)]
    floor = max(totals.vector_slots / V.bit_count(), *floors)
    where = table.name, table.board, table.megahertz, table.name != core
    return Estimate(totals.cycles, totals.instructions, floor, totals.blind_prefetches, *where)
