"""Makes the scales, biases, cheap activations and residuals that follow a layer a part of it."""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np

from tvm_rnn.compiler.passes.rewriting import count_uses, rewrite
from tvm_rnn.model import shaping
from tvm_rnn.model.graph import Graph
from tvm_rnn.model.sizes import equals, product
from tvm_rnn.model.tensor import Block, Node, Tensor
from tvm_rnn.ops.convolution import Convolution
from tvm_rnn.ops.deferred import Deferred
from tvm_rnn.ops.elementwise import Cast, Map
from tvm_rnn.ops.epilogue import FUNCTIONS, SUM, Epilogue, Term, size_of
from tvm_rnn.ops.movement import Reshape
from tvm_rnn.schedules.weights.formats import FP16

_MOST_INSTRUCTIONS = 16  # each is written out for every register of a tile
_LARGEST_SCALE = 1e18
_SAFE_PEAKS = 2.0**-10, 2.0**8  # of an output's weights that half precision holds well


def absorb(graph: Graph, is_small: bool = False) -> None:
    uses, chains, claimed = count_uses(graph), dict[Node, _Chain](), set[Node]()
    for block in graph.main.blocks():
        for layer in (node for node in reversed(block.nodes) if isinstance(node.op, Convolution)):
            if (chain := _longest_chain(layer, block, uses, claimed, is_small)).nodes:
                chains[chain.nodes[-1]] = chain
                claimed.update(chain.nodes)

    def rule(node: Node) -> list[Tensor] | None:
        if (chain := chains.get(node)) is None:
            return None
        extras = [owner.operands[place] for owner, place in chain.extras]  # as they have been rewritten meanwhile
        extras = [_for_each_column(x, chain.op.width) for x in extras]
        epilogue = Epilogue(chain.terms[node.results[0]], tuple(_is_whole(x, node.results[0]) for x in extras))
        with graph.labelled(*chain.layer.label):
            op = replace(chain.op, epilogue=epilogue)
            return graph.emit(op, [*chain.layer.operands, *extras], [node.results[0].port], chain.layer.sizes)

    rewrite(graph, rule)


def _for_each_column(x: Tensor, width: int) -> Tensor:
    """For one weight that is not written into the code, such as one that may be swapped."""
    is_single = x.weights is not None and x.weights.size == 1
    return shaping.broadcast(shaping.flatten(x), [width]) if is_single else x


def _is_whole(x: Tensor, result: Tensor) -> bool:
    return equals(product(x.shape), product(result.shape))


def _has_reciprocal(x: np.ndarray) -> bool:
    """One that is finite, and is not flushed to zero."""
    return bool(((np.abs(x) >= 2.0**-126) & (np.abs(x) <= 2.0**126)).all())


@dataclass(eq=False)
class _Swappable:
    values: Any
    place: int  # among its node's operands


_Operand: TypeAlias = Term | np.ndarray | _Swappable | int | None


@dataclass
class _Chain:
    layer: Node
    op: Convolution
    terms: dict[Tensor, Term]
    shares_code: bool  # then factors are inputs, so that layers which differ only in their slopes have one kernel
    nodes: list[Node] = field(default_factory=list)
    extras: list[tuple[Node, int]] = field(default_factory=list)  # the operands that are the epilogue's inputs

    def extended(self, node: Node, is_only_use: bool) -> "_Chain | None":
        chain = _Chain(self.layer, self.op, dict(self.terms), self.shares_code, [*self.nodes, node], list(self.extras))
        term = chain._term(node, is_only_use)
        if term is None or size_of(term) > _MOST_INSTRUCTIONS:
            return None
        chain.terms[node.results[0]] = term
        return chain

    def _term(self, node: Node, is_only_use: bool) -> Term | None:
        if not isinstance(node.op, Reshape | Map) or isinstance(node.op, Cast):
            return None
        if not _is_whole(node.results[0], self.layer.results[0]):
            return None
        if isinstance(node.op, Reshape):
            return self.terms[node.operands[0]]
        function, operands = node.op.function, [self._operand(node, place) for place in range(len(node.operands))]
        if function in ("add", "multiply", "maximum", "minimum") and node.operands[0] not in self.terms:
            operands.reverse()
        if any(operand is None for operand in operands):
            return None
        if function == "divide" and isinstance(operands[1], np.ndarray) and _has_reciprocal(operands[1]):
            function, operands[1] = "multiply", 1 / operands[1]
        if is_only_use and self._folds(function, operands):
            return SUM
        terms = [self._named(operand, node, function) for operand in operands]
        if function not in FUNCTIONS or None in terms:
            return None
        return None if function in ("maximum", "minimum") and not isinstance(terms[1], float) else (function, *terms)

    def _operand(self, node: Node, place: int) -> _Operand:
        """A term, the values for each column, or else its place if it can be an input."""
        x, result = node.operands[place], node.results[0]
        if x in self.terms:
            return self.terms[x]
        is_per_column = x.ndim and all(equals(n, self.op.width) for n in (x.shape[-1], product(x.shape)))
        if x.dtype != "float32" or not (is_per_column or _is_whole(x, result) or equals(product(x.shape), 1)):
            return None
        if x.deferred is not None and (is_per_column or x.deferred.size == 1):
            return _Swappable(x.deferred.ravel(), place)
        if x.array is not None and (is_per_column or x.array.size == 1):
            return x.array.ravel() if np.isfinite(x.array).all() else None
        return place if is_per_column or _is_whole(x, result) else None

    def _named(self, operand: _Operand, node: Node, function: str) -> Term | None:
        if isinstance(operand, np.ndarray):
            places = (
                n for n, x in enumerate(node.operands) if x.array is not None and np.shares_memory(x.array, operand)
            )
            place = next(places, None)
            if operand.size == 1 and not (self.shares_code and function == "multiply" and place is not None):
                return float(operand[0])
            operand = place
        operand = operand.place if isinstance(operand, _Swappable) else operand
        if not isinstance(operand, int):
            return operand
        self.extras.append((node, operand))
        return f"extra{len(self.extras) - 1}"

    def _folds(self, function: str, operands: list[_Operand]) -> bool:
        """Changes the weights and the bias instead, if that does the same."""
        vector = last.values if isinstance(last := operands[-1], _Swappable) else last
        if not (isinstance(operands[0], str) and operands[0] == SUM and isinstance(vector, np.ndarray | Deferred)):
            return False
        values = self.layer.results[0].graph.parameters
        weight, bias = values[self.op.dense.weight], values.get(self.op.dense.bias)
        bias = np.zeros(len(weight), np.float32) if bias is None else bias
        if function in ("add", "subtract"):
            bias = bias + vector if function == "add" else bias - vector
        elif function == "multiply" and isinstance(weight, np.ndarray) and isinstance(vector, np.ndarray):
            old = np.abs(weight).max(axis=1)
            with np.errstate(all="ignore"):
                weight, bias = weight * vector[:, None], bias * vector
            new = np.abs(weight).max(axis=1)
            is_held = (np.minimum(old, _SAFE_PEAKS[0]) <= new) & (new <= np.maximum(old, _SAFE_PEAKS[1]))
            if not (is_held | (vector == 0)).all():
                return False
        elif function == "multiply" and self._folds_any(vector):
            weight, bias = weight * vector[:, None], bias * vector
        else:
            return False
        self.op = replace(self.op, dense=replace(self.op.dense, weight=weight, bias=bias))
        return True

    def _folds_any(self, scales: Any) -> bool:
        """For weights that may be swapped. Half precision holds only some products, and float32 all but the absurd."""
        if self.layer.results[0].graph.precision in (FP16.precision, "auto") and not self.op.is_depthwise:
            return False
        is_held = ~(np.abs(scales) > _LARGEST_SCALE)
        if isinstance(scales, Deferred):
            scales.pool.require(
                is_held, f"gives a scale beyond {_LARGEST_SCALE:g}, which cannot join a layer's weights"
            )
        return isinstance(scales, Deferred) or bool(is_held.all())


def _longest_chain(layer: Node, block: Block, uses: Counter[Tensor], claimed: set[Node], shares_code: bool) -> _Chain:
    """Among those whose last result is the only one that anything else uses."""
    assert isinstance(layer.op, Convolution)
    best = chain = _Chain(layer, layer.op, {layer.results[0]: SUM}, shares_code)
    pending = uses[layer.results[0]]
    for node in block.nodes[block.nodes.index(layer) + 1 :]:
        if not (taken := sum(x in chain.terms for x in node.reads())):
            continue
        if node in claimed or (longer := chain.extended(node, pending == 1)) is None:
            break
        chain, pending = longer, pending - taken + uses[node.results[0]]
        if pending == uses[node.results[0]] and node.results[0].dtype == "float32":
            best = chain
    return best
