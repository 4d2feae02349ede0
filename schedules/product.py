"""The one matrix product: packs constant weights into panels, and walks them with register tiles."""

import math
from functools import cache

import numpy as np
from tvm import te, tirx

from tvm_rnn.ops import linear
from tvm_rnn.schedules.lowering import lower, schedule_of
from tvm_rnn.schedules.precision import block_size, narrow, pad
from tvm_rnn.schedules.routine import Index, Layout, Pointer, Program, Routine, ceil_div, round_up, select
from tvm_rnn.schedules.settings import Machine, Settings
from tvm_rnn.schedules.tiles import Tile, tile_function
from tvm_rnn.schedules.tiling import choose_tiling

# Multiply-adds below which waking another core costs more than it saves.
WORTH_A_THREAD = 200_000


def lanes_for(width: int, machine: Machine) -> int:
    """AVX-512 also has the narrower vectors of AVX2, which waste less on small layers."""
    return 8 if machine.lanes == 16 and width <= 8 else machine.lanes


class Product:
    """y = x @ weight.T + bias, where both x and y are scratch rows padded to this product's liking.

    With several gates, each gate's columns start on a whole vector.
    """

    def __init__(
        self,
        name: str,
        dense: linear.Dense,
        settings: Settings,
        constants: Layout,
        rows: int | None,
        usual_rows: int,
        gates: int = 1,
    ) -> None:
        self.settings, self.rows = settings, rows
        self.quantized = settings.precision == "int8"
        outputs, self.inputs = dense.weight.shape
        self.lanes = lanes_for(outputs // gates, settings.machine)
        self.gate_width = round_up(outputs // gates, self.lanes)
        self.tasks = settings.threads if dense.weight.size * (rows or usual_rows) >= WORTH_A_THREAD else 1

        vectors = ceil_div(gates * self.gate_width // self.lanes, self.tasks)
        self.tiling = choose_tiling(name, settings, vectors, self.inputs, rows, usual_rows)
        self.panels = ceil_div(vectors, self.tiling.vectors)  # in one task
        self.columns = self.tiling.vectors * self.lanes  # in one panel
        self.width = self.tasks * self.panels * self.columns
        self.block = block_size(self.inputs) if self.quantized else self.tiling.unroll
        self.depth = round_up(self.inputs, self.block)
        # A quantised row is its int8 values, its scales and its corrections. These are their starts, in words.
        words, blocks = self.depth // 4, self.depth // self.block
        self._parts = (0, words, words + blocks) if self.quantized else (0,)
        self.quantized_words = words + 2 * blocks if self.quantized else 0
        self._pack(dense, gates, constants)

    def _pack(self, dense: linear.Dense, gates: int, constants: Layout) -> None:
        """Stores everything in the order that it is read: by panel, then depth, then column."""

        def panels(array: np.ndarray) -> np.ndarray:
            by_gate = pad(array.reshape(gates, len(array) // gates, -1), 1, self.gate_width)
            columns = pad(by_gate.reshape(gates * self.gate_width, -1), 0, self.width)
            return np.ascontiguousarray(columns.reshape(-1, self.columns, columns.shape[1]).transpose(0, 2, 1))

        values, scales = narrow(dense.weight, self.settings.precision)
        values = np.ascontiguousarray(pad(values, 1, self.depth))
        bias = np.zeros(len(values), np.float32) if dense.bias is None else dense.bias
        arrays = [values, bias]
        if scales is not None:
            arrays[:1] = (values.view(np.uint8) + np.uint8(self.settings.machine.weight_offset)).view(np.int32), scales
        self._arrays = [(constants.store(packed), packed[0].nbytes) for packed in map(panels, arrays)]

    def load_row(self, routine: Routine, target: Pointer, x: Pointer) -> None:
        routine.copy(target, x, self.inputs)
        routine.clear(target + self.inputs, self.depth - self.inputs)

    def emit(
        self,
        routine: Routine,
        constants: Pointer,
        x: Pointer,
        x_stride: int,
        y: Pointer,
        rows: Index,
        threads: Index,
        quantized: Pointer,
        backwards: Index = 0,
    ) -> None:
        """Multiplies rows of x, each finite up to `depth`, into rows of y that are `width` long.

        `quantized` is scratch of `quantized_words` per row. `backwards` changes only the order of the panels.
        """
        if self.quantized:
            quantize = _quantize_function(self.settings.machine, self.depth // self.block, self.block)
            with routine.loop(rows) as row:
                target = quantized + row * self.quantized_words
                source = x + row * x_stride
                routine.call("quantize", quantize, source, source, *(target + start for start in self._parts))
            x, x_stride = quantized, self.quantized_words
        walk = self._walk(routine.program, x_stride)
        threaded = self.tasks > 1 and tirx.all(threads > 1, rows * self.width * self.depth >= WORTH_A_THREAD)

        def task(number: Index) -> None:
            routine.call("product", walk, constants, x, y, rows, number * self.panels, backwards)

        routine.tasks(self.tasks, threaded, task)

    def _walk(self, program: Program, x_stride: int) -> tirx.PrimFunc:
        """One task's panels. Rows are the inner loop, so each panel comes from memory once for all of them."""
        routine = Routine(program)
        constants, x, y = routine.pointer("uint8"), routine.pointer(), routine.pointer()
        rows, first_panel, backwards = routine.integer(self.rows), routine.integer(), routine.integer()

        def tiles(height: int, span: int, panel: Index, first_row: Index, count: Index) -> None:
            machine, precision = self.settings.machine, self.settings.precision
            unroll = self.block // 4 if self.quantized else self.block
            shape = height, span, self.columns, self.lanes, self.depth, unroll
            function = tile_function(Tile(machine, precision, *shape, x_stride, self.width))
            weights = [constants + start + panel * size for start, size in self._arrays]
            with routine.loop(count) as number:
                row = first_row + number * height
                operands = [x + row * x_stride + start for start in self._parts]
                routine.call("tile", function, *operands, *weights, y + row * self.width + panel * self.columns)

        done: Index = 0
        for height in self.tiling.heights(self.rows):
            count, span = routine.let((rows - done) // height), self.tiling.span(height, self.panels)
            whole, left = divmod(self.panels, span)
            with routine.when(count > 0), routine.loop(whole + (left > 0)) as number:
                group = routine.let(select(backwards > 0, whole + (left > 0) - 1 - number, number))
                with routine.when(group < whole if left else True):
                    tiles(height, span, first_panel + group * span, done, count)
                if left:
                    with routine.when(group >= whole):
                        tiles(height, left, first_panel + whole * span, done, count)
            done = routine.let(done + count * height)
        return routine.finish()


@cache
def _quantize_function(machine: Machine, blocks: int, block: int) -> tirx.PrimFunc:
    x, together = te.placeholder((blocks, block), name="x"), machine.bounded_together
    groups = te.placeholder((blocks, block // together), f"int{32 * together}", "groups")
    schedule = schedule_of([x, groups, *linear.quantize(x, groups, machine.weight_offset)])
    schedule.vectorize(schedule.get_loops("values")[-1])
    for name, extent in (
        {"peak": block // together} | ({"correction": block} if machine.weight_offset else {})
    ).items():
        lanes = math.gcd(extent, machine.lanes)
        partial = schedule.rfactor(schedule.split(schedule.get_loops(name)[-1], [None, lanes])[1], factor_axis=-1)
        _, rounds, lane = schedule.get_loops(partial)
        schedule.vectorize(lane)
        schedule.unroll(rounds)
    return lower(schedule.mod["main"], machine)
