"""Schedules a convolution in which each channel has a filter of its own. Lanes are channels, and it reads in place.

The taps that lie within the image are listed once for a line, or for one result near its ends, so a tile tests nothing.
"""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
from tvm import tirx

from tvm_rnn.ops.convolution import Convolution, Geometry
from tvm_rnn.schedules.backends.machine import Machine
from tvm_rnn.schedules.convolution.sliding import Segment, Sliding, is_within
from tvm_rnn.schedules.matmul.product import worth_a_thread
from tvm_rnn.schedules.routine import (
    ALIGNMENT,
    Arena,
    Functions,
    Index,
    Kernel,
    Packed,
    Pointer,
    Routine,
    Signature,
    ceil_div,
    larger,
    round_up,
    select,
    smaller,
)
from tvm_rnn.schedules.settings import Settings

_MOST_UNROLLED = 9  # taps of the last window. Unrolled, they share each load among several results.

_SMALL_RESULTS = 4


class _Tile(NamedTuple):
    results: int  # neighbours in a line
    vectors: int
    taps: int  # neighbours that one entry of the list stands for


def _choose_tile(op: Convolution, geometry: Geometry, settings: Settings) -> _Tile:
    machine, window, line = settings.machine, op.windows[-1], geometry.counts[-1]
    taps = window.taps if window.taps <= _MOST_UNROLLED else 1
    inside = line - ceil_div(window.span - 1, window.stride) if isinstance(line, int) else 64
    most = 8
    if machine.is_small:  # with few registers, and little room for code
        taps, most = taps if taps + _SMALL_RESULTS < machine.registers else 1, _SMALL_RESULTS
    tiles = {
        f"{results}x{vectors}": _Tile(results, vectors, taps)
        for results in range(1, min(max(inside, 1), most) + 1)
        for vectors in (1, 2, 4)
        if vectors == 1 or (vectors * machine.lanes <= op.width and (results + taps + 1) * vectors <= machine.registers)
    }

    def cost(name: str) -> float:
        """Two pipes with a latency of four cycles need eight sums. A tile should also use all of each cache line."""
        results, vectors, _ = tiles[name]
        loads = taps + min(results * taps, (results - 1) * window.stride + (taps - 1) * window.dilation + 1)
        each = taps * max(results, 8 / vectors) + loads + 4 / vectors + max(ALIGNMENT / 4 / machine.lanes / vectors, 1)
        return each * ceil_div(inside, results) * round_up(op.width, min(vectors * machine.lanes, op.width))

    ranked = sorted(tiles, key=cost)
    return tiles[settings.choices.pick("tile", ranked[0], ranked)]


def _tile_function(op: Convolution, tile: _Tile, machine: Machine, functions: Functions) -> tirx.PrimFunc:
    """All the channels of a tile's results. Each entry of the list is a place in x and one in the weights."""
    routine, window, width = Routine(functions), op.windows[-1], op.width
    x, y, bias, *extras = (routine.pointer() for _ in range(3 + len(op.epilogue.per_row)))
    entries, count = routine.pointer("int64"), routine.integer()
    users = defaultdict(list)
    for tap in range(tile.taps):
        for result in range(tile.results):
            users[result * window.stride + tap * window.dilation].append((result, tap))
    with routine.vectors(width, tile.vectors * machine.lanes) as (start, lanes):
        sums = [routine.register((bias + start).vector(lanes)) for _ in range(tile.results)]
        with routine.loop(count) as entry:
            source, weights = x + entries[2 * entry] + start, bias + entries[2 * entry + 1] + start
            filters = [routine.keep((weights + tap * width).vector(lanes)) for tap in range(tile.taps)]
            for column in sorted(users):
                value = routine.keep((source + column * width).vector(lanes))
                for result, tap in users[column]:
                    sums[result].set(value * filters[tap] + sums[result].value)
        for result, total in enumerate(sums):
            pairs = zip(extras, op.epilogue.per_row, strict=True)
            inputs = [(extra + result * width * per_row + start).vector(lanes) for extra, per_row in pairs]
            (y + result * width + start).store(op.epilogue(total.value, inputs))
    return routine.finish(machine)


def _by_tap(weight: np.ndarray, bias: np.ndarray | None) -> np.ndarray:
    return np.vstack([np.zeros(len(weight), np.float32) if bias is None else bias, weight.T])


def schedule(op: Convolution, signature: Signature, settings: Settings, functions: Functions) -> Kernel:
    routine, constants, window, width = Routine(functions), Arena.on(settings.machine), op.windows[-1], op.width
    x, *extras, y, weights = (routine.pointer() for _ in range(3 + len(op.epilogue.per_row)))
    lists = routine.pointer("int64")
    geometry, _ = Geometry.of(list(map(routine.integer, signature.integers))), routine.context()
    constants.store(Packed(4 * (1 + op.taps) * width, _by_tap, (op.dense.weight, op.dense.bias)))
    sliding, before, columns = Sliding(routine, op.windows, geometry), geometry.befores[-1], geometry.counts[-1]
    inner, single = _choose_tile(op, geometry, settings), _Tile(1, 4, 1)
    list_size = 2 * op.taps if settings.machine.is_small else round_up(2 * op.taps, ALIGNMENT)

    def compute(tile: _Tile, line: Index, first: Index, count: Index, entries: Pointer) -> None:
        """`count` results, from `first` on, which must all have the same taps within the image."""
        listed, place = routine.variable(0), routine.let(first * window.stride - before)
        with routine.loop(sliding.outer_taps) as outer:
            start, length = sliding.source(line, outer)
            with routine.loop(window.taps // tile.taps) as tap:
                column = routine.let(place + tap * window.dilation)
                with routine.when(is_within(column, length)):
                    entries[2 * listed[0]] = (start + column) * width
                    entries[2 * listed[0] + 1] = (1 + outer * window.taps + tap) * width
                    listed[0] += 1
        function = _tile_function(op, tile, settings.machine, functions)
        with routine.loop(ceil_div(count, tile.results)) as number:
            offset = routine.let(smaller(number * tile.results, count - tile.results))
            row = (line * columns + first + offset) * width
            own = (extra + row * per_row for extra, per_row in zip(extras, op.epilogue.per_row, strict=True))
            source = x + offset * window.stride * width
            routine.call("depthwise", function, source, y + row, weights, *own, entries, listed[0])

    def segment_of(segment: Segment, entries: Pointer) -> None:
        end = segment.start + segment.items
        low = smaller(larger(ceil_div(larger(before, 0), window.stride), segment.start), end)
        high = smaller(ceil_div(larger(geometry.lengths[-1] + before - window.span + 1, 0), window.stride), end)
        low, inside = routine.let(low), routine.let(high - low)
        inside = routine.let(select(inside >= inner.results, inside, 0))
        with routine.when(inside > 0):
            compute(inner, segment.line, low, inside, entries)
        with routine.loop(segment.items - inside) as number:
            column = segment.start + number
            compute(single, segment.line, routine.let(column + select(column >= low, inside, 0)), 1, entries)

    def task(number: Index) -> None:
        first, end = (routine.let(sliding.items * share // settings.threads) for share in (number, number + 1))
        with sliding.segments(first, end - first) as segment:
            segment_of(segment, lists + number * list_size)

    is_worth = settings.threads > 1 and sliding.items * op.dense.weight.size >= worth_a_thread(settings)
    routine.tasks(settings.threads, is_worth, task)
    return Kernel(routine.finish(), constants, 8 * list_size * settings.threads)
