"""Cheap arithmetic that a layer applies to its sums before it stores them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from tvm import tirx
from tvm.ir import Expr

# A number, the name of the sum or of an input, or a function's name followed by its operands.
Term: TypeAlias = float | str | tuple[Any, ...]
SUM = "sum"

# Each is one instruction. The second operand of a maximum or minimum is a number.
FUNCTIONS: dict[str, Callable[..., Expr]] = {
    "add": tirx.Add,
    "subtract": tirx.Sub,
    "multiply": tirx.Mul,
    "maximum": tirx.Max,
    "minimum": tirx.Min,
    "less": tirx.LT,
    "less_equal": tirx.LE,
    "where": tirx.Select,
}


def size_of(term: Term) -> int:
    return 1 + sum(map(size_of, term[1:])) if isinstance(term, tuple) else 0


class Epilogue(NamedTuple):
    term: Term = SUM
    per_row: tuple[bool, ...] = ()  # for each input: whether it has a value for every result, or one for every column

    @property
    def names(self) -> list[str]:
        return [f"extra{number}" for number in range(len(self.per_row))]

    def __call__(self, total: Expr, inputs: Sequence[Expr]) -> Expr:
        """On scalars or on vectors."""
        values, lanes = {SUM: total, **dict(zip(self.names, inputs, strict=True))}, total.ty.dtype.lanes

        def value(term: Term) -> Expr:
            if isinstance(term, tuple):
                return FUNCTIONS[term[0]](*map(value, term[1:]))
            if isinstance(term, str):
                return values[term]
            number = tirx.const(term, "float32")
            return number if lanes == 1 else tirx.Broadcast(number, lanes)

        return value(self.term)
