"""ncnn's layers that only move values."""

from itertools import pairwise, permutations

from tvm_rnn import limits
from tvm_rnn.errors import mismatch
from tvm_rnn.frontends.ncnn.param import Layer
from tvm_rnn.model import shaping
from tvm_rnn.model.sizes import equals
from tvm_rnn.model.tensor import Tensor
from tvm_rnn.ops.base import Dim

ABSENT = -233
_SIZE_IDS = {1: [0], 2: [1, 0], 3: [2, 1, 0], 4: [2, 11, 1, 0]}  # by rank, outermost first


def axis_of(layer: Layer, key: int, rank: int) -> int:
    return layer.integer(key, low=-rank, high=rank - 1) % rank


def reshape(layer: Layer, x: Tensor) -> Tensor:
    kept = dict(zip(_SIZE_IDS[x.ndim], x.shape, strict=True))
    sizes = {key: layer.integer(key, ABSENT, low=ABSENT) for key in _SIZE_IDS[4]}
    rank = next((rank for rank, key in enumerate((1, 2, 11), 1) if sizes[key] == ABSENT), 4)
    return shaping.reshape(x, [sizes[key] or kept.get(key, 1) for key in _SIZE_IDS[rank]])


def squeeze(layer: Layer, x: Tensor) -> Tensor:
    """An axis that is not of size 1 stays."""
    flagged = [axis for axis, key in enumerate(_SIZE_IDS[x.ndim]) if layer.integer(key)]
    axes = shaping.axes_in(x.ndim, layer.array(3)) or flagged
    y = shaping.squeeze(x, [axis for axis in axes if shaping.has_one(x, axis)])
    return y if y.ndim else shaping.reshape(y, [1])


def expand_dims(layer: Layer, x: Tensor) -> Tensor:
    if x.ndim + len(layer.array(3)) > 4:
        raise layer.wrong(3, f"at most {4 - x.ndim} new axes")
    return shaping.unsqueeze(x, layer.array(3))


def permute(layer: Layer, x: Tensor) -> Tensor:
    orders = list(permutations(range(x.ndim)))
    return shaping.transpose(x, orders[layer.integer(0, high=len(orders) - 1)])


def slices(layer: Layer, x: Tensor) -> list[Tensor]:
    axis, count = axis_of(layer, 1, x.ndim), len(layer.outputs)
    size, widths, indices = x.shape[axis], layer.array(0), layer.array(2)
    bounds: list[Dim] = [0, *(index + size if index < 0 else index for index in indices), size] if indices else [0]
    for done, width in enumerate([] if indices else widths[:count]):
        bounds.append(bounds[-1] + ((size - bounds[-1]) // (count - done) if width == ABSENT else width))
    if len(bounds) != count + 1:
        raise layer.wrong(2 if indices else 0, f"{count} slices")
    return [shaping.window(x, axis, start, end - start) for start, end in pairwise(bounds)]


def crop(layer: Layer, x: Tensor) -> Tensor:
    starts, ends = layer.array(9), layer.array(10)
    axes = shaping.axes_in(x.ndim, layer.array(11)) or list(range(x.ndim))
    if not len(starts) == len(ends) == len(axes):
        raise mismatch(f"the starts and ends of {layer}", f"{len(axes)} of each", f"{len(starts)} and {len(ends)}")
    for axis, start, end in zip(axes, starts, ends, strict=True):
        size, start = x.shape[axis], 0 if start == ABSENT else start
        stop = None if end in (0, ABSENT) or end >= limits.TENSOR_ELEMENTS else end
        if start < 0 and stop is None and not isinstance(size, int):
            y = shaping.window(x, axis, size + start, -start)  # the last steps, so that later layers see a fixed size
        else:
            y = shaping.slice_along(x, axis, start, stop)
        if equals(y.shape[axis], 0):
            raise mismatch(f"the range of {layer}", f"part of an axis of size {size}", f"{start} to {end}")
        x = y
    return x
