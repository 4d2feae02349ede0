"""Everything that a schedule may depend on besides its operator."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeVar, cast

Choice = TypeVar("Choice", int, str)


@dataclass(frozen=True)
class Machine:
    neon: bool
    lanes: int  # float32 values in a vector register
    registers: int
    dot: Literal["sdot", "smull", "vnni", "maddubs", "plain"]  # how it multiplies int8
    in_order: bool = False

    @property
    def weight_offset(self) -> int:
        """x86 multiplies unsigned bytes by signed ones, so its int8 weights are stored with 128 added."""
        return 128 if self.dot in ("vnni", "maddubs") else 0

    @property
    def bounded_together(self) -> int:
        """Neighbouring inputs whose magnitudes must sum to at most 128: maddubs adds two products in 16 bits."""
        return 2 if self.dot == "maddubs" else 1


@dataclass
class Choices:
    """The named decisions of one kernel.

    A schedule asks for each by name, giving its options with the default first. Building, searching
    and applying a tuning record are therefore all the same code.
    """

    given: Mapping[str, int | str] = field(default_factory=dict)
    space: dict[str, Sequence[int | str]] = field(default_factory=dict)
    made: dict[str, int | str] = field(default_factory=dict)

    def pick(self, name: str, default: Choice, options: Sequence[Choice]) -> Choice:
        self.space[name] = list(dict.fromkeys([default, *options]))
        self.made[name] = self.given[name] if self.given.get(name) in self.space[name] else default
        return cast(Choice, self.made[name])


@dataclass(frozen=True)
class Settings:
    machine: Machine
    precision: str = "fp32"
    threads: int = 1
    choices: Choices = field(default_factory=Choices)
