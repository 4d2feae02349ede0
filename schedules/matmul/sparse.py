"""The product with a pruned matrix: each strip of columns multiplies only the blocks that it has kept."""

import sys
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache, reduce
from operator import or_
from typing import NamedTuple

import numpy as np
from tvm import tirx
from tvm.ir import Expr

from tvm_rnn.ops.epilogue import Epilogue
from tvm_rnn.ops.linear import Linear
from tvm_rnn.ops.parameters import Parameter, Weights
from tvm_rnn.schedules.backends.machine import SECOND_CACHE, Machine
from tvm_rnn.schedules.matmul.conversion import Conversion
from tvm_rnn.schedules.matmul.families import Family, choose_family
from tvm_rnn.schedules.matmul.tiling import Shape, Tiling
from tvm_rnn.schedules.routine import ALIGNMENT, Functions, Index, Pointer, Register, Routine, ceil_div, index, round_up
from tvm_rnn.schedules.settings import Settings
from tvm_rnn.schedules.weights.formats import BLOCK, FP32, pad
from tvm_rnn.schedules.weights.sparsity import BLOCKS, GROUP, Block, Strips, group_size

MARK_BYTES = 16  # of scratch for each row: a number, and what keeps the next area aligned
_WORTH_PREFETCHING = 8192  # bytes
_BYTE_SLOTS = 0.2  # what each byte adds to the issue slots of a matrix so large that few of its like fill a cache
_SMALL, _DOUBT = (
    0.4,
    1.25,
)  # a layout of this share of the bytes wins unless it is slower by more than the counts' error
_STALLS = 1.3  # short loops take this much longer than their slots, as the estimator prices them
_STRIP_SLOTS = 40  # to start a strip, and to leave a loop whose length cannot be foreseen


def arranged(nonzero: np.ndarray, weight: Weights, sets: int, gates: int, gate_width: int, depth: int) -> np.ndarray:
    """[sets, columns, depth], for the part of a parameter that `weight` is, and padded as a product pads it."""
    for step in weight.steps if isinstance(weight, Parameter) else ():
        nonzero = step(nonzero)
    by_gate = pad(nonzero.reshape(sets * gates, -1, nonzero.shape[1]), 1, gate_width)
    return pad(by_gate.reshape(sets, gates * gate_width, -1), 2, round_up(depth, GROUP))


def _family(settings: Settings, linear: Linear, dense: Family, block: Block, rows: int) -> Family:
    """The `dense` family, or the nearest that can multiply such blocks a row at a time."""
    format, sharing, is_gathered = settings.format_of(linear.weight), settings.sharing_weights, block.inputs < GROUP
    if dense.format == FP32:
        return dense
    # Sums of halves are widened for each row, and weights only once. Such sums also keep gathered blocks apart.
    if rows > 2 or settings.machine.is_small or (sharing and is_gathered):
        format = replace(format, sums_fit_half=False)
    family = choose_family(settings.machine, format, sys.maxsize, 1, sharing, linear.grid)
    # Inputs that are gathered were not neighbours when they were rounded, so their sums have no bound.
    return replace(family, instruction=family.exact) if is_gathered and family.bounded_together > 1 else family


def choose_strips(
    name: str, settings: Settings, linear: Linear, dense: Family, nonzero: np.ndarray, shape: Shape, tasks: int
) -> Strips | None:
    """For matrices whose weights are `nonzero`, as [sets, columns, depth]. None leaves them to the `dense` family."""
    machine, rows = settings.machine, shape.rows or shape.usual_rows
    options = {str(b): Strips.holding(nonzero, b, _family(settings, linear, dense, b, rows), tasks) for b in BLOCKS}
    columns, scales = nonzero.shape[1], options[str(BLOCKS[0])].scales
    size = columns * (shape.depth * np.dtype(dense.format.dtype).itemsize + 4 * (1 + scales))
    byte_slots = _BYTE_SLOTS * (1 if machine.is_small else min(size / SECOND_CACHE * 4, 1))
    costs = {"dense": _dense_slots(machine, dense, shape, rows) + size * byte_slots}
    for key, strips in options.items():
        vectors = strips.block.outputs // _lanes(machine, strips)
        if strips.size < size and machine.tile_registers(strips.family, 1, vectors) <= machine.registers:
            cost = _slots(machine, strips, rows) + strips.size * byte_slots
            costs[key] = cost / _DOUBT if strips.size <= _SMALL * size else cost
    if len(costs) == 1:
        return None
    ranked = sorted(costs, key=costs.__getitem__)
    return options.get(settings.choices.pick_layout(f"{name}.blocks", ranked, ["", "dense", *options].index))


def _dense_slots(machine: Machine, family: Family, shape: Shape, rows: int) -> float:
    height, vectors = min(rows, 4), min(shape.vectors, 8 if rows == 1 else machine.registers // 8)
    step = machine.step_slots(family, _arithmetic(family, height, vectors), vectors / family.columns, height)
    step += height * vectors * 3 * family.has_blocks * family.values_per_step / BLOCK
    return step * (shape.depth / family.values_per_step) * (shape.vectors / vectors) * (rows / height)


def _arithmetic(family: Family, rows: int, vectors: int) -> float:
    each_sum, each_row, each_vector = family.cost
    return rows * vectors * each_sum + rows * each_row + vectors * each_vector


def _lanes(machine: Machine, strips: Strips) -> int:
    return min(machine.lanes, strips.block.outputs)


def _tallest(machine: Machine, strips: Strips) -> int:
    vectors = strips.block.outputs // _lanes(machine, strips) + bool(strips.family.weight_offset)
    fitting = (n for n in range(2, 9) if machine.tile_registers(strips.family, n, vectors) <= machine.registers - 4)
    return max(fitting, default=1)


def _slots(machine: Machine, strips: Strips, rows: int) -> float:
    """A rough count of issue slots, on the scale of `Machine.step_slots`."""
    family, vectors = strips.family, strips.block.outputs // _lanes(machine, strips)
    height, steps = min(rows, _tallest(machine, strips)), group_size(family) // family.values_per_step
    pieces = 1 if family.gather else GROUP // strips.block.inputs
    arithmetic = steps * _arithmetic(family, height, vectors + bool(family.weight_offset))
    arithmetic += height * (3 * vectors * family.has_blocks + 2 * (pieces > 1 and bool(family.instruction)))
    loads = steps * vectors / family.columns + (1 + height) * pieces + (vectors + height) * family.has_blocks
    one_pass = machine.step_slots(family, strips.unroll * arithmetic, strips.unroll * loads, 0)
    one_pass += 10 if machine.in_order else 2  # the inputs' loads wait for their positions
    tile_slots = strips.passes * one_pass + strips.number * (_STRIP_SLOTS + 4 * height * vectors)
    return _STALLS * tile_slots * rows / height


def choose_tiling(name: str, settings: Settings, strips: Strips, rows: int | None) -> Tiling:
    machine, choices = settings.machine, settings.choices
    tallest, vectors = _tallest(machine, strips), strips.block.outputs // _lanes(machine, strips)
    height = 1 if rows == 1 else choices.pick(f"{name}.strip_rows", tallest, range(1, tallest + 1))
    usual = 512 if machine.in_order else machine.usual_prefetch(strips.family, strips.size, rows == 1)
    usual *= strips.size > _WORTH_PREFETCHING
    distance = choices.pick(f"{name}.prefetch", usual, (0, 256, 512, 1024, 2048, 4096))
    return Tiling(height, vectors, height * vectors, strips.unroll, distance)


class Walk(NamedTuple):
    """A product's code, as far as it does not depend on the rows."""

    machine: Machine
    strips: Strips
    conversion: Conversion | None
    x_stride: int  # bytes between rows
    y_stride: int  # values
    prefetch: int
    epilogue: Epilogue

    @property
    def x_starts(self) -> dict[str, int]:
        return self.conversion.starts if self.conversion else {"x": 0}

    def mark(self, routine: Routine, marks: Pointer, x: Pointer, rows: Index) -> None:
        """Gives each row 0, or NaN if it is not all finite. Skipped zeros would have spread that to every result."""
        family, depth = self.strips.family, self.strips.depth
        if family.row_scales:  # the row's one scale does so
            return
        start, count = (self.x_starts["x_scale"], ceil_div(depth, BLOCK)) if family.convert else (0, depth)
        lanes = min(2 * self.machine.lanes, 1 << count.bit_length() - 1)
        with routine.loop(rows) as row:
            total, values = (
                routine.register(_zeros("float32", lanes)),
                (x + row * self.x_stride + start).view("float32"),
            )
            with routine.vectors(count, lanes) as (first, _):
                total.set(tirx.Add(total.value, tirx.Mul((values + first).vector(lanes), _zeros("float32", lanes))))
            while lanes := lanes // 2:
                total = routine.register(_part(total.value, 0, lanes) + _part(total.value, lanes, lanes))
            marks[row] = total.value

    def function(self, functions: Functions, start: int, known_rows: int | None, heights: list[int]) -> tirx.PrimFunc:
        """One task's strips. Rows are the inner loop, so each strip comes from memory once for all of them."""
        routine, strips = Routine(functions), self.strips
        constants, x, y = routine.pointer("uint8"), routine.pointer("uint8"), routine.pointer()
        extras = [routine.pointer() for _ in self.epilogue.per_row]
        rows, task, marks = routine.integer(known_rows), routine.integer(), routine.pointer()
        parts = {name: constants + start + offset for name, offset in strips.starts.items()}
        firsts, shares = parts["firsts"].view("int32"), parts["shares"].view("int32")
        begin, end = (shares[task], shares[task + 1]) if strips.tasks > 1 else (0, strips.number)

        done: Index = 0
        for height in heights:
            count = routine.let((rows - done) // height)
            with routine.when(count > 0), routine.loop(end - begin) as number:
                strip = begin + number
                first, after = firsts[strip], firsts[strip + 1]
                positions = parts["positions"].view(strips.position_type) + first * strips.pass_positions
                own = parts["head"] + strip * strips.head_bytes, positions, parts["weight"] + first * strips.pass_bytes
                with routine.loop(count) as tile:
                    row, column = done + tile * height, strip * strips.block.outputs
                    results = zip((y, *extras), (True, *self.epilogue.per_row), strict=True)
                    places = (tensor + row * self.y_stride * per_row + column for tensor, per_row in results)
                    operands = *own, x + row * self.x_stride, marks + row, *places, after - first
                    routine.call("strip", _tile_function(self, height), *operands)
            done = routine.let(done + count * height)
        return routine.finish()


def _spread(value: Expr, lanes: int) -> Expr:
    return tirx.Broadcast(value, lanes) if lanes > 1 else value


def _part(vector: Expr, first: int, lanes: int) -> Expr:
    return vector if lanes == vector.ty.dtype.lanes else tirx.Shuffle([vector], list(range(first, first + lanes)))


def _zeros(dtype: str, lanes: int) -> Expr:
    return _spread(tirx.const(0, dtype), lanes)


_Sums = dict[tuple[int, int], Register]  # by row and column


class _Window:
    """Memory at fixed distances from one address, which is how a back end can tell neighbouring loads."""

    def __init__(self, pointer: Pointer, name: str) -> None:
        self.routine, self.buffer = pointer.routine, tirx.decl_buffer((1,), pointer.dtype, name, layout=None)
        self.routine.emit(tirx.DeclBuffer(self.buffer, data=tirx.reinterpret(self.buffer.data.ty, pointer.address)))

    def __call__(self, first: int, lanes: int = 1) -> Expr:
        return tirx.BufferLoad(self.buffer, [tirx.Ramp(index(first), index(1), lanes) if lanes > 1 else index(first)])

    def store(self, first: int, vector: Expr) -> None:
        self.routine.emit(tirx.BufferStore(self.buffer, vector, self(first, vector.ty.dtype.lanes).indices))


@cache
def _tile_function(walk: Walk, rows: int) -> tirx.PrimFunc:
    routine = Routine(Functions())
    _Tile(walk, rows, routine).emit()
    return walk.machine.ordered(routine.finish(walk.machine), {"x": "factors", "weight": "vectors"})


class _Tile:
    """y = epilogue(x @ weight + bias) for one strip and a few rows, with every sum in a register."""

    def __init__(self, walk: Walk, rows: int, routine: Routine) -> None:
        self.walk, self.rows, self.routine, self.strips = walk, range(rows), routine, walk.strips
        self.family, self.width = walk.strips.family, walk.strips.block.outputs
        self.lanes = _lanes(walk.machine, walk.strips)
        self.columns = range(0, self.width, self.lanes)
        # In a register of partial sums.
        self.step_lanes = 1 if self.family.sums_across else min(self.lanes * self.family.columns, self.width)
        self.steps = group_size(self.family) // self.family.values_per_step
        self.head, self.positions = routine.pointer(), routine.pointer(walk.strips.position_type)
        self.weight, self.x, self.marks = routine.pointer("uint8"), routine.pointer("uint8"), routine.pointer()
        self.y, *self.extras = (routine.pointer() for _ in range(1 + len(walk.epilogue.per_row)))
        self.passes = routine.integer()

    def emit(self) -> None:
        walk, routine, strips, family, lanes = self.walk, self.routine, self.strips, self.family, self.lanes
        # A few sums would wait for each other's latency, so the steps take turns at several sets of them.
        wanted = ceil_div(4 if family.instruction else 8, len(self.rows) * len(self.columns))
        turns = 1 if walk.machine.is_small else min(wanted, strips.unroll * (1 if family.has_blocks else self.steps))
        kind = ("int32", self.step_lanes) if family.row_scales else ("float32", lanes)
        sets = [self._sums(*kind) for _ in range(turns)]
        self._prefetch(self.head, max(strips.head_bytes, 2 * ALIGNMENT), range(0, strips.head_bytes, ALIGNMENT))
        with routine.loop(self.passes) as number:
            positions = self.positions + number * strips.pass_positions
            weights = self.weight + number * strips.pass_bytes
            self._prefetch(positions, 2 * ALIGNMENT, [0])
            windows = _Window(positions, "positions"), _Window(weights.view(family.weight), "weight")
            for group in range(strips.unroll):
                own = (
                    n for n in range(0, strips.pass_bytes, ALIGNMENT) if n * strips.unroll // strips.pass_bytes == group
                )
                self._prefetch(weights, walk.prefetch, own)
                self._group(group, *windows, sets)

        head, marks, y = _Window(self.head, "head"), _Window(self.marks, "marks"), _Window(self.y, "y")
        extras = [_Window(extra, "extra") for extra in self.extras]
        scales = _Window((self.x + walk.x_starts.get("x_scale", 0)).view("float32"), "x_scale")
        for row in self.rows:
            for column in self.columns:
                total, start = reduce(tirx.Add, (self._exact(sums, row, column) for sums in sets)), head(column, lanes)
                if family.row_scales:
                    step, *zero = (_spread(scales(row * walk.x_stride // 4 + n), lanes) for n in range(strips.scales))
                    start = start + head(2 * self.width + column, lanes) * zero[0] if zero else start
                    total = start + total.astype(start.ty.dtype) * head(self.width + column, lanes) * step
                else:
                    total = total + (start + _spread(marks(row), lanes))
                places = (row * walk.y_stride * per_row + column for per_row in walk.epilogue.per_row)
                inputs = [extra(place, lanes) for extra, place in zip(extras, places, strict=True)]
                y.store(row * walk.y_stride + column, walk.epilogue(routine.keep(total), inputs))

    def _prefetch(self, start: Pointer, ahead: int, lines: Iterable[int]) -> None:
        for line in lines if self.walk.prefetch else ():
            self.routine.emit(self.walk.machine.prefetch(start.address, ahead + line))

    def _sums(self, dtype: str, lanes: int) -> _Sums:
        """Where weights have an offset, a column of zeros beyond the last finds its share."""
        columns = [*range(0, self.width, lanes), *[self.width] * (dtype == "int32" and bool(self.family.weight_offset))]
        return {(row, n): self.routine.register(_zeros(dtype, lanes)) for row in self.rows for n in columns}

    def _exact(self, sums: _Sums, row: int, column: int) -> Expr:
        total = sums[row, column].value
        if total.ty.dtype.lanes < self.lanes:
            return tirx.Shuffle([sums[row, column + n].value for n in range(self.lanes)], list(range(self.lanes)))
        return total - sums[row, self.width].value if (row, self.width) in sums else total

    def _group(self, group: int, positions: _Window, weights: _Window, sets: list[_Sums]) -> None:
        family, lanes, inputs = self.family, self.step_lanes, self.strips.block.inputs
        pieces, steps = group_size(family) // inputs, self.steps
        places = [index(positions(group * pieces + n)) * inputs for n in range(pieces)]
        factors = self._gathered(positions(group * pieces, pieces)) if family.gather else self._factors(places)
        partial = self._sums("int32" if family.instruction else family.x, lanes) if family.has_blocks else None
        for step in range(steps):
            number = group * steps + step
            sums = partial or sets[number % len(sets)]
            for (row, column), total in sums.items():
                xs = [_spread(factor, lanes) for factor in factors(row, step)]
                if column == self.width:
                    weight = _spread(tirx.const(int(family.packing(np.zeros(1, np.int32))[0]), "int32"), lanes)  # type: ignore[misc]
                else:
                    weight = weights(number * self.width + column, lanes)
                if family.instruction:
                    total.set(family.instruction(total.value, weight, *xs))
                else:
                    weight = tirx.reinterpret(f"float16x{lanes}", weight) if family.weight == "int16" else weight
                    total.set(total.value + xs[0] * weight.astype(total.value.ty.dtype))
        if partial:
            self._scale(partial, places[0] // BLOCK, sets[group % len(sets)])

    def _gathered(self, positions: Expr) -> Callable[[int, int], list[Expr]]:
        assert self.family.gather
        addresses = ((self.x + row * self.walk.x_stride).address for row in self.rows)
        xs = [self.routine.keep(self.family.gather(address, positions)) for address in addresses]
        return lambda row, step: [xs[row]]

    def _factors(self, places: list[Expr]) -> Callable[[int, int], list[Expr]]:
        """What a row gives a step: a real number, or a word of four bytes in the parts that the family takes."""
        family, size = self.family, np.dtype(self.family.x).itemsize
        is_gathered = bool(family.instruction) and len(places) > 1
        dtype, each = "uint8" if is_gathered else family.x, 1 if family.instruction else size
        windows = [_Window((self.x + place * each).view(dtype), "x") for place in places]

        def factors(row: int, step: int) -> list[Expr]:
            start = row * self.walk.x_stride // np.dtype(dtype).itemsize
            if not family.instruction:
                return [windows[step](start) if len(windows) > 1 else windows[0](start + step)]
            if not is_gathered:
                return [windows[0](start + part) for part in range(GROUP // size)]
            shifted = [
                window(start).astype(family.x) << tirx.const(8 * (n % size), family.x)
                for n, window in enumerate(windows)
            ]
            return [reduce(or_, shifted[first : first + size]) for first in range(0, GROUP, size)]

        return factors

    def _scale(self, partial: _Sums, block: Expr, sums: _Sums) -> None:
        weight_scales = _Window(self.head + (block + 1) * self.width, "weight_scale")
        x_scales = _Window((self.x + self.walk.x_starts.get("x_scale", 0)).view("float32") + block, "x_scale")
        for (row, column), total in sums.items():
            lane = column % self.step_lanes
            term = self._exact(partial, row, column - lane)
            term = _part(term, lane, self.lanes).astype(total.value.ty.dtype)
            term = term * weight_scales(column, self.lanes) if self.family.format.has_scales else term
            term = term * _spread(x_scales(row * self.walk.x_stride // 4), self.lanes) if self.family.convert else term
            total.set(total.value + term)
