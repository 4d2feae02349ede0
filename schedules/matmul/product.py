"""The one matrix product: asks for its weights in panels, and walks them with register tiles."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from tvm import tirx

from tvm_rnn.ops import linear
from tvm_rnn.ops.epilogue import Epilogue
from tvm_rnn.schedules.matmul import sparse
from tvm_rnn.schedules.matmul.conversion import Conversion
from tvm_rnn.schedules.matmul.families import choose_family
from tvm_rnn.schedules.matmul.tiles import Tile, tile_function
from tvm_rnn.schedules.matmul.tiling import Shape, choose_tiling
from tvm_rnn.schedules.routine import (
    ALIGNMENT,
    Arena,
    Functions,
    Index,
    Packed,
    Pointer,
    Routine,
    ceil_div,
    round_up,
    select,
    smaller,
)
from tvm_rnn.schedules.settings import Settings
from tvm_rnn.schedules.weights.formats import block_size
from tvm_rnn.schedules.weights.packing import MatrixFormat, Panel, stored_depth


def worth_a_thread(settings: Settings) -> int:
    """The multiply-adds below which waking another core costs more than it saves."""
    usual, others = 200_000, (50_000, 800_000, 3_200_000)
    return settings.choices.pick("threads_from", usual, others) if settings.threads > 1 else usual


class Destination(NamedTuple):
    y: Pointer
    stride: int  # between its rows, and those of the epilogue's inputs
    epilogue: Epilogue = Epilogue()
    extras: Sequence[Pointer] = ()


class Product:
    """y = x @ weight.T + bias, where the rows of both x and y are padded to this product's liking.

    With several gates, each gate's columns start on a whole vector. Several `sets` are as many matrices, `set_bytes`
    apart, for the same code.
    """

    def __init__(
        self,
        name: str,
        dense: linear.Linear,
        settings: Settings,
        constants: Arena,
        rows: int | None,
        usual_rows: int,
        gates: int = 1,
        sets: int = 1,
    ) -> None:
        machine, self.rows, format = settings.machine, rows, settings.format_of(dense.weight)
        if machine.pipelines:
            machine = replace(machine, pipeline=settings.choices.pick("loads", machine.pipeline, machine.pipelines))
        outputs, self.inputs = len(dense.weight) // sets, dense.weight.shape[1]
        self.machine, self.lanes = machine, machine.lanes_for(outputs // gates)
        self.gate_width = round_up(outputs // gates, self.lanes)
        self._least = worth_a_thread(settings)
        self.tasks = settings.threads if outputs * self.inputs * (rows or usual_rows) >= self._least else 1

        size, others = dense.weight.size, settings.sharing_weights
        family = choose_family(machine, format, size, rows or usual_rows, others, dense.grid)
        grid = dense.grid if dense.grid and (family.instruction or not dense.grid.is_met) else None
        grid = grid or (linear.BY_RANGE if family.row_scales else None)
        integers, vectors = grid if family.instruction else None, gates * self.gate_width // self.lanes
        shape, depth = Shape(vectors, self.inputs, rows, usual_rows), stored_depth(self.inputs, integers)
        self.strips = None
        if format.nonzero is not None:
            nonzero = sparse.arranged(format.nonzero, dense.weight, sets, gates, self.gate_width, depth)
            self.strips = sparse.choose_strips(name, settings, dense, family, nonzero, shape, self.tasks)
        if self.strips:
            self.tiling, family = sparse.choose_tiling(name, settings, self.strips, rows), self.strips.family
        else:
            self.tiling = choose_tiling(name, settings, family, shape)
        self.heights = self.tiling.heights(rows)
        self.panels = ceil_div(vectors, self.tiling.vectors)
        block = ceil_div(block_size(depth), family.values_per_step) if family.has_blocks else self.tiling.unroll
        steps, alignment = ceil_div(depth, family.values_per_step), 4 * self.lanes if machine.is_small else ALIGNMENT
        self.panel = Panel(family, self.tiling.vectors * self.lanes, steps, block, alignment)
        stored, panels = (self.strips, 1) if self.strips else (self.panel, self.panels)
        self.width = panels * stored.columns
        self.conversion = Conversion(machine, self.panel, grid) if family.convert or grid else None
        self.depth = math.prod(self.conversion.shape) if self.conversion else self.inputs
        self.depth = max(self.depth, self.strips.depth) if self.strips else self.depth

        matrix = MatrixFormat(format, stored, panels, sets, gates, self.gate_width, integers)
        self._start = constants.store(Packed(matrix.nbytes, matrix.pack, (dense.weight, dense.bias)))
        self.set_bytes = matrix.nbytes // sets

    @property
    def converted_bytes(self) -> int:
        """The scratch that `emit` needs for each row."""
        return (self.conversion.size if self.conversion else 0) + sparse.MARK_BYTES * bool(self.strips)

    def load_row(self, routine: Routine, target: Pointer, x: Pointer) -> None:
        routine.copy(target, x, self.inputs)
        routine.clear(target + self.inputs, self.depth - self.inputs)

    def emit(
        self,
        routine: Routine,
        constants: Pointer,
        x: Pointer,
        x_stride: int,
        target: Destination,
        rows: Index,
        converted: Pointer,
        backwards: Index = 0,
    ) -> None:
        """Multiplies rows of x, each finite up to `depth`, into rows that are `width` long.

        `converted` is scratch. `backwards` changes only the order of the panels.
        """
        x, x_stride, free = x.view("uint8"), 4 * x_stride, converted.view("uint8")
        if self.conversion:
            self.conversion.emit(routine, free, x, x_stride, rows)
            x, x_stride, free = free, self.conversion.size, free + rows * self.conversion.size
        last: Index | Pointer = backwards
        if self.strips:
            operands = self.conversion, x_stride, target.stride, self.tiling.prefetch, target.epilogue
            skipping, last = sparse.Walk(self.machine, self.strips, *operands), free.view("float32")
            skipping.mark(routine, last, x, rows)
            walk = skipping.function(routine.functions, self._start, self.rows, self.heights)
        else:
            walk = self._walk(routine.functions, x_stride, target.stride, target.epilogue)

        def task(number: Index) -> None:
            routine.call("product", walk, constants, x, target.y, *target.extras, rows, number, last)

        routine.tasks(self.tasks, rows * self.width * self.depth >= self._least, task)

    def _walk(self, functions: Functions, x_stride: int, y_stride: int, epilogue: Epilogue) -> tirx.PrimFunc:
        """One task's panels. Rows are the inner loop, so each panel comes from memory once for all of them."""
        routine = Routine(functions)
        constants, x, y = routine.pointer("uint8"), routine.pointer("uint8"), routine.pointer()
        extras = {name: (routine.pointer(), own) for name, own in zip(epilogue.names, epilogue.per_row, strict=True)}
        rows, task, backwards = (
            routine.integer(self.rows),
            routine.integer(0 if self.tasks == 1 else None),
            routine.integer(),
        )
        is_backwards = not self.machine.is_small and backwards > 0  # it serves only a large cache
        panel, (own_panels, left_over) = self.panel, divmod(self.panels, self.tasks)

        def tiles(height: int, span: int, number: Index, columns: int = panel.columns, first: Index = 0) -> None:
            strides = x_stride, 4 * y_stride
            function = tile_function(
                Tile(self.machine, panel, height, span, columns, self.lanes, *strides, self.tiling.prefetch, epilogue)
            )
            with routine.loop(count) as tile:
                row = done + tile * height
                parts = self.conversion.starts if self.conversion else {"x": 0}
                operands = {name: x + row * x_stride + start for name, start in parts.items()}
                operands |= {name: constants + self._start + n for name, n in panel.starts(number, first).items()}
                for name, (tensor, per_row) in (extras | {"y": (y, True)}).items():
                    operands[name] = tensor + row * y_stride * per_row + number * panel.columns + first
                routine.call("tile", function, *(operands[parameter.name] for parameter in function.params))

        done: Index = 0
        for height in self.heights:
            count = routine.let((rows - done) // height)
            with routine.when(count > 0):
                if own_panels:
                    whole, left = divmod(own_panels, span := self.tiling.span(height, own_panels))
                    with routine.loop(whole + (left > 0)) as number:
                        group = routine.let(select(is_backwards, whole + (left > 0) - 1 - number, number))
                        with routine.when(group < whole if left else True):
                            tiles(height, span, task * own_panels + group * span)
                        if left:
                            with routine.when(group >= whole):
                                tiles(height, left, task * own_panels + whole * span)
                if left_over:
                    share = round_up(ceil_div(panel.columns, self.tasks), self.lanes * panel.family.columns)
                    first = routine.let(smaller(task * share, panel.columns - share))  # the last may overlap
                    with routine.when(task * share < panel.columns), routine.loop(left_over) as number:
                        tiles(height, 1, self.tasks * own_panels + number, share, first)
            done = routine.let(done + count * height)
        return routine.finish()
