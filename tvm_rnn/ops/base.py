"""What a node of a graph can do. A `Formula` is fused with its neighbours; an `Operator` has a schedule of its own."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np
from tvm import tirx
from tvm.ir import Expr

Dim: TypeAlias = int | Expr  # a size, fixed or in terms of free dimensions
Shape: TypeAlias = Sequence[Dim]
Item = TypeVar("Item")


def wide(size: Dim) -> Expr:
    return tirx.const(size, "int64") if isinstance(size, int) else size


def is_one(size: Dim) -> bool:
    return isinstance(size, int) and size == 1


def replaced(items: Sequence[Item], axis: int, item: Item) -> list[Item]:
    return [*items[:axis], item, *items[axis + 1 :]]


class Carried(NamedTuple):
    """A vector that passes from step to step: the operand that starts it, and the result that ends it."""

    name: str
    operand: int
    result: int


class Op:
    backwards_in_time = False  # then it needs the whole sequence

    @property
    def states(self) -> Sequence[Carried]:
        return ()

    def evaluate(self, shape: tuple[int, ...], *arrays: np.ndarray) -> np.ndarray | None:
        """The result, of this shape, for operands that are known while building. None leaves it to the library."""
        return None


class Operand(NamedTuple):
    shape: Shape
    dtype: str
    at: Callable[[Sequence[Expr]], Expr]

    def broadcast_at(self, index: Sequence[Expr]) -> Expr:
        own = index[len(index) - len(self.shape) :]
        return self.at([wide(0) if is_one(size) else at for size, at in zip(self.shape, own, strict=True)])


class Element(NamedTuple):
    """The element of its result that a formula is asked for."""

    position: Sequence[Expr]
    shape: Shape
    dtype: str
    size: Callable[[Dim], Dim]  # makes a size among the formula's attributes available to the kernel
    # Combines terms, with a function of `elementwise`, over some extents. A formula may do so once.
    reduce: Callable[[str, Shape, Callable[[Sequence[Expr]], Expr]], Expr]


class Formula(Op):
    """A tensor expression: one result, given element by element."""

    moves = False  # it does no arithmetic
    repeats = False  # it may read an element more than once
    reduces = False

    def element(self, at: Element, *operands: Operand) -> Expr:
        raise NotImplementedError

    def view(self, shape: Shape, source: Shape) -> Dim | None:
        """If the result lies as it is within its one operand, the element at which it starts."""
        return None

    def fuses(self, shape: Shape, source: Shape) -> bool:
        """Whether its positions are cheap enough to work out within another's loop."""
        return True


class Port(NamedTuple):
    shape: Shape
    dtype: str = "float32"


class TuningKey(NamedTuple):
    kind: str
    widths: list[int]
    work: int  # multiply-adds for each row, roughly
    batched: bool = True  # whether its best schedule depends on its last size
    narrows: bool = True  # whether `precision` applies to its weights


class Refusal(NamedTuple):
    rule: str
    expected: str  # in which {limit} stands for the operator's last size


class Operator(Op):
    """A kernel of our own. Its ports' shapes follow from a few sizes, which each call passes."""

    sizes: tuple[str, ...] = ("rows",)

    def inputs(self, *sizes: Dim) -> dict[str, Port]:
        raise NotImplementedError

    def outputs(self, *sizes: Dim) -> dict[str, Port]:
        raise NotImplementedError

    @property
    def refusal(self) -> Refusal | None:
        """What its values must be, if its kernel may refuse the call."""
        return None

    @property
    def tuning_key(self) -> TuningKey | None:
        """None if it has no weights to round and no choices to make."""
        return None

    def steps_and_batch(self, *sizes: Dim) -> tuple[Dim, Dim]:
        """The two sizes that its best schedule depends on."""
        return sizes[0], sizes[-1]

    def specimen(self) -> "Operator":
        """The form in which it is timed."""
        return self

    def sample(self, rng: np.random.Generator, *sizes: int) -> dict[str, np.ndarray]:
        """Inputs to time it with."""
        return {name: rng.uniform(-1, 1, port.shape).astype(port.dtype) for name, port in self.inputs(*sizes).items()}
