"""A run of narrow layers over time, as one operator. Each channel is a plane: its frames lie side by side."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from tvm_rnn.ops.base import Dim, Operator, Port, TuningKey
from tvm_rnn.ops.parameters import Weights


class Blocks(NamedTuple):
    """In frames. A ring is longer than its history by about two blocks."""

    size: int = 64  # those that pass through all the layers together
    overshoot: int = 16  # by which a copy in whole vectors may pass its end
    multiple: int = 64  # of a ring's period. Planes of an odd number of cache lines do not compete for the same sets.


SMALL_BLOCKS = Blocks(32, 4, 4)  # where memory is scarce


@dataclass(frozen=True, eq=False)
class Signal:
    """A few channels over the frames of a chunk."""

    channels: int

    @property
    def operands(self) -> Sequence["Signal"]:
        return ()


@dataclass(frozen=True, eq=False)
class Source(Signal):
    """One of the operator's inputs."""


@dataclass(frozen=True, eq=False)
class History(Signal):
    """`x`, together with the `frames` that came before it. Those stay in a ring, where they were first written.

    The ring's first block is repeated after its end, so a block can be read in one piece from any place.
    """

    x: Signal
    frames: int
    blocks: Blocks

    @property
    def operands(self) -> Sequence[Signal]:
        return (self.x,)

    @property
    def period(self) -> int:
        size, overshoot, multiple = self.blocks
        return -(-(self.frames + size + overshoot) // multiple) * multiple

    @property
    def length(self) -> int:
        """Of a plane."""
        return self.period + self.blocks.size + self.blocks.overshoot


@dataclass(frozen=True, eq=False)
class Delayed(Signal):
    history: History
    lag: int

    @property
    def operands(self) -> Sequence[Signal]:
        return (self.history,)


class Filter(NamedTuple):
    """Tap k sees `x` as it was `lag - k * dilation` frames ago. Only a `History` has any past."""

    x: Signal
    weight: Weights  # [taps, inputs of a group, outputs]
    lag: int = 0
    dilation: int = 1


@dataclass(frozen=True, eq=False)
class Sum(Signal):
    filters: tuple[Filter, ...]
    bias: Weights | None = None
    addends: tuple[Signal, ...] = ()

    @property
    def operands(self) -> Sequence[Signal]:
        return (*(each.x for each in self.filters), *self.addends)


@dataclass(frozen=True, eq=False)
class Constant(Signal):
    """A value for each channel."""

    values: Weights


@dataclass(frozen=True, eq=False)
class Apply(Signal):
    """One of `elementwise.FUNCTIONS`, or `leaky`. An operand with one channel stands for all."""

    function: str
    arguments: tuple[Signal | float, ...]

    @property
    def operands(self) -> Sequence[Signal]:
        return [argument for argument in self.arguments if isinstance(argument, Signal)]


@dataclass(frozen=True, eq=False)
class Pick(Signal):
    """Channels of other signals."""

    parts: tuple[tuple[Signal, int], ...]

    @property
    def operands(self) -> Sequence[Signal]:
        return list(dict.fromkeys(signal for signal, _ in self.parts))


def in_order(results: Sequence[Signal]) -> list[Signal]:
    """These and all that they need, each after its operands."""
    found: dict[Signal, None] = {}
    pending = list(reversed(results))
    while pending:
        if missing := [operand for operand in pending[-1].operands if operand not in found]:
            pending += reversed(missing)
        else:
            found[pending.pop()] = None
    return list(found)


@dataclass(frozen=True, eq=False)
class NarrowRun(Operator):
    """Takes its sources, the count of frames so far and a ring for each history. It updates the last two in place."""

    results: list[Signal]  # their arrays must be parameters already
    blocks: Blocks  # those of all its histories
    layers: Sequence[str] = ()  # the names of those that it stands for

    @property
    def kept(self) -> Sequence[str]:
        return ["position", *(f"ring{n}" for n in range(len(self.histories)))]

    @cached_property
    def signals(self) -> list[Signal]:
        return in_order(self.results)

    @property
    def sources(self) -> list[Source]:
        return [signal for signal in self.signals if isinstance(signal, Source)]

    @property
    def histories(self) -> list[History]:
        return [signal for signal in self.signals if isinstance(signal, History)]

    @property
    def filters(self) -> list[Filter]:
        return [each for signal in self.signals if isinstance(signal, Sum) for each in signal.filters]

    def inputs(self, *sizes: Dim) -> dict[str, Port]:
        frames, batch = sizes
        sources = {f"x{n}": Port([batch, x.channels, frames]) for n, x in enumerate(self.sources)}
        rings = {f"ring{n}": Port([batch, x.channels, x.length]) for n, x in enumerate(self.histories)}
        return sources | {"position": Port([1], "int64")} | rings

    def outputs(self, *sizes: Dim) -> dict[str, Port]:
        frames, batch = sizes
        return {f"y{n}": Port([batch, y.channels, frames]) for n, y in enumerate(self.results)}

    @property
    def tuning_key(self) -> TuningKey:
        weights = [each.weight for each in self.filters]
        work = sum(weight.size for weight in weights)
        return TuningKey("narrow", [len(weights), max(w.shape[-1] for w in weights), work], work, narrows=False)
