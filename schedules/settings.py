"""Everything that a schedule may depend on besides its operator."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar, cast

Choice = TypeVar("Choice", int, str)


@dataclass(frozen=True)
class Machine:
    lanes: int  # float32 values in a vector register
    registers: int
    instructions: frozenset[str]  # what the microkernel families may ask for
    in_order: bool = False
    pipeline: str = "other"  # its key in ordering.PIPELINES

    @property
    def is_aarch64(self) -> bool:
        return "neon" in self.instructions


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
