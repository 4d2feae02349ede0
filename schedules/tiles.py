"""The register tiles of a matrix product: which to use, and the schedule of each."""

from functools import cache
from typing import NamedTuple

from tvm import s_tir, te, tirx

from tvm_rnn.ops import linear
from tvm_rnn.schedules.lowering import lower, schedule_of
from tvm_rnn.schedules.routine import ceil_div
from tvm_rnn.schedules.settings import Machine, Settings

# Two FMA pipes with a latency of four cycles stay busy only with eight independent sums.
SUMS_IN_FLIGHT = 8


class Tiling(NamedTuple):
    rows: int  # the tallest tile
    vectors: int  # the width of a panel: the columns that are stored together
    sums: int  # registers for sums. A tile of fewer rows fills them by taking several panels at once.
    unroll: int

    def heights(self, rows: int | None) -> list[int]:
        """The tiles that cover `rows` rows, or any number of them, tallest first."""
        if rows is None:
            return sorted({self.rows, min(self.rows, 2), 1}, reverse=True)
        height = ceil_div(rows, ceil_div(rows, self.rows))
        return [height, rows % height] if rows % height else [height]

    def span(self, height: int, panels: int) -> int:
        most = max(1, self.sums // (height * self.vectors))
        return ceil_div(panels, ceil_div(panels, most))


def choose_tiling(name: str, settings: Settings, vectors: int, depth: int, rows: int | None, usual: int) -> Tiling:
    """For a matrix `vectors` wide. `rows` is the number of rows if it is known, and `usual` a guess otherwise."""
    machine, choices = settings.machine, settings.choices
    shapes = _shapes(machine, settings.precision, one_row=rows == 1)
    shapes = {f"{height}x{width}": (height, width) for height, width in shapes if width <= vectors}

    def cost(shape: str) -> float:
        height, width = shapes[shape]
        tiling = Tiling(height, width, height * width, 1)
        many = _cost(tiling, vectors, rows, max(usual, 8)) / max(usual, 8)
        return many if usual > 1 or rows else many + 4 * _cost(tiling, vectors, None, 1)

    ranked = sorted(shapes, key=cost)
    height, width = shapes[choices.pick(f"{name}.tile", ranked[0], ranked)]
    streams = choices.pick(f"{name}.streams", 1, (1, 2, 4)) if rows == 1 else 1
    sums = min(height * width * streams, max(h * w for h, w in shapes.values()))
    if settings.precision == "int8":  # one block of words is unrolled instead
        return Tiling(height, width, sums, 1)
    unroll = choices.pick(f"{name}.unroll", 4 if machine.neon or settings.precision == "fp16" else 2, (1, 2, 4, 8))
    return Tiling(height, width, sums, min(unroll, depth))


def _shapes(machine: Machine, precision: str, one_row: bool) -> list[tuple[int, int]]:
    """Every (rows, vectors) whose sums and operands fit in the registers."""

    def registers(height: int, width: int) -> int:
        if precision == "int8":  # sums are kept both as integers and as floats
            return height * width * 3 // 2 + min(height, width) + 2
        # NEON holds four steps of each row in a register and multiplies by one lane of it.
        return height * width + (height + min(width, 4) if machine.neon else min(height, width) + 1)

    heights = (1,) if one_row else range(2, 9)
    return [(h, w) for h in heights for w in range(1, 17) if registers(h, w) <= machine.registers]


def _cost(tiling: Tiling, vectors: int, known_rows: int | None, rows: int) -> float:
    """A rough count of issue slots for one step of the depth: FMAs or their latency, loads, and the loop."""
    panels, rows, total = ceil_div(vectors, tiling.vectors), known_rows or rows, 0.0
    for height in tiling.heights(known_rows):
        span = tiling.span(height, panels)
        for taken, times in (span, panels // span), (panels % span, panels % span > 0):
            width = taken * tiling.vectors
            total += rows // height * times * (max(height * width, SUMS_IN_FLIGHT) + (width + height / 2) / 2 + 0.25)
        rows %= height
    return total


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
        sums = linear.quantized_product(*operands, corrected=tile.machine.weight_offset > 0)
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
    return lower(schedule.mod["main"], tile.machine, strides)


def _schedule(schedule: s_tir.Schedule, tile: Tile) -> None:
    """Depth is the only loop that remains, so every sum has a register of its own."""

    def unroll_tile(row: object, panel: object, column: object, *outer: object) -> None:
        # NEON widens the two halves of one register of fp16 values.
        paired = tile.machine.neon and tile.precision == "fp16" and tile.columns % (2 * tile.lanes) == 0
        vector, lane = schedule.split(column, [None, tile.lanes * (2 if paired else 1)])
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
