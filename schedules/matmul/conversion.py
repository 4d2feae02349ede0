"""Converts a row of float32 inputs to the type in which a family multiplies."""

import math
from functools import cache
from typing import Any, NamedTuple

from tvm import s_tir, te, tirx

from tvm_rnn.ops import linear
from tvm_rnn.schedules.backends.machine import Machine
from tvm_rnn.schedules.lowering import lower, schedule_of
from tvm_rnn.schedules.routine import Index, Pointer, Routine, ceil_div, round_up
from tvm_rnn.schedules.weights.formats import block_size
from tvm_rnn.schedules.weights.packing import Panel

_EXTREMES = 8  # bytes
_SMALL_UNROLL = 8  # values, where flash is scarce. Every block is a multiple of it.


class Conversion(NamedTuple):
    """A converted row is its values, then each block's scale, then each block's correction if it needs one.

    A family that multiplies real numbers needs only the values, and only to round them to a grid.
    """

    machine: Machine
    panel: Panel
    grid: linear.Grid | None = None

    @property
    def shape(self) -> tuple[int, int]:
        """The blocks that it reads, and their size."""
        depth = self.panel.steps * self.panel.family.values_per_step
        return ceil_div(depth, size := block_size(depth)), size

    @property
    def _scales(self) -> int:
        return self.panel.family.row_scales or self.shape[0]

    @property
    def starts(self) -> dict[str, int]:
        """In bytes, by the names that the family's plain loop has for the parts."""
        panel = self.panel
        if not panel.family.convert:
            return {"x": 0}
        values = math.prod(self.shape) // panel.family.values_per_step * panel.family.x_bytes
        corrections = {"x_correction": values + 4 * self._scales} if panel.family.weight_offset else {}
        return {"x": 0, "x_scale": values} | corrections

    @property
    def size(self) -> int:
        """With a grid, the row's extremes come last."""
        words = self._scales if self.panel.family.convert else math.prod(self.shape)
        return round_up(max(self.starts.values()) + 4 * words + _EXTREMES * bool(self.grid), 16)

    def emit(self, routine: Routine, target: Pointer, x: Pointer, x_stride: int, rows: Index) -> None:
        """The pointers and the stride are in bytes."""
        grid, function = self.grid, _function(self._replace(panel=self.panel._replace(columns=0)))

        def extremes(row: Index) -> Pointer:
            return target + (1 if grid and grid.is_shared else row + 1) * self.size + -_EXTREMES

        if grid and None in (grid.step, grid.zero):
            with routine.loop(rows) as row:
                with routine.when(row < 1 if grid.is_shared else True):
                    extremes(row).view("int64")[0] = 0
                measure = _extremes(self.machine, math.prod(self.shape), grid)
                routine.call("extremes", measure, x + row * x_stride, extremes(row), extremes(row))
        with routine.loop(rows) as row:
            source, parts = x + row * x_stride, {name: target + row * self.size + n for name, n in self.starts.items()}
            sources = [source, extremes(row)] if grid else [source] * (len(function.params) - len(parts))
            routine.call("convert", function, *sources, *parts.values())


@cache
def _function(conversion: Conversion) -> tirx.PrimFunc:
    (machine, panel, grid), (blocks, size) = conversion, conversion.shape
    family, x = panel.family, te.placeholder((blocks, size), name="x")
    reductions = {"peak": size // family.bounded_together} if not grid else {}
    if grid:
        reach = te.placeholder((2,), "int32", "extremes")
        tensors = [
            reach,
            *linear.on_grid(x, reach, grid, family.weight_offset if family.convert else None, family.row_scales),
        ]
    elif family.convert is linear.quantize:
        groups = te.placeholder((blocks, reductions["peak"]), f"int{32 * family.bounded_together}", "groups")
        tensors = [groups, *linear.quantize(x, groups, family.weight_offset)]
    else:
        tensors = list(linear.halve(x))
    schedule = schedule_of([x, *tensors])
    values = schedule.get_loops("values")[-1]
    schedule.vectorize(schedule.split(values, [None, _SMALL_UNROLL])[1] if machine.is_small else values)
    for name, extent in (reductions | ({"correction": size} if family.weight_offset else {})).items():
        vectors = _in_vectors(schedule, name, math.gcd(extent, machine.lanes))
        schedule.unroll(schedule.split(vectors, [None, 2])[1] if machine.is_small else vectors)
    return lower(schedule.mod["main"], machine)


@cache
def _extremes(machine: Machine, depth: int, grid: linear.Grid) -> tirx.PrimFunc:
    x, earlier = te.placeholder((depth,), name="x"), te.placeholder((2,), "int32", "earlier")
    schedule = schedule_of([x, earlier, linear.extremes(x, earlier, grid)])
    abreast = 1 if depth < 128 else 4  # the lanes are combined one by one, which a short row does not repay
    for name in ("above",) if grid.zero == 0 else ("above", "below"):
        _in_vectors(schedule, name, math.gcd(depth, machine.lanes * abreast))
    return lower(schedule.mod["main"], machine)


def _in_vectors(schedule: s_tir.Schedule, reduction: str, lanes: int) -> Any:
    """Gives the loop over the vectors."""
    partial = schedule.rfactor(schedule.split(schedule.get_loops(reduction)[-1], [None, lanes])[1], factor_axis=-1)
    *_, rounds, lane = schedule.get_loops(partial)
    schedule.vectorize(lane)
    return rounds
