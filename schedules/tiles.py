"""The schedule of one register tile of a matrix product."""

from functools import cache
from typing import NamedTuple

from tvm import s_tir, te, tirx

from tvm_rnn.ops import linear
from tvm_rnn.schedules.intrinsics import with_loads_of_four
from tvm_rnn.schedules.lowering import lower, schedule_of
from tvm_rnn.schedules.settings import Machine
from tvm_rnn.schedules.tiling import vectors_per_load


class Tile(NamedTuple):
    machine: Machine
    precision: str
    rows: int
    panels: int
    columns: int  # in one panel
    lanes: int
    depth: int
    unroll: int  # for int8, the words in a block
    x_stride: int  # between rows, in 32-bit words
    y_stride: int

    @property
    def per_load(self) -> int:
        return vectors_per_load(self.machine, self.precision, self.rows, self.columns // self.lanes, self.panels)


@cache
def tile_function(tile: Tile) -> tirx.PrimFunc:
    """y = x @ weight + bias for one tile, as a function of the operands below, then bias and y."""
    if tile.precision == "int8":
        blocks = tile.depth // (4 * tile.unroll)
        operands = [
            te.placeholder((tile.rows, tile.depth // 4), "int32", "x"),
            te.placeholder((tile.rows, blocks), "float32", "x_scale"),
            te.placeholder((tile.rows, blocks), "int32", "x_correction"),
            te.placeholder((tile.panels, blocks, tile.unroll, tile.columns), "int32", "weight"),
            te.placeholder((tile.panels, blocks, tile.columns), "float32", "weight_scale"),
        ]
        sums = linear.quantized_product(tile.machine.weight_offset > 0, *operands)
    else:
        operands = [
            te.placeholder((tile.rows, tile.depth), "float32", "x"),
            te.placeholder((tile.panels, tile.depth, tile.columns), tile.precision.replace("fp", "float"), "weight"),
        ]
        sums = linear.product(*operands)
    bias = te.placeholder((tile.panels, tile.columns), name="bias")
    schedule = schedule_of([*operands, bias, linear.add_bias(sums, bias)])
    _schedule(schedule, tile)
    strides = dict.fromkeys(("x", "x_scale", "x_correction"), tile.x_stride) | {"y": tile.y_stride}
    function = lower(schedule.mod["main"], tile.machine, strides)
    return with_loads_of_four(function, "weight") if tile.per_load == 4 else function


def _schedule(schedule: s_tir.Schedule, tile: Tile) -> None:
    """Depth is the only loop that remains, so every sum has a register of its own."""

    def unroll_tile(row: object, panel: object, column: object, *outer: object) -> None:
        vector, lane = schedule.split(column, [None, tile.lanes * tile.per_load])
        # The operand with fewer registers stays loaded while the other passes by.
        tall = tile.rows > tile.panels * tile.columns // tile.lanes
        registers = (row, panel, vector) if tall else (panel, vector, row)
        schedule.reorder(*outer, *registers, lane)
        for loop in registers:
            schedule.unroll(loop)
        schedule.vectorize(lane)

    unroll_tile(*schedule.get_loops("y"))
    *axes, depth = schedule.get_loops("sums")
    if tile.precision == "int8":
        unroll_tile(*axes, depth)
        schedule.compute_at("dots", depth, preserve_unit_loops=True)
        *axes, steps = schedule.get_loops("dots")[-4:]
        multiplying = "dots"
    else:
        depth, steps = schedule.split(depth, [None, tile.unroll])
        schedule.reorder(depth, *axes)
        multiplying = "sums"
    unroll_tile(*axes, steps)
    schedule.unroll(steps)
    if tile.machine.neon and tile.unroll in (2, 4, 8):  # fmla and sdot can take their operand from a lane
        operand = schedule.cache_read(multiplying, _read_index(schedule, multiplying, "x"), "global")
        schedule.compute_at(operand, depth, preserve_unit_loops=True)
        row, step = schedule.get_loops(operand)[-2:]
        vector, lane = schedule.split(step, [None, min(tile.unroll, 4)])
        schedule.unroll(row)
        schedule.unroll(vector)
        schedule.vectorize(lane)
    if tile.precision == "int8":
        schedule.decompose_reduction("dots", steps)
    schedule.decompose_reduction("sums", depth)


def _read_index(schedule: s_tir.Schedule, block: str, name: str) -> int:
    return [region.source.name for region in schedule.get(schedule.get_sblock(block)).reads].index(name)
