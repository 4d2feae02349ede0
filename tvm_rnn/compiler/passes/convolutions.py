"""Rewrites a convolution with constant weights as a matrix product."""

import math

import numpy as np

from tvm_rnn.compiler.passes.rewriting import rewrite
from tvm_rnn.model import products, shaping
from tvm_rnn.model.graph import Graph
from tvm_rnn.model.sizes import equals, is_fixed
from tvm_rnn.model.tensor import Node, Tensor
from tvm_rnn.ops.base import Dim
from tvm_rnn.ops.windows import Convolve, OverlapAdd, Patches, Window

# With few groups, a product that is mostly zeros still beats a direct convolution.
_MOST_GROUPS_IN_A_PRODUCT = 4


def to_products(graph: Graph) -> None:
    rewrite(graph, _as_product)


def _as_product(node: Node) -> Tensor | None:
    if not isinstance(op := node.op, Convolve) or (weight := node.operands[1].array) is None:
        return None
    if op.groups > _MOST_GROUPS_IN_A_PRODUCT or (op.groups > 1 and weight.shape[-2] == 1):
        return None
    x, (*rows, outputs) = node.operands[0], node.results[0].shape
    graph, weight = x.graph, _block_diagonal(weight, op.groups)
    if op.transposed:
        y = products.matmul(x, graph.constant(np.moveaxis(weight, -2, 0).reshape(weight.shape[-2], -1)))
        y = shaping.reshape(y, [*x.shape[:-1], *weight.shape[:-2], outputs])
        return graph.apply(OverlapAdd(op.windows), [y], [*rows, outputs])
    windows = list(op.windows)
    for axis, size in enumerate(x.shape[1:-1]):
        weight, windows[axis] = _without_idle_taps(weight, axis, windows[axis], size, rows[axis + 1])
    is_pointwise = all(window[:2] == (1, 1) and equals(window.before, 0) for window in windows)
    if not (is_pointwise and all(map(equals, rows, x.shape))):
        x = graph.apply(Patches(tuple(windows)), [x], [*rows, *weight.shape[:-1]])
    return products.matmul(shaping.flatten(x, len(rows)), graph.constant(weight.reshape(-1, outputs)))


def _block_diagonal(weight: np.ndarray, groups: int) -> np.ndarray:
    """[*taps, inputs of a group, outputs] as [*taps, inputs, outputs]."""
    owner = np.arange(weight.shape[-1]) // (weight.shape[-1] // groups)
    return np.concatenate([np.where(owner == group, weight, weight.dtype.type(0)) for group in range(groups)], axis=-2)


def _without_idle_taps(
    weight: np.ndarray, axis: int, window: Window, size: Dim, outputs: Dim
) -> tuple[np.ndarray, Window]:
    """On a short input, the outer taps may only ever see padding."""
    if not is_fixed([size, outputs, window.before]):
        return weight, window
    first = max(0, math.ceil((window.before - (outputs - 1) * window.stride) / window.dilation))
    last = min(window.taps - 1, (size - 1 + window.before) // window.dilation)
    if first > last:
        return weight, window
    before, after = window.before - first * window.dilation, window.after - (window.taps - 1 - last) * window.dilation
    return weight.take(range(first, last + 1), axis), window._replace(taps=last + 1 - first, before=before, after=after)
