"""Schedules a dense layer or a convolution as matrix products, a chunk of rows at a time."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from tvm import tirx
from tvm.ir import Expr

from tvm_rnn.ops.convolution import Convolution, Geometry
from tvm_rnn.ops.deferred import Deferred
from tvm_rnn.ops.linear import Linear
from tvm_rnn.schedules.convolution import depthwise, winograd
from tvm_rnn.schedules.convolution.patches import Patches, Rows
from tvm_rnn.schedules.convolution.sliding import Sliding
from tvm_rnn.schedules.convolution.winograd import Winograd
from tvm_rnn.schedules.matmul import narrow
from tvm_rnn.schedules.matmul.product import Destination, Product, worth_a_thread
from tvm_rnn.schedules.routine import (
    Arena,
    Functions,
    Index,
    Kernel,
    Pointer,
    Routine,
    Signature,
    ceil_div,
    round_up,
    smaller,
)
from tvm_rnn.schedules.settings import Choices, Settings
from tvm_rnn.schedules.weights.formats import FP32, Format, Hope

_CHUNK_BYTES = 256 * 1024  # a chunk's rows pass once per panel, so they should stay in the second cache
_CHUNKS = 24, 48, 96, 192
_SMALL_CHUNK_BYTES, _SMALL_CHUNKS = 2 * 1024, (4, 8, 16, 48)  # where memory is scarce: at least one tile
_MOVING = 12  # columns of a product that take as long as one value's transform or copy
_LONG_LINE = 96  # stands for a line whose length is free


def schedule(op: Convolution, signature: Signature, settings: Settings, functions: Functions) -> Kernel:
    if op.is_depthwise:
        return depthwise.schedule(op, signature, settings, functions)
    routine, constants = Routine(functions), Arena.on(settings.machine)
    x, *extras, y = (routine.pointer() for _ in range(2 + len(op.epilogue.per_row)))
    weights, memory = routine.pointer("uint8"), routine.pointer()
    geometry = Geometry.of(list(map(routine.integer, signature.integers)))
    frame = _Frame(routine, constants, x, extras, y, weights, memory, geometry)
    routine.context()
    form = _choose_winograd(op, geometry, settings)
    scratch = _Chunks(op, frame, settings, form).emit()
    if form:
        untuned = Choices(lead=settings.choices.lead, layouts=settings.choices.layouts)
        pixels = math.prod(geometry.lengths, start=geometry.images)
        with routine.when(_any_too_large(x, pixels, op.channels, settings.machine.lanes)):
            scratch = max(scratch, _Repairs(op, frame, replace(settings, threads=1, choices=untuned)).emit())
    return Kernel(routine.finish(settings.machine), constants, scratch)


def hoped(op: Convolution, wanted: Format, weight: np.ndarray) -> Hope | None:
    """Winograd's transforms would magnify the rounding of narrower types."""
    if wanted == FP32 and op.windows and op.groups == 1 and (taps := op.windows[-1].taps) in winograd.TAPS:
        return Hope(replace(wanted, has_even_taps=True), winograd.suits(weight.reshape(-1, taps, op.channels)))
    return None


def format_for(op: Convolution, wanted: Format, weight: np.ndarray) -> Format:
    hope = None if isinstance(weight, Deferred) else hoped(op, wanted, weight)
    return hope.format if hope and hope.holds else wanted.fitted(weight)


def _choose_winograd(op: Convolution, geometry: Geometry, settings: Settings) -> Winograd | None:
    if settings.machine.is_small:  # it takes twice the weights, and more code
        return None
    if not settings.format_of(op.dense.weight).has_even_taps or min(op.channels, op.width) < 16:
        return None
    (taps, *spacing), grid = op.windows[-1][:3], op.dense.grid
    if spacing != [1, 1] or (grid and not grid.is_met):  # its transforms would leave a quantised file's grid
        return None
    form, line = Winograd(taps), geometry.counts[-1] if isinstance(geometry.counts[-1], int) else _LONG_LINE
    lines = math.prod(geometry.counts[:-1], start=geometry.images)

    def cost(pairs: int) -> float:
        """Weights take as long to read as a few rows take to multiply."""
        items = ceil_div(line, winograd.RESULTS) if pairs else line
        rows = items * lines if isinstance(lines, int) else items * _LONG_LINE
        moves = _MOVING * (1 + op.width * taps / op.dense.weight.shape[1]) if pairs else _MOVING / 3
        return (form.points if pairs else taps) * (rows + 4) * (op.width + moves)

    # One free axis is often a stream's few frames.
    is_doubtful = len(op.windows) == 1 and not isinstance(geometry.rows, int)
    ranked = (0, 1) if is_doubtful else sorted((0, 1), key=cost)
    return form if settings.choices.pick_layout("pairs", ranked, lambda pairs: 1 + pairs) else None


def _any_too_large(x: Pointer, rows: Index, width: int, lanes: int) -> Expr:
    """For Winograd's method. A NaN is not, as it spoils the same results either way."""
    routine, lanes = x.routine, min(4 * lanes, 1 << width.bit_length() - 1)
    limit = tirx.Broadcast(tirx.const(winograd.LARGEST, "float32"), lanes)
    found = routine.register(limit)
    with routine.loop(rows) as row, routine.vectors(width, lanes) as (start, _):
        size = routine.keep(tirx.abs((x + row * width + start).vector(lanes)))
        found.set(tirx.Select(size > found.value, size, found.value))
    return tirx.any(*(tirx.Shuffle([found.value], [lane]) > winograd.LARGEST for lane in range(lanes)))


class _Frame(NamedTuple):
    """The kernel that is being written, and its parameters."""

    routine: Routine
    constants: Arena
    x: Pointer
    extras: Sequence[Pointer]
    y: Pointer
    weights: Pointer
    memory: Pointer
    geometry: Geometry


class _Chunks:
    """Each group has a product of its own. Zeros between the groups of a shared one would spread a NaN."""

    def __init__(self, op: Convolution, frame: _Frame, settings: Settings, form: Winograd | None = None) -> None:
        self.op, self.frame, self.settings, self.winograd = op, frame, settings, form
        self.scratch = Arena.on(settings.machine)
        self.points, together = (form.points, winograd.RESULTS) if form else (1, 1)
        sliding = Sliding(frame.routine, op.windows, frame.geometry, together) if op.windows else None
        self.items = sliding.items if sliding else frame.geometry.images
        parts = op.channels // op.groups, op.width // op.groups
        self.patches = Patches(frame.routine, op, sliding, form, *parts, settings.machine.lanes)
        self.least = worth_a_thread(settings)
        self._plan(form.weights(op.dense, op.channels) if form else op.dense)

    def _plan(self, dense: Linear) -> None:
        """Threads take whole chunks if there are several, and otherwise share out the columns."""
        settings, total = self.settings, self.items if isinstance(self.items, int) and self.items > 0 else None
        is_small = settings.machine.is_small
        room, options = (_SMALL_CHUNK_BYTES, _SMALL_CHUNKS) if is_small else (_CHUNK_BYTES, _CHUNKS)
        fitting = room // (4 * self.points * (dense.weight.shape[1] + self.patches.width))
        chunk = max((rows for rows in options if rows <= fitting), default=options[0])
        if total is None or total > options[0]:
            chunk = settings.choices.pick("rows", chunk, options)
        rows = total if total and total <= chunk else None
        is_long = total is not None or self.op.windows or dense.weight.size < self.least
        self.tasks = settings.threads if is_long and not rows else 1
        own = replace(settings, threads=1) if self.tasks > 1 else settings
        name = "paired" if self.winograd else "single_input" if rows == 1 else "input"
        sets = self.op.groups * self.points
        self.product: Product | narrow.NarrowProduct = (
            narrow.NarrowProduct(dense, own, self.frame.constants, rows)
            if sets == 1 and narrow.is_chosen(name, dense, own)
            else Product(name, dense, own, self.frame.constants, rows, rows or chunk, sets=sets)
        )
        tallest = self.product.tiling.rows
        self.chunk = rows or round_up(chunk, tallest)
        if not rows:  # only the last chunk has rows left over. If their number is free, it may be all that there are.
            shorter = [total % tallest] if total else [4] * (tallest > 5) + self.product.heights[1:]
            shorter = shorter[-1:] if is_small else shorter  # each height is another copy of the code
            self.product.heights = [tallest, *filter(None, shorter)]

    def emit(self) -> int:
        """Gives the bytes of scratch that it needs."""
        routine, product = self.frame.routine, self.product
        # The caller's rows serve as they are, unless windows overlap them or the product wants them padded.
        self.gathers = bool(self.op.windows) or product.depth > product.inputs
        self.scatters = bool(self.winograd) or product.width > self.patches.width
        self.zeros = self.frame.constants.store(np.zeros(self.patches.channels * bool(self.op.windows), np.float32))
        widths = product.depth * self.gathers, product.width * self.scatters, product.converted_bytes // 4
        self.areas = [(self.scratch.reserve(4 * self.points * self.chunk * width) // 4, width) for width in widths]
        chunks = routine.let(ceil_div(self.items, self.chunk))

        def task(number: Index) -> None:
            start, end = (routine.let(chunks * share // self.tasks) for share in (number, number + 1))
            with routine.loop(end - start) as chunk, routine.loop(self.op.groups) as group:
                first = routine.let((start + chunk) * self.chunk)
                count = product.rows or routine.let(smaller(self.chunk, self.items - first))
                self._chunk(self.frame.memory + number * (self.scratch.size // 4), group, first, count)

        routine.tasks(self.tasks, self.items * self.op.dense.weight.size >= self.least, task)
        return self.tasks * self.scratch.size

    def _chunk(self, memory: Pointer, group: Index, first: Index, count: Index) -> None:
        routine, op, product, patches = self.frame.routine, self.op, self.product, self.patches
        gathered, products, converted = (Rows(memory + start, n, self.chunk * n) for start, n in self.areas)
        x = self.frame.x + group * patches.channels
        if self.gathers:
            patches.gather(gathered, x, (self.frame.weights + self.zeros).view("float32"), first, count)
            with routine.when(product.depth > product.inputs), routine.loop(count) as row:
                routine.clear(gathered.at(row) + product.inputs, product.depth - product.inputs)
        source = gathered if self.gathers else Rows(x + first * op.channels, op.channels, 0)
        self._multiply(source, products, converted, group, first, count)

    def _multiply(
        self, source: Rows, products: Rows, converted: Rows, group: Index, first: Index, count: Index
    ) -> None:
        routine, op, product, patches = self.frame.routine, self.op, self.product, self.patches
        y, *extras = (tensor + group * patches.width for tensor in (self.frame.y, *self.frame.extras))
        with routine.loop(self.points) as point:
            if self.scatters:
                target = Destination(products.at(0, point), product.width)
            else:
                own = [extra + first * op.width * rows for extra, rows in zip(extras, op.epilogue.per_row, strict=True)]
                target = Destination(y + first * op.width, op.width, op.epilogue, own)
            weights = self.frame.weights + (group * self.points + point) * product.set_bytes
            product.emit(routine, weights, source.at(0, point), source.stride, target, count, converted.start)
        if self.scatters:
            patches.scatter(products, y, extras, first, count)


class _Repairs(_Chunks):
    """Direct sums, one at a time, for just the results whose windows hold a value too large for Winograd's method."""

    def _plan(self, dense: Linear) -> None:
        self.tasks = self.chunk = 1
        self.product = Product("repair", dense, self.settings, self.frame.constants, 1, 1)

    def _multiply(
        self, source: Rows, products: Rows, converted: Rows, group: Index, first: Index, count: Index
    ) -> None:
        with self.frame.routine.when(_any_too_large(source.start, 1, self.product.inputs, self.patches.lanes)):
            super()._multiply(source, products, converted, group, first, count)
