"""Convolutions, pools and their normalisation."""

from collections.abc import Callable

from tvm_rnn.errors import mismatch
from tvm_rnn.frontends.paddle.node import Node, Results
from tvm_rnn.model import composites, reducing, shaping, windows
from tvm_rnn.model.refusals import UnsupportedError
from tvm_rnn.model.sizes import text
from tvm_rnn.model.tensor import Tensor
from tvm_rnn.ops.windows import Window

_MOST_ADAPTIVE = 1024  # each window may take nodes of its own


def _channel_axis(node: Node, name: str = "data_format") -> int:
    return -1 if node.option(name, "NCHW", "AnyLayout", "NHWC") == "NHWC" else 1


def _windows(node: Node, x: Tensor, axes: tuple[int, int], taps: list[int], dilations: list[int]) -> dict[int, Window]:
    algorithm, pads = node.option("padding_algorithm", "EXPLICIT", "SAME", "VALID"), node.get("paddings", [0, 0])
    if len(pads) not in (2, 4) or min(pads) < 0:
        raise mismatch("its paddings", "2 or 4 that are not negative", pads)
    pairs = zip(pads, pads, strict=True) if len(pads) == 2 else (pads[:2], pads[2:])
    found = {}
    for axis, size, stride, dilation, pair in zip(
        axes, taps, node.get("strides", [1, 1]), dilations, pairs, strict=True
    ):
        if algorithm == "SAME":  # Paddle then drops the dilation
            found[axis] = windows.same(x, axis, Window(size, stride))
        else:
            found[axis] = Window(size, stride, dilation, *(pair if algorithm == "EXPLICIT" else ()))
    return found


def _convolution(node: Node) -> Results:
    channels, weight = _channel_axis(node), node["Filter"]
    x = shaping.move_axis(node["Input"], channels, 1)
    spans = list(_windows(node, x, (2, 3), weight.shape[2:], node.get("dilations", [1, 1])).values())
    y = windows.convolve_channels_first(x, weight, node.optional("Bias"), spans, node.get("groups", 1))
    return {"Output": shaping.move_axis(y, 1, channels)}


def _pool(node: Node) -> Results:
    x, is_max = node["X"], node.option("pooling_type", "max", "avg") == "max"
    axes, taps = (2, 3) if _channel_axis(node) == 1 else (1, 2), node.numbers("ksize")
    node.graph.require(x.ndim == 4, f"expected an input with 4 axes, found {x.ndim}")
    is_global, is_adaptive = node.get("global_pooling", False), node.get("adaptive", False)
    ceil, exclusive = node.get("ceil_mode", False), node.get("exclusive", True)
    node.ignore("strides", "paddings", "padding_algorithm")
    if is_global or (is_adaptive and taps == [1, 1]):
        return reducing.reduce(x, "maximum", axes, True) if is_max else reducing.mean(x, axes, True)
    if is_adaptive:
        for axis, count in zip(axes, taps, strict=True):
            node.graph.require(0 < count <= _MOST_ADAPTIVE, f"expected a ksize from 1 to {_MOST_ADAPTIVE}")
            x = windows.adaptive_pool(x, axis, count, "maximum" if is_max else "mean")
        return x
    spans = _windows(node, x, axes, taps, [1, 1])
    count_padding = not is_max and not exclusive and any(window.is_padded for window in spans.values())
    if count_padding and any(node.graph.facts.settled(w.after <= w.before) is not True for w in spans.values()):
        raise UnsupportedError("that counts uneven padding")  # Paddle's versions disagree
    if not ceil and not count_padding:
        spans = {axis: _overhanging(x, axis, window) for axis, window in spans.items()}
    y = windows.max_pool(x, spans, ceil) if is_max else windows.average_pool(x, spans, ceil, count_padding)
    for axis, w in spans.items():
        room = x.shape[axis] + w.before + w.after - w.taps + (w.stride - 1) * ceil
        node.graph.require(room >= 0, f"expected room for a window of {w.taps}, found {text(x.shape[axis])}")
        if ceil:
            node.graph.require(y.shape[axis] > room // w.stride, "expected a size that leaves no window empty")
    return y


def _overhanging(x: Tensor, axis: int, window: Window) -> Window:
    """Paddle's division rounds towards zero, so an axis that is a little too short still has one window."""
    lacking = window.taps - window.before - window.after - x.shape[axis]
    is_short = isinstance(lacking, int) and 0 < lacking < window.stride
    return window._replace(after=window.after + lacking) if is_short else window


def _batch_norm(node: Node) -> Results:
    node.ignore("MomentumTensor")
    if node.get("trainable_statistics", False) > node.get("use_global_stats", False):
        raise UnsupportedError("with the statistics of each batch")
    vectors = node.optional("Scale"), node.optional("Bias"), node["Mean"], node["Variance"]
    axis = _channel_axis(node, "data_layout")
    return {"Y": reducing.batch_normalized(node["X"], axis, *vectors, node.get("epsilon", 1e-5))}


def _im2sequence(node: Node) -> Results:
    """A sequence for each image, with a row for each patch."""
    node.ignore("out_stride")  # it goes with the input Y
    top, left, bottom, right = node.get("paddings", [0] * 4)
    x = shaping.pad(node["X"], [(0, 0), (0, 0), (top, bottom), (left, right)])
    for axis, taps, stride in zip((2, 3), node.get("kernels"), node.get("strides", [1, 1]), strict=True):
        x = composites.frames(x, axis, taps, stride)
    x = shaping.move_axis(x, 1, 3)
    node.new_offsets = shaping.arange(node.graph, 0, x.shape[0] + 1) * (x.shape[1] * x.shape[2])
    return shaping.flatten(shaping.flatten(x, 3), 0, 3)


OPERATORS: dict[str, Callable[[Node], Results]] = {
    "batch_norm": _batch_norm,
    "conv2d": _convolution,
    "depthwise_conv2d": _convolution,
    "im2sequence": _im2sequence,
    "pool2d": _pool,
    "sync_batch_norm": _batch_norm,
}
