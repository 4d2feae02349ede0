"""ncnn's view of a tensor: it always has all four sizes, and those beyond its rank are 1."""

from collections.abc import Sequence

from tvm_rnn.frontends.ncnn.param import Layer
from tvm_rnn.model import shaping
from tvm_rnn.model.refusals import FreeSizeError
from tvm_rnn.model.sizes import is_equal, text
from tvm_rnn.model.tensor import Tensor
from tvm_rnn.ops.base import Dim

ABSENT = -233
PAD_MODES = ("constant", "edge", "reflect")
AXES = {1: "w", 2: "hw", 3: "chw", 4: "cdhw"}  # by rank


def sizes(x: Tensor) -> dict[str, Dim]:
    return dict.fromkeys("cdhw", 1) | dict(zip(AXES[x.ndim], x.shape, strict=True))


def viewed(x: Tensor, axes: str) -> Tensor:
    """As a layer sees it that reads just these axes. The others must be of size 1."""
    return shaping.reshape(x, [sizes(x)[axis] for axis in axes])


def with_channels(x: Tensor) -> Tensor:
    return viewed(x, AXES[max(x.ndim, 3)])


def with_an_axis(x: Tensor) -> Tensor:
    return x if x.ndim else shaping.reshape(x, [1])


def axis_of(layer: Layer, key: int, rank: int) -> int:
    return layer.integer(key, low=-rank, high=rank - 1) % rank


def per_axis(layer: Layer, keys: Sequence[int], default: int = 0, low: int = 0) -> list[int]:
    """Outermost first. The last key is the width's, whose value is the default of the others."""
    width = layer.integer(keys[-1], default, low)
    return [layer.integer(key, width, low) for key in keys]


def pads(layer: Layer, befores: Sequence[int], afters: Sequence[int], low: int = 0) -> list[tuple[int, int]]:
    pairs = zip(per_axis(layer, befores, low=low), afters, strict=True)
    return [(before, layer.integer(key, before, low)) for before, key in pairs]


def are_equal(x: Tensor, a: Dim, b: Dim) -> bool:
    """For a layer whose meaning depends on that."""
    if not isinstance(answer := x.graph.facts.settled(is_equal(a, b)), bool):
        raise FreeSizeError(f"its meaning depends on whether {text(a)} is {text(b)}")
    return answer


def stored(layer: Layer, name: str, like: Tensor) -> Tensor | None:
    return like.graph.constant(layer.arrays[name]) if name in layer.arrays else None
