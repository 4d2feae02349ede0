"""Schedules one step of any cell: a product, then vectorised gate arithmetic, for each phase."""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from tvm import te, tirx

from tvm_rnn.ops.activations import real
from tvm_rnn.ops.cells import Cell, Phase, Step
from tvm_rnn.schedules.lowering import lower, schedule_of
from tvm_rnn.schedules.precision import pad
from tvm_rnn.schedules.product import Product, lanes_for
from tvm_rnn.schedules.routine import Index, Layout, Pointer, Routine, round_up
from tvm_rnn.schedules.settings import Machine, Settings

FLOAT = 4  # bytes


class _Update(NamedTuple):
    """A phase's compiled halves."""

    source: str
    product: Product
    function: tirx.PrimFunc
    vectors: list[str]  # the function's arguments after the two products


class CellCode:
    """One direction's packed weights, functions and scratch.

    Scratch holds each vector for `slots` sequences, and the inputs of `chunk` rows. `rows` and
    `hoisted_rows` are how many of each there are at every step and in every chunk, if that is known.
    """

    def __init__(
        self,
        cell: Cell,
        settings: Settings,
        constants: Layout,
        scratch: Layout,
        slots: int,
        rows: int | None,
        known_batch: bool,
        chunk: int,
        hoisted_rows: int | None,
    ) -> None:
        self.cell, self.settings, self.constants, self.scratch = cell, settings, constants, scratch
        self.slots, self.rows, self.chunk = slots, 1 if slots == 1 else rows, chunk
        self.gate_width = round_up(cell.units, lanes_for(cell.units, settings.machine))
        self.widths: dict[str, int] = {}
        self.padded: dict[str, int] = {}

        self.input = None
        if cell.input:
            name = "single_input" if hoisted_rows == 1 else "input"
            self.input = Product(name, cell.input, settings, constants, hoisted_rows, chunk, cell.gates)
        self.updates = [self._phase(phase, slots if known_batch else 1) for phase in cell.phases()]
        for update in self.updates:
            self.padded[update.source] = max(self.padded[update.source], update.product.depth)
        self.constant_starts = {n: constants.store(pad(v, 0, self.gate_width)) for n, v in cell.constants.items()}

        products = [update.product for update in self.updates]
        self.projected_width = self.input.width if self.input else cell.gates * self.gate_width
        quantized = [slots * product.quantized_words for product in products]
        floats = {
            **{name: slots * width for name, width in self.padded.items()},
            "gathered": chunk * self.input.depth if self.input else 0,
            "projected": chunk * self.projected_width,
            "product": slots * max(product.width for product in products),
            "quantized": max(*quantized, chunk * self.input.quantized_words if self.input else 0),
        }
        self.starts = {name: scratch.reserve(FLOAT * count) for name, count in floats.items()}

    def _phase(self, phase: Phase, usual_rows: int) -> _Update:
        product = Product(phase.source, phase.dense, self.settings, self.constants, self.rows, usual_rows, phase.gates)
        step = Step(len(phase.dense.weight) // phase.gates, product.gate_width, self.cell.gates, phase.gates)
        phase.update(step)
        for name in step.defined:
            self.widths[name], self.padded[name] = step.width, step.padded

        schedule = schedule_of([step.x, step.product, *step.read.values(), *step.defined.values()])
        # An activation is one long chain of dependent instructions, so several vectors go through it abreast.
        abreast = self.settings.choices.pick("abreast", 4 if self.settings.machine.neon else 2, (1, 2, 3, 4, 6))
        vectors = step.padded // product.lanes
        abreast = vectors if vectors <= abreast + 1 else max(n for n in range(1, abreast + 1) if vectors % n == 0)
        for name in step.defined:
            schedule.vectorize(schedule.split(schedule.get_loops(name)[0], [None, abreast * product.lanes])[1])
        function = lower(schedule.mod["main"], self.settings.machine)
        return _Update(phase.source, product, function, [*step.read, *step.defined])


@dataclass
class BoundCell:
    """Emits a cell's work into a routine."""

    code: CellCode
    routine: Routine
    constants: Pointer
    scratch: Pointer
    threads: Index
    mirrored: Index  # 1 if a single step is to take its two products, and their panels, in the opposite order

    def _area(self, name: str) -> Pointer:
        return (self.scratch + self.code.starts[name]).view("float32")

    def vector(self, name: str, slot: Index) -> Pointer:
        if name in self.code.constant_starts:
            return self.constants + self.code.constant_starts[name]
        return self._area(name) + slot * self.code.padded[name]

    def load_input(self, row: Index, x: Pointer) -> None:
        code = self.code
        if code.input:
            code.input.load_row(self.routine, self._area("gathered") + row * code.input.depth, x)
            return
        for gate in range(code.cell.gates):
            target = self._area("projected") + row * code.projected_width + gate * code.gate_width
            self.routine.copy(target, x + gate * code.cell.units, code.cell.units)

    def project(self, rows: Index) -> None:
        with self.routine.when(self.mirrored > 0):
            self._multiply_state(self.code.updates[0], rows, 1)
        if product := self.code.input:
            self._multiply(product, self._area("gathered"), product.depth, "projected", rows, self.mirrored)

    def scale_state(self, slot: Index, factor: Pointer) -> None:
        for name in self.code.cell.state:
            function = _scale_function(self.code.settings.machine, self.code.padded[name])
            self.routine.call("keep", function, factor, self.vector(name, slot), self.vector(name, slot))

    def step(self, number: Index, running: Index, first_row: Index) -> None:
        code, routine = self.code, self.routine
        for update in code.updates:
            source, product, function, vectors = update
            written = round_up(code.widths[source], lanes_for(code.widths[source], code.settings.machine))
            if source not in code.cell.state and product.depth > written:
                with routine.loop(running) as slot:
                    routine.clear(self.vector(source, slot) + written, product.depth - written)
            # Weights that overflow a cache are walked to and fro, so each step begins with those still in it.
            with routine.when(update is not code.updates[0] or self.mirrored < 1):
                self._multiply_state(update, running, (number + self.mirrored) % 2)
            with routine.loop(running) as slot:
                projected = self._area("projected") + (first_row + slot) * code.projected_width
                products = projected, self._area("product") + slot * product.width
                routine.call("gates", function, *products, *(self.vector(name, slot) for name in vectors))

    def _multiply_state(self, update: _Update, rows: Index, backwards: Index) -> None:
        self._multiply(
            update.product, self.vector(update.source, 0), self.code.padded[update.source], "product", rows, backwards
        )

    def _multiply(self, product: Product, x: Pointer, stride: int, area: str, rows: Index, backwards: Index) -> None:
        y, quantized = self._area(area), self._area("quantized")
        product.emit(
            self.routine, self.constants, x, stride, y, product.rows or rows, self.threads, quantized, backwards
        )


@cache
def _scale_function(machine: Machine, width: int) -> tirx.PrimFunc:
    """A factor of zero starts afresh, even from a state that holds NaN."""
    factor, state = te.placeholder((1,), name="factor"), te.placeholder((width,), name="state")
    scaled = te.compute((width,), lambda j: tirx.Select(tirx.abs(factor[0]) <= 0, real(0), factor[0] * state[j]), "y")
    schedule = schedule_of([factor, state, scaled])
    schedule.vectorize(schedule.split(schedule.get_loops("y")[0], [None, 4])[1])
    return lower(schedule.mod["main"], machine)
