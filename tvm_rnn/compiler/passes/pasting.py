"""Writes pads and concatenations as boxes pasted side by side, so that their kernels need no conditions."""

from itertools import accumulate

from tvm_rnn.compiler.passes.rewriting import rewrite
from tvm_rnn.model import arithmetic, indexing, shaping
from tvm_rnn.model.graph import Graph
from tvm_rnn.model.sizes import equals
from tvm_rnn.model.tensor import Node, Tensor
from tvm_rnn.ops.base import Dim, replaced
from tvm_rnn.ops.movement import Broadcast, Concat, Pad, Paste


def _border(x: Tensor, axis: int, start: Dim, count: Dim, mode: str) -> Tensor:
    """What lies at `count` positions outside an axis."""
    size, at = x.shape[axis], shaping.arange(x.graph, 0, count) + start
    if mode == "edge":
        at = arithmetic.clip(at, 0, size - 1)
    elif mode == "wrap":
        at = x.graph.map("modulo", at, x.graph.facts.larger(size, 1))
    else:
        repeated = int(mode == "symmetric")
        at = arithmetic.where(at < 0, -at - repeated, -at + (2 * size - 2 + repeated))
    return indexing.gather(x, axis, [at])


def _padded(node: Node) -> Tensor | None:
    if not isinstance(op := node.op, Pad):
        return None
    x, shape = node.operands[0], node.results[0].shape
    if op.mode != "constant":
        for axis, (before, after) in enumerate(op.amounts):
            ends = _border(x, axis, -before, before, op.mode), _border(x, axis, x.shape[axis], after, op.mode)
            x = shaping.concat([ends[0], x, ends[1]], axis)
        return x
    parts, corners = [x], [tuple(before for before, _ in op.amounts)]
    for axis, (before, after) in enumerate(op.amounts):
        for start, count in (0, before), (before + x.shape[axis], after):
            if not equals(count, 0):
                parts.append(
                    x.graph.apply(Broadcast(), node.operands[1:], [*x.shape[:axis], count, *shape[axis + 1 :]])
                )
                corners.append((*corners[0][:axis], start, *[0] * (x.ndim - axis - 1)))
    return x.graph.apply(Paste(tuple(corners)), parts, shape)


def _joined(node: Node) -> Tensor | None:
    if not isinstance(op := node.op, Concat):
        return None
    (result,) = node.results
    starts = accumulate((part.shape[op.axis] for part in node.operands[:-1]), initial=0)
    corners = tuple(tuple(replaced([0] * result.ndim, op.axis, start)) for start in starts)
    return result.graph.apply(Paste(corners), node.operands, result.shape)


def expand_pads(graph: Graph) -> None:
    rewrite(graph, _padded)


def expand_concats(graph: Graph) -> None:
    rewrite(graph, _joined)
