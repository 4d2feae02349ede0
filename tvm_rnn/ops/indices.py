"""Operators on integers that come from the caller and end up in addresses."""

from dataclasses import dataclass

from tvm_rnn.ops.base import Dim, Operator, Port, Refusal

# For each rule, what the values must be. Under `wrapped`, negative ones count from the end.
EXPECTATIONS = {
    "index": "ids of at least 0 and below {limit}",
    "wrapped": "ids of at least -{limit} and below {limit}",
    "length": "lengths from 0 to {limit}",
    "offsets": "offsets that go from 0 to {limit} and never decrease",
    "divisor": "a divisor that is not zero",
}


@dataclass(frozen=True)
class Checked(Operator):
    """A copy of int64 values, or a refusal of the whole call."""

    rule: str

    sizes = ("count", "limit")

    def inputs(self, *sizes: Dim) -> dict[str, Port]:
        return {"x": Port(sizes[:1], "int64")}

    def outputs(self, *sizes: Dim) -> dict[str, Port]:
        return {"y": Port(sizes[:1], "int64")}

    @property
    def refusal(self) -> Refusal:
        return Refusal(self.rule, EXPECTATIONS[self.rule])


@dataclass(frozen=True)
class StepOrder(Operator):
    """For packed sequences, the rows in the order that a shrinking batch visits them: by step, longest first."""

    backwards: bool

    sizes = ("rows", "batch")

    def inputs(self, *sizes: Dim) -> dict[str, Port]:
        return {"offsets": Port([sizes[1] + 1], "int64")}

    def outputs(self, *sizes: Dim) -> dict[str, Port]:
        return {"y": Port(sizes[:1], "int64")}
