"""Reductions, normalisations, and the layers that scale each channel."""

from collections.abc import Callable
from functools import partial

from tvm_rnn.errors import mismatch
from tvm_rnn.frontends.ncnn import blobs
from tvm_rnn.frontends.ncnn.param import Layer
from tvm_rnn.model import arithmetic, composites, reducing, shaping
from tvm_rnn.model.sizes import product, shape_text
from tvm_rnn.model.tensor import Tensor

_REDUCTIONS: list[Callable[..., Tensor]] = [
    reducing.total,
    partial(composites.norm, order=1),
    lambda x, **options: reducing.total(x * x, **options),
    reducing.mean,
    *(partial(reducing.reduce, function=function) for function in ("maximum", "minimum", "multiply")),
    partial(composites.norm, order=1),
    partial(composites.norm, order=2),
    lambda x, **options: arithmetic.log(reducing.total(x, **options)),
    reducing.log_sum_exp,
]


def reduction(layer: Layer, x: Tensor) -> Tensor:
    axes = None if layer.integer(1, 1) or x.ndim == 1 else layer.array(3)
    if axes == []:
        raise layer.wrong(3, "some axes")
    y = _REDUCTIONS[layer.integer(0, high=len(_REDUCTIONS) - 1)](x, axes=axes, keep=bool(layer.integer(4)))
    return blobs.with_an_axis(y if layer.real(2, 1) == 1 else y * layer.real(2))


def _by_channel(layer: Layer, x: Tensor, gamma: Tensor | None = None) -> Tensor:
    gamma, beta = gamma or blobs.stored(layer, "gamma", x), blobs.stored(layer, "beta", x)
    for vector in filter(None, (gamma, beta)):
        shaping.conform(vector, x.shape[:1], "weights")
    return reducing.affine(x, gamma, beta, 0)


def scale(layer: Layer, x: Tensor, *given: Tensor) -> Tensor:
    """Also BatchNorm, which is one by the time that its weights are read."""
    if len(given) != ("gamma" not in layer.arrays):
        raise mismatch(f"the inputs of {layer}", 2 - len(given), 1 + len(given))
    return _by_channel(layer, x, *map(shaping.flatten, given))


def bias(layer: Layer, x: Tensor) -> Tensor:
    return shaping.reshape(_by_channel(layer, blobs.with_channels(x)), x.shape)


def instance_norm(layer: Layer, x: Tensor) -> Tensor:
    y = blobs.with_channels(x)
    return shaping.reshape(_by_channel(layer, reducing.normalized(y, range(1, y.ndim), layer.real(1, 0.001))), x.shape)


def group_norm(layer: Layer, x: Tensor) -> Tensor:
    y = shaping.unsqueeze(shaping.conform(x, [layer.integer(1), *x.shape[1:]]), [0])
    y = reducing.group_normalized(y, layer.integer(0, 1, low=1), layer.real(2, 0.001))
    return _by_channel(layer, shaping.squeeze(y, [0]))


def layer_norm(layer: Layer, x: Tensor) -> Tensor:
    """Also RMSNorm. It covers as many of the last axes as make up its size, but never the first of several."""
    size, most = layer.integer(0), max(x.ndim - 1, 1)
    count = next((n for n in range(1, most) if size and _may_be(x, n, size)), most)
    if layer.arrays or count < most:
        message = f"expected last axes with the {size} elements of its parameter 0, found {shape_text(x.shape)}"
        x.graph.equate(size, product(x.shape[-count:]), message)
    y = reducing.normalized(x, range(-count, 0), layer.real(1, 0.001), centred=layer.kind == "LayerNorm")
    gamma, beta = (blobs.stored(layer, name, x) for name in ("gamma", "beta"))
    shape = x.shape[-count:]
    return reducing.affine(y, gamma and shaping.reshape(gamma, shape), beta and shaping.reshape(beta, shape))


def _may_be(x: Tensor, count: int, size: int) -> bool:
    return not isinstance(found := product(x.shape[-count:]), int) or found == size


def normalize(layer: Layer, x: Tensor) -> Tensor:
    y, epsilon, mode = blobs.with_channels(x), layer.real(2, 0.0001), layer.integer(9, high=2)
    axes = [axis for axis in range(y.ndim) if (layer.integer(0) if axis else layer.integer(4, 1))]
    if not axes:
        return x
    squares = reducing.total(y * y, axes, keep=True)
    if mode == 1:
        y = y / arithmetic.clip(arithmetic.sqrt(squares), epsilon)
    else:
        y = y * arithmetic.rsqrt(arithmetic.clip(squares, epsilon) if mode else squares + epsilon)
    return shaping.reshape(y * layer.arrays["gamma"][0] if layer.integer(1) else _by_channel(layer, y), x.shape)
