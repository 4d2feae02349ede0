"""Operators on integers that come from the caller and end up in addresses."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Checked:
    """A copy of int64 values, or a refusal of the whole call. The limit is the call's one integer.

    index    each is in [0, limit)
    wrapped  each is in [-limit, limit), and negative ones count from the end
    length   each is in [0, limit]
    offsets  they go from 0 to limit and never decrease
    divisor  none is zero
    """

    rule: Literal["index", "wrapped", "length", "offsets", "divisor"]

    @property
    def expectation(self) -> str:
        return {
            "index": "ids of at least 0 and below {limit}",
            "wrapped": "ids of at least -{limit} and below {limit}",
            "length": "lengths from 0 to {limit}",
            "offsets": "offsets that go from 0 to {limit} and never decrease",
            "divisor": "a divisor that is not zero",
        }[self.rule]


@dataclass(frozen=True)
class StepOrder:
    """For packed sequences, the rows in the order that a shrinking batch visits them: by step, longest first."""

    backwards: bool
