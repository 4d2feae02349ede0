"""Tries each run of narrow layers in its other layout. That changes the program, so it comes before all else."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from tvm_rnn.compiler import records
from tvm_rnn.compiler.layouts import CHANNELS, TIME
from tvm_rnn.tuning.measure import Farm, compare_whole
from tvm_rnn.tuning.whole import Whole


def choose_layouts(build: Callable[[list[records.Record]], Whole], farm: Farm, folder: Path) -> Whole:
    """`build` gives the whole model under some records. The result is the one under the winners, which are logged."""
    best, winners = build([]), list[records.Record]()
    for layout in best.manifest.get("layouts", []):
        workload, made = layout["workload"], layout["lanes"]
        other = records.Record(workload, {"lanes": CHANNELS if made == TIME else TIME}, farm.origin, 1, 1, True)
        rival = build([*winners, other])
        cost, default = farm.on_any(partial(compare_whole, best, best.compile(), rival.compile()))
        if cost is not None and cost < default:
            best, winner = rival, other._replace(cost=cost, default_cost=default)
        else:
            winner = other._replace(choices={"lanes": made}, cost=default, default_cost=default)
        winners.append(winner)
        records.append(folder, winner)
    return best
