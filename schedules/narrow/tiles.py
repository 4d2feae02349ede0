"""The code of one stage of narrow layers. A vector holds neighbouring frames, and each weight is just a lane."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import tvm
import tvm_ffi
from tvm import tirx
from tvm.ir import Expr

from tvm_rnn.ops.activations import real
from tvm_rnn.ops.elementwise import FUNCTIONS
from tvm_rnn.ops.narrow import Apply, Constant, Delayed, Filter, History, Pick, Signal, Sum
from tvm_rnn.ops.parameters import Weights
from tvm_rnn.schedules.backends.machine import Machine
from tvm_rnn.schedules.expansion import expand
from tvm_rnn.schedules.literals import with_table
from tvm_rnn.schedules.narrow.stages import Stage, is_recomputed
from tvm_rnn.schedules.routine import ALIGNMENT, Arena, Index, Packed, Pointer, Routine, ceil_div, index, select

_EXPRESSIONS = {name: function.expression for name, function in FUNCTIONS.items()}
_EXPRESSIONS["leaky"] = lambda x, slope: tirx.Max(x, tirx.Mul(x, slope))


class Planes(NamedTuple):
    """A signal's block in memory."""

    start: Pointer
    stride: Index  # from one channel to the next
    offset: Index = 0  # of `start` within a ring
    period: Index = 0  # of that ring

    def before(self, lag: Index) -> Pointer:
        return self.start + (select(index(self.offset) < lag, self.period, 0) - lag)


class PlaneTile(NamedTuple):
    vectors: int
    unrolled: int  # the most multiply-adds of a filter whose taps are written out


def emit_stage(
    stage: Stage,
    tile: PlaneTile,
    machine: Machine,
    constants: Arena,
    weights: Pointer,
    memory: Mapping[Signal, Planes],
    count: Index,
) -> None:
    """Dilations and the sizes of rings are arguments, so layers that differ only in those share their code."""
    routine, needed = weights.routine, ceil_div(count, machine.lanes)
    if isinstance(needed, int) or tile.vectors == 1 or machine.is_small:  # where a second copy would cost too much
        parts = [(tile, ceil_div(needed, tile.vectors), 0)]
    else:  # a short block would waste most of a wide tile
        whole, left = needed // tile.vectors, needed % tile.vectors
        parts = [(tile, whole, 0), (PlaneTile(1, 0), left, whole * tile.vectors * machine.lanes)]
    for own, tiles, first in parts:
        writer = _Writer(stage, machine, Routine(routine.functions), own, memory)
        function, table = _finished(tvm_ffi.StructuralKey(writer.function), machine)
        packed = Packed(4 * writer.stored, partial(_gathered, list(writer.places)), writer.parameters)
        values, literals = (weights + constants.store(contents) for contents in (packed, table))
        with routine.when(tiles > 0):
            routine.call("stage", function, values, first, tiles, *writer.arguments, literals)


def _gathered(places: Sequence[np.ndarray], *arrays: np.ndarray) -> np.ndarray:
    return np.concatenate(
        [np.zeros(0, np.float32), *(array.ravel()[own] for array, own in zip(arrays, places, strict=True))]
    )


@cache
def _finished(key: tvm_ffi.StructuralKey, machine: Machine) -> tuple[tirx.PrimFunc, np.ndarray]:
    function = tirx.transform.VectorizeLoop()(tvm.IRModule({"main": key.key}))["main"]
    function, table = with_table(tirx.PrimFunc(function.params, expand(function.body, machine)), machine)
    return machine.ordered(function, {"factors": "factors"}), table


class _Writer:
    """Each value is written when it is first needed, for one lane. TVM then makes vectors of them."""

    def __init__(
        self, stage: Stage, machine: Machine, routine: Routine, tile: PlaneTile, memory: Mapping[Signal, Planes]
    ) -> None:
        # The weights are stored in the order that they are read: from each parameter, the values at its places.
        self.parameters, self.places, self.stored = list[Weights](), list[np.ndarray](), 0
        self.arguments: list[Pointer | Index] = []  # those after the weights, the first frame and the count of tiles
        self._stage, self._machine, self._routine, self._tile, self._memory = stage, machine, routine, tile, memory
        self._lane, self._planes = tirx.Var("lane", "int64"), dict[Signal, Planes]()
        self._known: dict[tuple[Signal, int], list[Expr]] = {}
        self._uses = Counter(x for signal in stage.computed for x in signal.operands) + Counter(stage.stored)
        self._weights, first, tiles = routine.pointer(), routine.integer(), routine.integer()
        with routine.loop(tiles) as number:
            self._frame = first + number * tile.vectors * machine.lanes
            for signal in stage.stored:
                for channel in range(signal.channels):
                    values, planes = self._value(signal, channel), self._planes_of(signal)
                    plane = self._buffer(planes.start + channel * planes.stride + self._frame, "plane")
                    for vector, value in enumerate(values):
                        self._store(plane, value, vector)
        self.function = routine.finish()

    def _integer(self, value: Index) -> Index:
        self.arguments.append(value)
        return self._routine.integer()

    def _planes_of(self, signal: Signal) -> Planes:
        if signal not in self._planes:
            start, stride, *ring = self._memory[signal]
            self.arguments.append(start)
            own = self._routine.pointer(), self._integer(stride) if ring[-1] else stride
            self._planes[signal] = Planes(*own, *map(self._integer, ring if isinstance(signal, History) else ()))
        return self._planes[signal]

    def _buffer(self, start: Pointer, name: str) -> tirx.Var:
        buffer = tirx.decl_buffer((1,), "float32", name, layout=None)
        self._routine.emit(tirx.DeclBuffer(buffer, data=tirx.reinterpret(buffer.data.ty, start.address)))
        return buffer

    def _store(self, buffer: tirx.Var, value: Expr, vector: int = 0) -> None:
        store = tirx.BufferStore(buffer, value, [self._lane + vector * self._machine.lanes])
        self._routine.emit(tirx.For(self._lane, index(0), index(self._machine.lanes), tirx.ForKind.VECTORIZED, store))

    def _register(self, value: Expr) -> Expr:
        buffer = tirx.decl_buffer((self._machine.lanes,), "float32", "register", layout=None)
        self._routine.emit(tirx.AllocBuffer(buffer))
        self._store(buffer, value)
        return tirx.BufferLoad(buffer, [self._lane])

    def _row(self, start: Pointer) -> list[Expr]:
        plane, lanes = self._buffer(start + self._frame, "plane"), self._machine.lanes
        return [tirx.BufferLoad(plane, [self._lane + vector * lanes]) for vector in range(self._tile.vectors)]

    def _past(self, history: Signal, lag: Index, channel: int) -> list[Expr]:
        planes = self._planes_of(history)
        start = planes.before(lag) + channel * planes.stride
        if self._machine.in_order:  # a miss stops such a core, and a layer's taps are too many streams to follow
            next_tile = 4 * self._tile.vectors * self._machine.lanes + ALIGNMENT - 8
            self._routine.emit(self._machine.prefetch((start + self._frame).address, next_tile))
        return self._row(start)

    def _next_weights(self, parameter: Weights, places: np.ndarray) -> Pointer:
        self.parameters.append(parameter)
        self.places.append(places.ravel())
        start, self.stored = self._weights + self.stored, self.stored + places.size
        return start

    def _repeated(self, parameter: Weights, channel: int) -> list[Expr]:
        """Loading a whole vector of one value spares the vector pipes the repeating."""
        buffer = self._buffer(self._next_weights(parameter, np.full(self._machine.lanes, channel)), "repeated")
        return [tirx.BufferLoad(buffer, [self._lane])] * self._tile.vectors

    def _value(self, signal: Signal, channel: int) -> list[Expr]:
        """For each vector of the tile. What lies in memory is loaded anew, as a register is worth more than a load."""
        channel = min(channel, signal.channels - 1)
        if (signal, channel) in self._known:
            return self._known[signal, channel]
        if isinstance(signal, Constant):
            return self._repeated(signal.values, channel)
        if signal not in self._stage.computed and not is_recomputed(signal):
            planes = self._planes_of(signal)
            return self._row(planes.start + channel * planes.stride)
        match signal:
            case Pick():
                return self._value(*signal.parts[channel])
            case Delayed():
                return self._past(signal.history, self._integer(signal.lag), channel)
            case Apply():
                values = self._applied(signal, channel)
                if is_recomputed(signal) or not self._is_reused(signal):
                    return values
                self._known[signal, channel] = list(map(self._register, values))
            case Sum():
                self._sum(signal, self._group(signal, channel))
        return self._known[signal, channel]

    def _is_reused(self, signal: Signal) -> bool:
        """Otherwise it stays within its user's expression, where a product and a sum can be one instruction."""
        users = [user for user in self._stage.computed if signal in user.operands]
        if self._uses[signal] > 1 or not users or not isinstance(user := users[0], Apply):
            return True
        return user.channels != signal.channels or user.function == "leaky"

    def _applied(self, signal: Apply, channel: int) -> list[Expr]:
        operands = [
            [real(x)] * self._tile.vectors if isinstance(x, float) else self._value(x, channel)
            for x in signal.arguments
        ]
        return [_EXPRESSIONS[signal.function](*each) for each in zip(*operands, strict=True)]

    def _group(self, signal: Sum, channel: int) -> range:
        """The channels that are summed together: as many as the registers hold beside their inputs."""
        vectors = self._tile.vectors
        inputs = sum(each.x.channels for each in signal.filters if each.x in self._stage.computed) * vectors
        room = max(self._machine.registers * 7 // 8 - inputs - vectors - 1, self._machine.registers // 4) // vectors
        size = max(room // 4 * 4 or room, 1) if room < signal.channels else signal.channels
        return range(first := channel // size * size, min(first + size, signal.channels))

    def _sum(self, signal: Sum, outputs: range) -> None:
        for term in (term for term in signal.filters if term.x in self._stage.computed):
            for channel in _inputs(term, outputs):
                self._value(term.x, channel)
        sums = {}
        for output in outputs:
            addends = [self._value(addend, output) for addend in signal.addends]
            addends += [] if signal.bias is None else [self._repeated(signal.bias, output)]
            starts = zip(*addends, strict=True) if addends else [[real(0)]] * self._tile.vectors
            sums[output] = self._known[signal, output] = [self._register(_total(parts)) for parts in starts]
        for term in sorted(signal.filters, key=lambda term: isinstance(term.x, History)):
            self._filter(term, sums, _inputs(term, outputs))

    def _filter(self, term: Filter, sums: Mapping[int, list[Expr]], inputs: Mapping[int, Sequence[int]]) -> None:
        taps, members, _ = term.weight.shape
        pairs = [(channel % members, output) for channel, outputs in inputs.items() for output in outputs]
        places = np.arange(term.weight.size).reshape(term.weight.shape)[:, *np.transpose(pairs)]
        together = taps if places.size * self._tile.vectors <= self._tile.unrolled else 1
        start, is_past = self._next_weights(term.weight, places), isinstance(term.x, History)
        lag, dilation = map(self._integer, (term.lag, term.dilation)) if is_past else (0, 0)
        with self._routine.loop(taps // together) as number:
            factors, place = self._buffer(start + number * len(pairs), "factors"), 0
            for tap in range(together):
                for channel, outputs in inputs.items():
                    earlier = lag - (number + tap) * dilation
                    xs = self._past(term.x, earlier, channel) if is_past else self._value(term.x, channel)
                    if self._machine.is_small and term.x not in self._stage.computed:  # or each use loads it again
                        xs = list(map(self._register, xs))
                    for output in outputs:
                        factor, place = tirx.BufferLoad(factors, [index(place)]), place + 1
                        for total, x in zip(sums[output], xs, strict=True):
                            self._store(total.source, tirx.Add(total, tirx.Mul(x, factor)))


def _total(parts: Sequence[Expr]) -> Expr:
    return parts[0] if len(parts) == 1 else tirx.Add(_total(parts[:-1]), parts[-1])


def _inputs(term: Filter, outputs: range) -> dict[int, list[int]]:
    """For each input channel, those of the outputs that are in its group."""
    _, members, width = term.weight.shape
    per_group = width // (term.x.channels // members)
    found = {c: [o for o in outputs if o // per_group == c // members] for c in range(term.x.channels)}
    return {channel: own for channel, own in found.items() if own}
