"""The one time loop, which drives every cell.

Sequences are taken in groups, and time in chunks, so scratch does not grow with either. Within a
group the longest sequence has slot 0: the sequences still running are always the first slots, and
advance together as one shrinking batch.
"""

from collections.abc import Callable

from tvm import tirx

from tvm_rnn.ops.recurrent import Recurrent
from tvm_rnn.schedules.recurrent.cell import BoundCell, CellCode
from tvm_rnn.schedules.recurrent.plan import group_size, make_plan, worth_threads
from tvm_rnn.schedules.routine import (
    Arena,
    Functions,
    Index,
    Kernel,
    Pointer,
    Routine,
    Signature,
    ceil_div,
    index,
    select,
    smaller,
    stored_type,
)
from tvm_rnn.schedules.settings import Settings


def schedule(layer: Recurrent, signature: Signature, settings: Settings, functions: Functions) -> Kernel:
    steps, batch = signature.integers
    directions, plan, machine = len(layer.cells), make_plan(layer, signature, settings), settings.machine
    constants, scratches, workers = Arena.on(machine), [Arena.on(machine) for _ in layer.cells], plan.workers
    codes = [
        CellCode(cell, settings, plan, scratch, signature.outputs)
        for cell, scratch in zip(layer.cells, scratches, strict=True)
    ]

    routine = Routine(functions)
    tensors = [routine.pointer() for _ in (*layer.inputs(0, 0), *signature.outputs)]
    weights, scratch = routine.pointer("uint8"), routine.pointer("uint8")
    steps, batch, (threads, turn) = routine.integer(steps), routine.integer(batch), routine.context()
    size = routine.let(group_size(layer, settings, steps, batch))
    jobs = routine.let(ceil_div(batch, size) * directions)
    threaded = workers > 1 and tirx.all(worth_threads(layer, settings, steps, batch), jobs > 1)
    groups = [
        _Group(layer, signature, code, functions, back).finish()
        for code, back in zip(codes, layer.backwards, strict=True)
    ]
    starts = [constants.include(code.constants) for code in codes]
    scratch_size = max(layout.size for layout in scratches)  # directions may multiply in different families

    def worker(number: Index) -> None:
        with routine.loop(ceil_div(jobs - number, workers)) as round_number:
            job = routine.let(number + round_number * workers)
            first = job // directions * size
            for direction, function in enumerate(groups):
                with routine.when(tirx.EQ(index(job % directions), index(direction))):
                    memory = weights + starts[direction], scratch + number * scratch_size
                    where = direction, first, smaller(size, batch - first), select(threaded, 0, threads), turn
                    routine.call("time_loop", function, *tensors, *memory, steps, batch, *where)

    routine.tasks(workers, threaded, worker)
    return Kernel(routine.finish(), constants, workers * scratch_size)


class _Group:
    """Writes the function that runs one group of sequences in one direction, from first state to last."""

    def __init__(
        self, layer: Recurrent, signature: Signature, code: CellCode, functions: Functions, back: bool
    ) -> None:
        self.layer, self.code, self.backwards = layer, code, back
        routine = self.routine = Routine(functions)
        self.inputs = {name: routine.pointer(stored_type(port.dtype)) for name, port in layer.inputs(0, 0).items()}
        self.outputs = {name: routine.pointer() for name in signature.outputs}
        self.sequences = {name: tensor for name, tensor in self.outputs.items() if name in layer.sequences}
        constants, self.scratch = routine.pointer("uint8"), routine.pointer("uint8")
        self.steps, self.batch = map(routine.integer, signature.integers)
        self.direction, self.first = routine.integer(), routine.integer()
        self.count = routine.integer(code.plan.rows)
        _, turn = routine.context()
        # A single step rereads all its weights in the next call, so calls take turns in walking them backwards.
        may_mirror = "keep" not in self.inputs and code.plan.to_and_fro
        mirrored = routine.let(select(may_mirror and self.steps < 2, turn, 0))
        self.cell = BoundCell(code, routine, constants, self.scratch, mirrored)
        self.ragged = layer.is_ragged
        self.order = (self.scratch + code.scratch.reserve(16 * code.plan.slots)).view("int64")  # each slot's sequence
        self.lengths = self.order + code.plan.slots
        self.spares = {
            name: (self.scratch + code.scratch.reserve(4 * code.plan.slots * width)).view("float32")
            for name, width in (code.cell.state.items() if "mask" in self.inputs else ())
        }

    def finish(self) -> tirx.PrimFunc:
        routine = self.routine
        if self.ragged:
            self._rank_by_length()
        self._each_state(self._load_state)
        longest, per_chunk = self._length(0), routine.let(self.code.plan.chunk // self.count)
        with routine.loop(ceil_div(longest, per_chunk)) as chunk:
            start = routine.let(chunk * per_chunk)
            count = routine.let(smaller(per_chunk, longest - start))
            self.cell.project(self._each_step(start, count, self._gather))
            self._each_step(start, count, self._advance)
        self._each_state(self._store_state)
        if "lengths" in self.inputs:
            self._clear_padding()
        return routine.finish()

    def _rank_by_length(self) -> None:
        def length(member: Index) -> Index:
            if "lengths" in self.inputs:
                return self.inputs["lengths"][self.first + member]
            return self.inputs["offsets"][self.first + member + 1] - self.inputs["offsets"][self.first + member]

        with self.routine.loop(self.count) as member:
            own, rank = length(member), self.routine.variable(0)
            with self.routine.loop(self.count) as other:
                rank[0] += select(length(other) + select(other < member, 1, 0) > own, 1, 0)
            self.order[rank[0]], self.lengths[rank[0]] = self.first + member, own

    def _sequence(self, slot: Index) -> Index:
        return self.order[slot] if self.ragged else self.first + slot

    def _length(self, slot: Index) -> Index:
        return self.lengths[slot] if self.ragged else self.steps

    def _time(self, slot: Index, step: Index) -> Index:
        return self._length(slot) - 1 - step if self.backwards else step

    def _row(self, axes: str, slot: Index, time: Index) -> Index:
        """Where a slot's vector for some time lies in a tensor with these axes."""
        positions = {"t": time, "b": self._sequence(slot), "d": self.direction}
        extents = {"t": self.steps, "b": self.batch, "d": len(self.layer.cells)}
        if "offsets" in self.inputs:
            positions["t"] += self.inputs["offsets"][positions["b"]]
            axes = axes.replace("b", "")
        row: Index = 0
        for axis in axes:
            row = row * extents[axis] + positions[axis]
        return self.routine.let(row)

    def _each_state(self, visit: Callable[[str, Pointer, Index, int], None]) -> None:
        with self.routine.loop(self.count) as slot:
            for name, width in self.code.cell.state.items():
                position = (self.direction * self.batch + self._sequence(slot)) * width
                visit(name, self.cell.vector(name, slot), position, width)

    def _load_state(self, name: str, state: Pointer, position: Index, width: int) -> None:
        self.routine.clear(state + width, self.code.padded[name] - width)
        self.routine.copy(state, self.inputs[self.layer.initial(name)] + position, width)

    def _store_state(self, name: str, state: Pointer, position: Index, width: int) -> None:
        if self.layer.final(name) in self.outputs:
            self.routine.copy(self.outputs[self.layer.final(name)] + position, state, width)

    def _each_step(self, start: Index, count: Index, visit: Callable[[Index, Index, Index], None]) -> Index:
        """Visits (step, running sequences, first row in the chunk) for a chunk's steps, and counts its rows."""
        routine, rows = self.routine, self.routine.variable(0)
        with routine.loop(count) as number:
            running = self.count
            if self.ragged and self.code.plan.slots > 1:
                longer = routine.variable(0)
                with routine.loop(self.count) as slot:
                    longer[0] += select(self.lengths[slot] > start + number, 1, 0)
                running = longer[0]
            visit(start + number, running, rows[0])
            rows[0] += running
        return rows[0]

    def _gather(self, step: Index, running: Index, first_row: Index) -> None:
        with self.routine.loop(running) as slot:
            row = self._row(self.layer.input_axes, slot, self._time(slot, step))
            self.cell.load_input(first_row + slot, self.inputs["x"] + row * self.code.cell.input_width)

    def _advance(self, step: Index, running: Index, first_row: Index) -> None:
        routine = self.routine
        if "keep" in self.inputs:
            with routine.loop(running) as slot:
                row = self._row(self.layer.input_axes, slot, self._time(slot, step))
                self.cell.scale_state(slot, self.inputs["keep"] + row)
        self._each_masked(step, running, lambda state, spare, width: routine.copy(spare, state, width))
        self.cell.step(step, running, first_row)
        self._each_masked(step, running, routine.copy)
        with routine.loop(running) as slot:
            row = self._row(self.layer.output_axes, slot, self._time(slot, step))
            for name, tensor in self.sequences.items():
                width = self.code.widths[name]
                routine.copy(tensor + row * width, self.cell.vector(name, slot), width)

    def _each_masked(self, step: Index, running: Index, visit: Callable[[Pointer, Pointer, int], None]) -> None:
        """Such a sequence takes the step with the others, and then gets its state back from a spare copy."""
        if "mask" in self.inputs:
            with self.routine.loop(running) as slot:
                row = self._row(self.layer.input_axes, slot, self._time(slot, step))
                with self.routine.when(self.inputs["mask"][row] < 1):
                    for name, width in self.code.cell.state.items():
                        visit(self.cell.vector(name, slot), self.spares[name] + slot * width, width)

    def _clear_padding(self) -> None:
        with self.routine.loop(self.count) as slot, self.routine.loop(self.steps - self._length(slot)) as late:
            row = self._row(self.layer.output_axes, slot, self._length(slot) + late)
            for name, tensor in self.sequences.items():
                self.routine.clear(tensor + row * self.code.widths[name], self.code.widths[name])
