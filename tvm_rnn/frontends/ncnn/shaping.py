"""ncnn's layers that only move values."""

import math
from itertools import pairwise, permutations

from tvm import relax, te, tirx
from tvm.ir import Expr

from tvm_rnn import limits
from tvm_rnn.errors import mismatch
from tvm_rnn.frontends.ncnn.elementwise import conformed, is_one
from tvm_rnn.frontends.ncnn.param import Layer
from tvm_rnn.model.graph import Dim, Graph, UnknownShapeError, shape_of, simplified

_ABSENT = -233
_SIZE_IDS = {1: [0], 2: [1, 0], 3: [2, 1, 0], 4: [2, 11, 1, 0]}  # by rank, outermost first


def axis_of(layer: Layer, key: int, rank: int) -> int:
    return layer.integer(key, low=-rank, high=rank - 1) % rank


def _axes(layer: Layer, key: int, rank: int) -> list[int]:
    axes = layer.array(key)
    if any(not -rank <= axis < rank for axis in axes) or len({axis % rank for axis in axes}) < len(axes):
        raise layer.wrong(key, f"distinct axes from {-rank} to {rank - 1}")
    return [axis % rank for axis in axes]


def reshaped(graph: Graph, layer: Layer, x: Expr, shape: list[Dim]) -> Expr:
    before, after = simplified(math.prod(shape_of(x))), simplified(math.prod(shape))
    if isinstance(after, int):
        limits.check(f"the elements in {layer}", after, limits.TENSOR_ELEMENTS)
        if isinstance(before, int) and before != after:
            raise mismatch(f"the input of {layer}", f"{after} elements", f"the shape {shape_of(x)}")
    return graph.reshape(x, shape)


def reshape(graph: Graph, layer: Layer, x: Expr) -> Expr:
    old = shape_of(x)
    kept = dict(zip(_SIZE_IDS[len(old)], old, strict=True))
    sizes = {key: layer.integer(key, _ABSENT, low=_ABSENT) for key in _SIZE_IDS[4]}
    rank = next((rank for rank, key in enumerate((1, 2, 11), 1) if sizes[key] == _ABSENT), 4)
    stated = {key: sizes[key] for key in _SIZE_IDS[rank]}
    if min(stated.values()) < -1 or list(stated.values()).count(-1) > 1:
        raise mismatch(f"the sizes of {layer}", "at most one -1 and no other negative", list(stated.values()))
    known = {key: size or kept.get(key, 1) for key, size in stated.items() if size != -1}
    rest = simplified(math.prod(old) // math.prod(known.values()))
    return reshaped(graph, layer, x, [known.get(key, rest) for key in stated])


def flatten(graph: Graph, layer: Layer, x: Expr) -> Expr:
    return graph.reshape(x, [math.prod(shape_of(x))])


def squeeze(graph: Graph, layer: Layer, x: Expr) -> Expr:
    shape = shape_of(x)
    axes = _axes(layer, 3, len(shape)) or [axis for axis, key in enumerate(_SIZE_IDS[len(shape)]) if layer.integer(key)]
    if not all(isinstance(shape[axis], int) for axis in axes):
        raise UnknownShapeError
    return graph.reshape(x, [size for axis, size in enumerate(shape) if axis not in axes or not is_one(size)] or [1])


def expand_dims(graph: Graph, layer: Layer, x: Expr) -> Expr:
    rank = x.ty.ndim + len(layer.array(3))
    if rank > 4:
        raise layer.wrong(3, f"at most {4 - x.ty.ndim} new axes")
    return relax.op.expand_dims(x, _axes(layer, 3, rank))


def permute(graph: Graph, layer: Layer, x: Expr) -> Expr:
    orders = list(permutations(range(x.ty.ndim)))
    return relax.op.permute_dims(x, list(orders[layer.integer(0, high=len(orders) - 1)]))


def concat(graph: Graph, layer: Layer, *parts: Expr) -> Expr:
    shape = shape_of(parts[0])
    axis = axis_of(layer, 0, len(shape))
    shapes = [shape[:axis] + shape_of(part)[axis : axis + 1] + shape[axis + 1 :] for part in parts]
    return relax.op.concat([conformed(graph, layer, *pair) for pair in zip(parts, shapes, strict=True)], axis)


def slices(graph: Graph, layer: Layer, x: Expr) -> list[Expr]:
    axis, count = axis_of(layer, 1, x.ty.ndim), len(layer.outputs)
    size, widths, indices = shape_of(x)[axis], layer.array(0), layer.array(2)
    if not isinstance(size, int):
        raise UnknownShapeError
    bounds = [0, *(index + size if index < 0 else index for index in indices), size] if indices else [0]
    for done, width in enumerate([] if indices else widths[:count]):
        bounds.append(bounds[-1] + ((size - bounds[-1]) // (count - done) if width == _ABSENT else width))
    if len(bounds) != count + 1 or bounds != sorted(set(bounds)) or bounds[-1] > size:
        raise layer.wrong(2 if indices else 0, f"{count} slices of an axis of size {size}")
    return [_window(graph, x, axis, start, end - start) for start, end in pairwise(bounds)]


def crop(graph: Graph, layer: Layer, x: Expr) -> Expr:
    starts, ends = layer.array(9), layer.array(10)
    axes = _axes(layer, 11, x.ty.ndim) or list(range(x.ty.ndim))
    if not len(starts) == len(ends) == len(axes):
        raise mismatch(f"the starts and ends of {layer}", f"{len(axes)} of each", f"{len(starts)} and {len(ends)}")
    for axis, start, end in zip(axes, starts, ends, strict=True):
        size = shape_of(x)[axis]
        first = _position(0 if start == _ABSENT else start, size)
        last = size if end in (0, _ABSENT) else _position(end, size)
        length = simplified(tirx.max(last - first, tirx.const(0, "int64")))
        if isinstance(length, int) and not length:
            raise mismatch(f"the range of {layer}", f"part of an axis of size {size}", f"{start} to {end}")
        if start < 0 and start != _ABSENT and last is size and not isinstance(size, int):
            length = -start  # the last steps, so that later layers see a fixed size
            first, x = size + start, _at_least(graph, x, axis, length)
        x = _window(graph, x, axis, first, length)
    return x


def _position(index: int, size: Dim) -> Dim:
    if index >= limits.TENSOR_ELEMENTS:
        return size
    value = tirx.const(index, "int64")
    return simplified(tirx.max(size + value, 0) if index < 0 else tirx.min(value, size))


def _at_least(graph: Graph, x: Expr, axis: int, length: int) -> Expr:
    """Makes the library refuse a shorter axis."""
    shape = shape_of(x)
    return graph.reshape(graph.reshape(x, [*shape[:axis], tirx.max(shape[axis], length), *shape[axis + 1 :]]), shape)


def _window(graph: Graph, x: Expr, axis: int, start: Dim, length: Dim) -> Expr:
    def window(x: te.Tensor, start: Dim, length: Dim) -> te.Tensor:
        shape = [*x.shape[:axis], length, *x.shape[axis + 1 :]]
        return te.compute(shape, lambda *i: x[(*i[:axis], i[axis] + start, *i[axis + 1 :])], "window")

    return graph.builder.emit_te(window, x, start, length)
