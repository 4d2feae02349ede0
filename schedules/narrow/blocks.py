"""Schedules a run of narrow layers: a block of frames passes through every stage, and histories stay in rings."""

from collections.abc import Sequence

from tvm import tirx

from tvm_rnn.ops.narrow import History, NarrowRun, Signal, Sum
from tvm_rnn.schedules.narrow.stages import Stage, needs, stages_of
from tvm_rnn.schedules.narrow.tiles import Planes, PlaneTile, emit_stage
from tvm_rnn.schedules.routine import Arena, Functions, Index, Kernel, Pointer, Routine, Signature, ceil_div, smaller
from tvm_rnn.schedules.settings import Settings


def schedule(run: NarrowRun, signature: Signature, settings: Settings, functions: Functions) -> Kernel:
    routine, constants, stages = Routine(functions), Arena.on(settings.machine), stages_of(run)
    sources = {source: routine.pointer() for source in run.sources}
    position = routine.pointer("int64")
    rings = {history: routine.pointer() for history in run.histories}
    named = dict(zip(run.outputs(0, 0), run.results, strict=True))
    results = {named[name]: routine.pointer() for name in signature.outputs}
    weights, scratch = routine.pointer("uint8"), routine.pointer()
    frames, batch = map(routine.integer, signature.integers)
    routine.context()
    places, planes = _scratch_planes(run, stages)
    first, size = position[0], run.blocks.size

    with routine.loop(batch) as sequence, routine.loop(ceil_div(frames, size)) as block:
        count = routine.let(smaller(size, frames - block * size))
        memory = {x: Planes(scratch + place * size, size) for x, place in places.items()}
        for history, ring in rings.items():
            offset = routine.let((first + block * size) % history.period)
            start = ring + sequence * history.channels * history.length + offset
            memory[history] = Planes(start, history.length, offset, history.period)
            memory.setdefault(history.x, memory[history])

        def outside(signal: Signal, tensor: Pointer) -> Planes:
            return Planes(tensor + sequence * signal.channels * frames + block * size, frames)

        def keep_past(signals: list[Signal]) -> None:
            for history in (history for history in rings if history.x in signals):
                if memory[history.x] is not memory[history]:
                    _copy(routine, memory[history], memory[history.x], history.channels, count)
                _repeat_start(routine, history, memory[history], count)

        for source, tensor in sources.items():
            _copy(routine, memory[source], outside(source, tensor), source.channels, count)
        keep_past(list(sources))
        for stage in stages:
            tile = _tile(stage, min(frames, size) if isinstance(frames, int) else size, settings)
            emit_stage(stage, tile, settings.machine, constants, weights, memory, count)
            keep_past(stage.stored)
        for result, tensor in results.items():
            _copy(routine, outside(result, tensor), memory[result], result.channels, count)
    position[0] = first + frames
    return Kernel(routine.finish(), constants, 4 * size * planes)


def _tile(stage: Stage, frames: int, settings: Settings) -> PlaneTile:
    """Half of the registers hold the widest sums, which leaves room for the layer that reads them."""
    machine = settings.machine
    widest = max((signal.channels for signal in stage.computed if isinstance(signal, Sum)), default=1)
    most = ceil_div(frames, machine.lanes)
    options = [vectors for vectors in (1, 2, 4, 8) if vectors < 2 * most]
    usual = max((vectors for vectors in options if vectors * widest <= machine.registers // 2), default=1)
    vectors = settings.choices.pick(f"vectors{widest}", usual, options)
    return PlaneTile(vectors, settings.choices.pick("unrolled", 400, (0, 400, 1000)))


def _scratch_planes(run: NarrowRun, stages: list[Stage]) -> tuple[dict[Signal, int], int]:
    """The first plane of each signal that no ring holds, and their number. Planes are reused, to stay in the cache."""
    last_use = {x: number for number, stage in enumerate(stages) for s in stage.computed for x in needs(s)}
    last_use |= dict.fromkeys(run.results, len(stages))
    in_rings, places, live = {history.x for history in run.histories}, dict[Signal, int](), list[Signal]()
    stored: list[Sequence[Signal]] = [run.sources, *(stage.stored for stage in stages)]
    for number, signals in enumerate(stored, -1):
        live = [signal for signal in live if last_use[signal] >= number]
        for signal in (signal for signal in signals if signal not in in_rings):
            place = 0
            for other in sorted(live, key=places.__getitem__):
                if place + signal.channels > places[other]:
                    place = max(place, places[other] + other.channels)
            places[signal] = place
            live.append(signal)
    return places, max((place + signal.channels for signal, place in places.items()), default=0)


def _copy(routine: Routine, target: Planes, source: Planes, channels: int, count: Index) -> None:
    with routine.loop(channels) as channel:
        routine.copy(target.start + channel * target.stride, source.start + channel * source.stride, count)


def _repeat_start(routine: Routine, history: History, ring: Planes, count: Index) -> None:
    """Makes the block after the ring's end equal to its first again, if the new frames fell in either."""
    function, base = _mirror_function(routine.functions, history.blocks.overshoot), ring.start + -ring.offset
    size = history.blocks.size
    with routine.when(ring.offset < size):
        frames = smaller(count, size - ring.offset)
        routine.call("mirror", function, ring.start + history.period, ring.start, frames, history.channels, ring.stride)
    with routine.when(ring.offset + count > history.period):
        frames = ring.offset + count - history.period
        routine.call("mirror", function, base, base + history.period, frames, history.channels, ring.stride)


def _mirror_function(functions: Functions, lanes: int) -> tirx.PrimFunc:
    routine = Routine(functions)
    target, source = routine.pointer(), routine.pointer()
    frames, channels, stride = (routine.integer() for _ in range(3))
    with routine.loop(ceil_div(frames, lanes)) as piece, routine.loop(channels) as channel:
        start = channel * stride + piece * lanes
        (target + start).store((source + start).vector(lanes))
    return routine.finish()
