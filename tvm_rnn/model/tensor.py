"""The parts of a graph: tensors, the nodes that give them, and the blocks that hold those."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from tvm.ir import Expr

from tvm_rnn.errors import Error
from tvm_rnn.model.folding import array_of, sizes_in
from tvm_rnn.model.refusals import FreeSizeError, UnsupportedError
from tvm_rnn.model.sizes import is_fixed, text
from tvm_rnn.ops.base import Dim, Op, Port, Shape
from tvm_rnn.ops.elementwise import is_real

if TYPE_CHECKING:
    from tvm_rnn.model.graph import Graph


def _binary(function: str, swapped: bool = False) -> Any:
    return lambda a, b: a.graph.map(function, *((b, a) if swapped else (a, b)))


class Tensor:
    """Arithmetic broadcasts, and takes numbers, sizes and arrays too. `==` is identity."""

    __array_ufunc__ = None  # so that an array on the left defers to us

    def __init__(self, graph: "Graph", shape: Shape, dtype: str, known: np.ndarray | None = None) -> None:
        self.graph, self.dtype, self.ndim = graph, dtype, len(shape)
        self.node: Node | None = None  # the one that gives it
        self._shape, self._known, self._version = list(shape), known, -1

    def _refresh(self) -> None:
        facts = self.graph.facts
        if self._version != facts.version:
            self._shape, self._version = list(map(facts.resolved, self._shape)), facts.version
            if self._known is not None and self._known.dtype == object:
                self._known = array_of(map(facts.resolved, sizes_in(self._known)), self.dtype).reshape(self._shape)

    @property
    def shape(self) -> list[Dim]:
        self._refresh()
        return list(self._shape)

    @property
    def port(self) -> Port:
        return Port(self.shape, self.dtype)

    @property
    def known(self) -> np.ndarray | None:
        """Its values, if they follow from the weights and the free dimensions."""
        self._refresh()
        return self._known

    @property
    def array(self) -> np.ndarray | None:
        """Its values, if it is a constant."""
        return None if (known := self.known) is None or known.dtype == object else known

    def sizes(self, role: str = "a shape") -> list[Dim]:
        """The values of a tensor that must be known while building."""
        if self.known is None:
            if self.is_from_sizes:
                raise FreeSizeError(f"cannot follow {role} from the free dimensions")
            raise Error(f"{role} must be known while building, and not come from the inputs' values: see `values`")
        if self.array is not None and is_real(self.dtype) and (self.array % 1).any():
            raise UnsupportedError("of fractions")
        return sizes_in(self.known)

    def numbers(self, role: str) -> list[int]:
        if not is_fixed(sizes := self.sizes(role)):
            raise FreeSizeError(f"{role} must be fixed, but is {', '.join(map(text, sizes))}")
        return sizes

    @property
    def is_from_sizes(self) -> bool:
        """Whether it would be a constant if every size were fixed."""
        return all(x.node or x.known is not None for x in sources_of([self]))

    def made_by(self, kind: type | tuple[type, ...]) -> "Node | None":
        return self.node if self.node and isinstance(self.node.op, kind) else None

    def __neg__(self) -> "Tensor":
        return self.graph.map("negative", self)

    def __invert__(self) -> "Tensor":
        return self.graph.map("not", self)

    __add__, __radd__ = _binary("add"), _binary("add", True)
    __sub__, __rsub__ = _binary("subtract"), _binary("subtract", True)
    __mul__, __rmul__ = _binary("multiply"), _binary("multiply", True)
    __truediv__, __rtruediv__ = _binary("divide"), _binary("divide", True)  # for integers, see `arithmetic.divide`
    __lt__, __gt__ = _binary("less"), _binary("less", True)
    __le__, __ge__ = _binary("less_equal"), _binary("less_equal", True)
    __and__, __or__ = _binary("and"), _binary("or")


class Label(NamedTuple):
    """Where a node comes from, in the user's words."""

    name: str = ""
    title: str = ""  # for messages, such as "Conv node 'stem'"


class Lag(NamedTuple):
    """How an output of a stream lies in time."""

    axis: int | None  # without one, it is the result for all the frames so far
    delay: int


@dataclass(eq=False)
class Node:
    op: Op
    operands: list[Tensor]
    results: list[Tensor]
    label: Label
    sizes: Sequence[Dim] = ()  # an operator's
    blocks: Sequence["Block"] = ()  # a loop's body, or a branch's arms

    def reads(self) -> Iterator[Tensor]:
        """Its operands, and everything that its blocks read, their own tensors included."""
        yield from self.operands
        for block in self.blocks:
            yield from (tensor for node in block.nodes for tensor in node.reads())
            yield from block.results


def sources_of(tensors: Iterable[Tensor]) -> set[Tensor]:
    """These, and all that they are computed from."""
    found, pending = set[Tensor](), list(tensors)
    while pending:
        if (tensor := pending.pop()) not in found:
            found.add(tensor)
            pending += tensor.node.reads() if tensor.node else ()
    return found


class Requirement(NamedTuple):
    condition: Expr
    message: str


@dataclass(eq=False)
class Block:
    """Nodes in the order that they run, once the requirements hold. They may read tensors of the blocks around."""

    parameters: list[Tensor] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    results: list[Tensor] = field(default_factory=list)
    requirements: list[Requirement] = field(default_factory=list)

    def blocks(self) -> Iterator["Block"]:
        """This one, and all within it."""
        yield self
        for node in self.nodes:
            yield from (inner for block in node.blocks for inner in block.blocks())

    def all_nodes(self) -> Iterator[Node]:
        for node in self.nodes:
            yield node
            yield from (inner for block in node.blocks for inner in block.all_nodes())
