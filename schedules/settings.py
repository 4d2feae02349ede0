"""Everything that a schedule may depend on besides its operator."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar, cast

Choice = TypeVar("Choice", int, str)


@dataclass(frozen=True)
class Machine:
    lanes: int  # float32 values in a vector register
    registers: int
    instructions: frozenset[str]  # what the microkernel families and the approximations may ask for
    in_order: bool = False
    pipeline: str = "other"  # its key in ordering.PIPELINES

    @property
    def is_aarch64(self) -> bool:
        return "neon" in self.instructions

    @property
    def is_armv7(self) -> bool:
        return "neon32" in self.instructions

    @property
    def is_arm(self) -> bool:
        return self.is_aarch64 or self.is_armv7


@dataclass
class Choices:
    """The named decisions of one kernel.

    A schedule asks for each by name, giving its options with the default first. Building, searching
    and applying a tuning record are therefore all the same code.
    """

    given: Mapping[str, int | str] = field(default_factory=dict)
    lead: "Choices | None" = None  # those for another processor, whose packed weights this kernel should share
    layouts: dict[str, int] = field(default_factory=dict)
    space: dict[str, Sequence[int | str]] = field(default_factory=dict)
    made: dict[str, int | str] = field(default_factory=dict)

    @property
    def refused(self) -> list[str]:
        """Those that were given an option which the schedule does not offer."""
        return [name for name, made in self.made.items() if self.given.get(name, made) != made]

    def pick(self, name: str, default: Choice, options: Sequence[Choice]) -> Choice:
        self.space[name] = list(dict.fromkeys([default, *options]))
        self.made[name] = self.given[name] if self.given.get(name) in self.space[name] else default
        return cast(Choice, self.made[name])

    def pick_layout(self, name: str, ranked: Sequence[Choice], layout: Callable[[Choice], int]) -> Choice:
        """A choice that decides how weights are packed."""
        wanted = self.lead and self.lead.layouts.get(name)
        ranked = [option for option in ranked if layout(option) == wanted] or ranked
        self.layouts[name] = layout(choice := self.pick(name, ranked[0], ranked))
        return choice


@dataclass(frozen=True)
class Settings:
    machine: Machine
    precision: str = "fp32"
    threads: int = 1
    choices: Choices = field(default_factory=Choices)
    fellows: Sequence[Machine] = ()  # of the variants that share these weights
