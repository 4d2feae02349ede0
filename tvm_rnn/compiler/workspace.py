"""Lays buffers out in the workspace, so that those which are live together never overlap, whatever the free sizes."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tvm_ffi import StructuralKey

from tvm_rnn.compiler.program import Buffer
from tvm_rnn.model.sizes import typical
from tvm_rnn.ops.base import Dim
from tvm_rnn.schedules.routine import ALIGNMENT, SMALL_ALIGNMENT, round_up

Uses = Sequence[Sequence[Buffer]]  # what each statement touches. A buffer is live from its first use to its last.
Sizes = Mapping[Buffer, Dim]

_ATTEMPTS = 40
_TRIAL_DIM = 1024  # what stands for each free dimension while the order of the buffers is chosen


class Offset(NamedTuple):
    bytes: int = 0
    level: int | None = None  # what they are counted from, if not from the workspace's start


class End(NamedTuple):
    offset: Offset
    size: StructuralKey | None = None  # a free one, which follows the offset and is rounded up


@dataclass
class Workspace:
    """A level is the highest of some ends. A call works out the levels in order, and fixed sizes need none."""

    alignment: int = ALIGNMENT
    offsets: dict[Buffer, Offset] = field(default_factory=dict)
    levels: dict[tuple[End, ...], int] = field(default_factory=dict)
    size: Offset = field(default_factory=Offset)

    def above(self, buffers: Iterable[Buffer], sizes: Sizes) -> Offset:
        """The lowest offset that clears them all."""
        highest: dict[tuple[int | None, StructuralKey | None], int] = {}
        for buffer in buffers:
            (start, level), size = self.offsets[buffer], sizes[buffer]
            fixed, free = (round_up(max(size, 0), self.alignment), None) if isinstance(size, int) else (0, size)
            key = level, None if free is None else StructuralKey(free)
            highest[key] = max(highest.get(key, 0), start + fixed)
        ends = tuple(End(Offset(start, level), size) for (level, size), start in highest.items())
        if len(ends) > 1 or any(end.size is not None for end in ends):
            return Offset(0, self.levels.setdefault(ends, len(self.levels)))
        return ends[0].offset if ends else Offset()


def in_slots(uses: Uses, sizes: Sizes) -> Workspace:
    """A buffer takes over the whole slot of a dead one of about its size, whose lines are likely still in the cache."""
    last_use = {buffer: position for position, used in enumerate(uses) for buffer in used}
    slots, free, taken = list[list[Buffer]](), list[int](), dict[Buffer, int]()
    for position, used in enumerate(uses):
        for buffer in (buffer for buffer in used if buffer not in taken):
            taken[buffer] = _take_slot(slots, free, buffer)
        free += [taken[buffer] for buffer in dict.fromkeys(used) if last_use[buffer] == position]
    workspace = Workspace()
    for slot in slots:
        workspace.offsets |= dict.fromkeys(slot, workspace.size)
        workspace.size = workspace.above(slot, sizes)
    return workspace


def _take_slot(slots: list[list[Buffer]], free: list[int], buffer: Buffer) -> int:
    """The free slot that is nearest in size."""
    if not free:
        free.append(len(slots))
        slots.append([])
    size = typical(buffer.bytes)
    slot = min(free, key=lambda slot: abs(max((typical(other.bytes) for other in slots[slot]), default=0) - size))
    free.remove(slot)
    slots[slot].append(buffer)
    return slot


def packed(uses: Uses, sizes: Sizes) -> Workspace:
    """For the least size. Buffers of fixed size lie below the others, so that their offsets are constants.

    A trial with plain numbers gives an order. Each buffer then rests on the earlier ones that are live with it.
    """
    workspace, rivals, order = Workspace(SMALL_ALIGNMENT), _rivals(uses), list[Buffer]()
    trial = {buffer: round_up(max(typical(sizes[buffer], _TRIAL_DIM), 1), SMALL_ALIGNMENT) for buffer in rivals}
    for is_fixed in True, False:
        order += _upwards({b: size for b, size in trial.items() if isinstance(sizes[b], int) == is_fixed}, rivals)
    beneath: dict[Buffer, set[Buffer]] = {}

    def above(buffers: Sequence[Buffer]) -> Offset:
        covered = {other for buffer in buffers for other in beneath[buffer]}
        return workspace.above([buffer for buffer in buffers if buffer not in covered], sizes)

    for buffer in order:
        below = [other for other in rivals[buffer] if other in beneath]
        workspace.offsets[buffer], beneath[buffer] = above(below), set(below)
    workspace.size = above(order)
    return workspace


def _rivals(uses: Uses) -> dict[Buffer, list[Buffer]]:
    """For each buffer, those that are live at some time when it is."""
    last_use = {buffer: position for position, used in enumerate(uses) for buffer in used}
    rivals, live = dict[Buffer, list[Buffer]](), list[Buffer]()
    for position, used in enumerate(uses):
        live = [buffer for buffer in live if last_use[buffer] >= position]
        for buffer in (buffer for buffer in used if buffer not in rivals):
            rivals[buffer] = list(live)
            for other in live:
                rivals[other].append(buffer)
            live.append(buffer)
    return rivals


def _upwards(sizes: Mapping[Buffer, int], rivals: Mapping[Buffer, list[Buffer]]) -> list[Buffer]:
    """By offset, in the best of some attempts. The largest choose first, and the highest moves up for the next."""
    turns, attempts = sorted(sizes, key=lambda buffer: -sizes[buffer]), []
    for attempt in range(_ATTEMPTS if sizes else 0):
        starts: dict[Buffer, int] = {}
        for buffer in turns:
            start = 0
            for other in sorted((other for other in rivals[buffer] if other in starts), key=starts.__getitem__):
                if start + sizes[buffer] > starts[other]:
                    start = max(start, starts[other] + sizes[other])
            starts[buffer] = start
        highest = max(starts, key=lambda buffer: starts[buffer] + sizes[buffer])
        attempts.append((starts[highest] + sizes[highest], sorted(starts, key=starts.__getitem__)))
        turn = turns.index(highest)
        turns.insert(turn * (attempt % 3) // 3, turns.pop(turn))  # always by the same amount, they would go in circles
    return min(attempts, key=lambda each: each[0])[1] if attempts else []
