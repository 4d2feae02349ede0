"""Rewrites a convolution with constant weights as a dense layer between two copies."""

import math

import numpy as np
from tvm import relax
from tvm.ir import Call, Expr

from tvm_rnn.graph import Dim, Graph, equals, shape_of
from tvm_rnn.ops import convolution as ops
from tvm_rnn.ops.linear import Dense

# With few groups, a product that is mostly zeros still beats a direct convolution.
_MOST_GROUPS_IN_A_PRODUCT = 4


def convolution(graph: Graph, name: str, call: Call, weight: np.ndarray, bias: np.ndarray | None) -> Expr:
    attrs, transposed = call.attrs, call.op.name.endswith("transpose")
    space, groups = "DHW"[5 - weight.ndim :], int(attrs.groups)
    x = _rearrange(graph, call.args[0], str(attrs.data_layout), f"N{space}C")
    sizes = dict(zip(str(attrs.out_layout), shape_of(call), strict=True))
    weight = weight.transpose([str(attrs.kernel_layout).index(axis) for axis in f"{space}IO"])
    geometry = zip(weight.shape, attrs.strides, attrs.dilation, attrs.padding, space, strict=False)
    windows = [ops.Window(*map(int, numbers), sizes[axis]) for *numbers, axis in geometry]  # type: ignore[call-arg]
    taps, outputs = weight.shape[:-2], int(sizes["C"])
    if transposed:  # stored as [inputs, outputs of a group]
        weight = np.moveaxis(weight.reshape(*taps, groups, -1, outputs // groups), -3, -2).reshape(*taps, -1, outputs)
    shift = relax.const(np.zeros(outputs, np.float32) if bias is None else bias)

    if groups > _MOST_GROUPS_IN_A_PRODUCT or (groups > 1 and weight.shape[-2] == 1):
        y = graph.builder.emit_te(
            lambda x, kernel, shift: ops.grouped(x, kernel, shift, windows, transposed),
            x,
            relax.const(weight.copy()),
            shift,
        )
    elif transposed:
        matrix = np.swapaxes(_block_diagonal(weight, groups), -1, -2)
        y = graph.dense(name, Dense(matrix.reshape(-1, matrix.shape[-1])), x)
        y = graph.reshape(y, [*shape_of(x)[:-1], *taps, outputs])
        y = graph.builder.emit_te(lambda y, shift: ops.overlap_add(y, shift, windows), y, shift)
    else:
        for axis, size in enumerate(shape_of(x)[1:-1]):
            weight, windows[axis] = _without_idle_taps(weight, axis, windows[axis], size)
        matrix = _block_diagonal(weight, groups).reshape(-1, outputs)
        rows = [sizes["N"], *(window.outputs for window in windows)]
        is_pointwise = all(window[:2] == (1, 1) and not window.padding for window in windows)
        if not (is_pointwise and all(map(equals, rows, shape_of(x)))):
            x = graph.builder.emit_te(lambda x: ops.patches(x, windows), x)
        y = graph.dense(name, Dense(matrix.T, bias), graph.reshape(x, [*rows, len(matrix)]))
    return _rearrange(graph, y, f"N{space}C", str(attrs.out_layout))


def _rearrange(graph: Graph, x: Expr, found: str, wanted: str) -> Expr:
    order, shape = [found.index(axis) for axis in wanted], shape_of(x)
    moved = [axis for axis in order if not equals(shape[axis], 1)]
    if moved == sorted(moved):
        return graph.reshape(x, [shape[axis] for axis in order])
    return graph.emit(relax.op.permute_dims(graph.respelled(x), order))


def _block_diagonal(weight: np.ndarray, groups: int) -> np.ndarray:
    """[*taps, inputs of a group, outputs] as [*taps, inputs, outputs]."""
    owner = np.arange(weight.shape[-1]) // (weight.shape[-1] // groups)
    return np.concatenate([np.where(owner == group, weight, np.float32(0)) for group in range(groups)], axis=-2)


def _without_idle_taps(weight: np.ndarray, axis: int, window: ops.Window, size: Dim) -> tuple[np.ndarray, ops.Window]:
    """On a short input, the outer taps may only ever see padding."""
    if not isinstance(size, int) or not isinstance(window.outputs, int):
        return weight, window
    first = max(0, math.ceil((window.padding - (window.outputs - 1) * window.stride) / window.dilation))
    last = min(window.taps - 1, (size - 1 + window.padding) // window.dilation)
    if first > last:
        return weight, window
    kept = weight.take(range(first, last + 1), axis)
    return kept, window._replace(taps=last + 1 - first, padding=window.padding - first * window.dilation)
