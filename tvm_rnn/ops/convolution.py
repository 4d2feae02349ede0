"""The data movement that turns convolutions into dense layers. Tensors are [batch, *space, channels]."""

from collections.abc import Sequence
from typing import NamedTuple

from tvm import te, tirx
from tvm.ir import Expr

from tvm_rnn.ops.activations import real


class Window(NamedTuple):
    """A convolution along one axis of space."""

    taps: int
    stride: int
    dilation: int
    padding: int  # before the first element
    outputs: int | Expr


def _inside(x: te.Tensor, positions: Sequence[Expr], others: Sequence[Expr] = ()) -> Expr:
    bounds = (tirx.all(position >= 0, position < size) for position, size in zip(positions, x.shape[1:], strict=False))
    return tirx.all(*others, *bounds)


def patches(x: te.Tensor, windows: Sequence[Window]) -> te.Tensor:
    """[batch, *outputs, *taps, channels]: everything that each output sees."""
    rank = len(windows)

    def element(*i: Expr) -> Expr:
        at = [i[1 + a] * w.stride + i[1 + rank + a] * w.dilation - w.padding for a, w in enumerate(windows)]
        return tirx.if_then_else(_inside(x, at), x(i[0], *at, i[-1]), real(0))

    shape = x.shape[0], *(w.outputs for w in windows), *(w.taps for w in windows), x.shape[-1]
    return te.compute(shape, element, "patches")


def overlap_add(y: te.Tensor, bias: te.Tensor, windows: Sequence[Window]) -> te.Tensor:
    """The transpose of `patches`: sums [batch, *inputs, *taps, channels] into the outputs that each tap reaches."""
    # Without dilation, only every stride-th tap can reach a given output.
    counts = [-(-w.taps // w.stride) if w.dilation == 1 else w.taps for w in windows]
    turns = [te.reduce_axis((0, count), "turn") for count in counts]

    def element(*i: Expr) -> Expr:
        inputs, taps, reaches = [], [], []
        for output, turn, w in zip(i[1:], turns, windows, strict=False):
            taps.append((output + w.padding) % w.stride + turn * w.stride if w.dilation == 1 else turn.var)
            distance = output + w.padding - taps[-1] * w.dilation
            inputs.append(distance // w.stride)
            reaches += [taps[-1] < w.taps, tirx.EQ(distance % w.stride, tirx.const(0, distance.ty.dtype))]
        return te.sum(tirx.if_then_else(_inside(y, inputs, reaches), y(i[0], *inputs, *taps, i[-1]), real(0)), turns)

    sums = te.compute((y.shape[0], *(w.outputs for w in windows), y.shape[-1]), element, "overlap_add")
    return te.compute(sums.shape, lambda *i: sums[i] + bias[i[-1]], "biased")


def grouped(x: te.Tensor, weight: te.Tensor, bias: te.Tensor, windows: Sequence[Window], transposed: bool) -> te.Tensor:
    """A direct convolution with weights [*taps, channels of a group, outputs], for depthwise layers."""
    *_, members, outputs = weight.shape
    per_group = outputs // (x.shape[-1] // members)
    taps, member = [te.reduce_axis((0, w.taps), "tap") for w in windows], te.reduce_axis((0, members), "member")

    def element(*i: Expr) -> Expr:
        axes = list(zip(i[1:], taps, windows, strict=False))
        if transposed:
            distances = [(output + w.padding - tap * w.dilation, w.stride) for output, tap, w in axes]
            at = [distance // stride for distance, stride in distances]
            inside = _inside(x, at, [distance % stride < 1 for distance, stride in distances])
        else:
            at = [output * w.stride + tap * w.dilation - w.padding for output, tap, w in axes]
            inside = _inside(x, at)
        value = tirx.if_then_else(inside, x(i[0], *at, i[-1] // per_group * members + member), real(0))
        return te.sum(value * weight(*taps, member, i[-1]), [*taps, member])

    sums = te.compute((x.shape[0], *(w.outputs for w in windows), outputs), element, "grouped")
    return te.compute(sums.shape, lambda *i: sums[i] + bias[i[-1]], "biased")
