"""Schedules one step of any cell: a product, then vectorised gate arithmetic, for each phase."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple

from tvm import te, tirx

from tvm_rnn.ops.activations import real
from tvm_rnn.ops.cells import Cell, Phase, Step
from tvm_rnn.schedules.backends.machine import Machine
from tvm_rnn.schedules.lowering import lower, schedule_of
from tvm_rnn.schedules.matmul.product import Destination, Product
from tvm_rnn.schedules.recurrent import gates
from tvm_rnn.schedules.recurrent.plan import Plan
from tvm_rnn.schedules.routine import Arena, Index, Packed, Pointer, Routine, ceil_div, round_up
from tvm_rnn.schedules.settings import Settings
from tvm_rnn.schedules.weights.formats import pad

FLOAT = 4  # bytes


class _Update(NamedTuple):
    """A phase's compiled halves."""

    source: str
    product: Product
    gates: list[tuple[gates.Gates, int]]  # for some sequences at once and then the rest, each with its table's start


class CellCode:
    """One direction's packed weights, functions and scratch."""

    def __init__(self, cell: Cell, settings: Settings, plan: Plan, scratch: Arena, outputs: Collection[str]) -> None:
        self.cell, self.settings, self.plan, self.scratch = cell, settings, plan, scratch
        slots, chunk, constants = plan.slots, plan.chunk, Arena.on(settings.machine)
        self.constants = constants
        self.gate_width = round_up(cell.units, settings.machine.lanes_for(cell.units))
        self._abreast = settings.choices.pick("abreast", settings.machine.abreast, (1, 2, 3, 4, 6))
        self.widths: dict[str, int] = {}
        self.padded: dict[str, int] = {}

        self.input = None
        if cell.input:
            name = "single_input" if plan.chunk_rows == 1 else "input"
            self.input = Product(name, cell.input, settings, constants, plan.chunk_rows, chunk, cell.gates)
        self.projected_width = self.input.width if self.input else cell.gates * self.gate_width
        padded = partial(pad, axis=0, size=self.gate_width)
        self.constant_starts = {
            name: constants.store(Packed(FLOAT * self.gate_width, padded, [vector]))
            for name, vector in cell.constants.items()
        }

        phases, rows = cell.phases(), (plan.rows, plan.usual_rows)
        products = [Product(phase.source, phase.dense, settings, constants, *rows, phase.gates) for phase in phases]
        for product, most in [*((product, slots) for product in products), (self.input, chunk)]:
            if product:  # a tile with more rows than scratch has would never run
                product.heights = [height for height in product.heights if height <= most]
        steps = list(map(self._steps, phases, products))
        for phase, product in zip(phases, products, strict=True):
            self.padded[phase.source] = max(self.padded[phase.source], product.depth)
        kept = {*cell.state, *outputs, *(phase.source for phase in phases), *(n for own in steps for n in own[0].read)}
        self.updates = [self._update(*parts, kept) for parts in zip(phases, products, steps, strict=True)]

        converted = [slots * product.converted_bytes // 4 for product in products]
        floats = {
            **{name: slots * width for name, width in self.padded.items() if name in kept},
            "gathered": chunk * self.input.depth if self.input else 0,
            "projected": chunk * self.projected_width,
            "product": slots * max(product.width for product in products),
            "converted": max(*converted, chunk * self.input.converted_bytes // 4 if self.input else 0),
        }
        self.starts = {name: scratch.reserve(FLOAT * count) for name, count in floats.items()}

    def _steps(self, phase: Phase, product: Product) -> list[Step]:
        """A narrow cell takes several sequences at once, to have enough vectors abreast."""
        room = self._abreast * 3 // 2 // (product.gate_width // product.lanes)
        rows = self.plan.rows or 1
        together = ceil_div(rows, ceil_div(rows, max(room, 1)))
        return [self._step(phase, product, count) for count in (together, rows % together) if count]

    def _step(self, phase: Phase, product: Product, rows: int) -> Step:
        step = Step(rows, len(phase.dense.weight) // phase.gates, product.gate_width, self.cell.gates, phase.gates)
        phase.update(step)
        for name in step.defined:
            self.widths[name], self.padded[name] = step.width, step.padded
        return step

    def _update(self, phase: Phase, product: Product, steps: list[Step], kept: Collection[str]) -> _Update:
        strides: dict[str, tuple[int, ...]] = {name: (FLOAT * width,) for name, width in self.padded.items()}
        strides |= dict.fromkeys(self.cell.constants, (0,))  # every sequence reads the same
        strides["x"] = FLOAT * self.gate_width, FLOAT * self.projected_width
        strides["product"] = FLOAT * product.gate_width, FLOAT * product.width
        scheduled = (
            gates.schedule(s, kept, strides, self.settings.machine, product.lanes, self._abreast) for s in steps
        )
        return _Update(phase.source, product, [(each, self.constants.store(each.table)) for each in scheduled])


@dataclass
class BoundCell:
    """Emits a cell's work into a routine."""

    code: CellCode
    routine: Routine
    constants: Pointer
    scratch: Pointer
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
            source, product, _ = update
            written = round_up(code.widths[source], code.settings.machine.lanes_for(code.widths[source]))
            if source not in code.cell.state and product.depth > written:
                with routine.loop(running) as slot:
                    routine.clear(self.vector(source, slot) + written, product.depth - written)
            # Weights that overflow a cache are walked to and fro, so each step begins with those still in it.
            with routine.when(update is not code.updates[0] or self.mirrored < 1):
                self._multiply_state(update, running, (number + self.mirrored) % 2 if code.plan.to_and_fro else 0)
            self._activate(update, running, first_row)

    def _activate(self, update: _Update, running: Index, first_row: Index) -> None:
        done: Index = 0
        for scheduled, table in update.gates:
            with self.routine.loop(count := (running - done) // scheduled.rows) as group:
                slot = done + group * scheduled.rows
                projected = self._area("projected") + (first_row + slot) * self.code.projected_width
                products = projected, self._area("product") + slot * update.product.width
                vectors = (self.vector(name, slot) for name in scheduled.vectors)
                self.routine.call("gates", scheduled.function, *products, *vectors, self.constants + table)
            done += count * scheduled.rows

    def _multiply_state(self, update: _Update, rows: Index, backwards: Index) -> None:
        self._multiply(
            update.product, self.vector(update.source, 0), self.code.padded[update.source], "product", rows, backwards
        )

    def _multiply(self, product: Product, x: Pointer, stride: int, area: str, rows: Index, backwards: Index) -> None:
        y, converted = Destination(self._area(area), product.width), self._area("converted")
        product.emit(self.routine, self.constants, x, stride, y, product.rows or rows, converted, backwards)


@cache
def _scale_function(machine: Machine, width: int) -> tirx.PrimFunc:
    """A factor of zero starts afresh, even from a state that holds NaN."""
    factor, state = te.placeholder((1,), name="factor"), te.placeholder((width,), name="state")
    scaled = te.compute((width,), lambda j: tirx.Select(tirx.abs(factor[0]) <= 0, real(0), factor[0] * state[j]), "y")
    schedule = schedule_of([factor, state, scaled])
    schedule.vectorize(schedule.split(schedule.get_loops("y")[0], [None, 4])[1])
    return lower(schedule.mod["main"], machine)
