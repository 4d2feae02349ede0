"""ONNX operators that pad or slide a window, for fixed and free sizes alike."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from tvm import relax, te, tirx
from tvm.ir import Expr

from tvm_rnn.frontends.onnx.node import Node, UnsupportedError
from tvm_rnn.frontends.onnx.sizes import assumed, at_least
from tvm_rnn.model.graph import Dim, Graph, UnknownShapeError, equals, shape_of, simplified

Pads = Sequence[tuple[Dim, Dim]]  # before and after, for each axis

# Where a position outside an axis of `size` elements reads.
_BORDERS: dict[str, Callable[[Expr, Expr], Expr]] = {
    "constant": lambda at, size: at,
    "edge": lambda at, size: tirx.max(tirx.min(at, size - 1), 0),
    "reflect": lambda at, size: tirx.min(tirx.max(at, -at), 2 * size - 2 - tirx.max(at, -at)),
    "wrap": lambda at, size: at % size,
}


def _pad(node: Node) -> list[Expr]:
    amounts, rank = node.sizes(1), len(node.shape(0))
    axes = [axis % rank for axis in node.sizes(3) or range(rank)]
    given = {axis: (amounts[i], amounts[i + len(axes)]) for i, axis in enumerate(axes)}
    value, mode = node.constant(2, "fill values"), node.text("mode", "constant")
    fill = 0 if value is None or not value.size else value.item()
    return [_padded(node.graph, node.tensor(0), [given.get(axis, (0, 0)) for axis in range(rank)], mode, fill)]


def _padded(graph: Graph, x: Expr, pads: Pads, mode: str = "constant", fill: float = 0) -> Expr:
    """A negative amount crops."""
    grown = [axis for axis, pair in enumerate(pads) if not all(isinstance(n, int) and n <= 0 for n in pair)]
    for axis in grown if mode != "constant" else ():
        if any(isinstance(amount, int) and amount < 0 for amount in pads[axis]):
            raise UnsupportedError(f"that both crops and extends an axis in {mode} mode")
        x = at_least(graph, x, axis, tirx.max(*pads[axis]) + 1 if mode == "reflect" else 1)

    def padded(x: te.Tensor, befores: list[Dim], shape: list[Dim]) -> te.Tensor:
        def element(*i: Expr) -> Expr:
            at = [position - before for position, before in zip(i, befores, strict=True)]
            for axis in grown:
                at[axis] = _BORDERS[mode](at[axis], x.shape[axis])
            if mode != "constant" or not grown:
                return x(*at)
            inside = tirx.all(*(tirx.all(at[axis] >= 0, at[axis] < x.shape[axis]) for axis in grown))
            return tirx.if_then_else(inside, x(*at), tirx.const(fill, x.dtype))

        return te.compute(shape, element, "padded")

    shape = [simplified(size + before + after) for size, (before, after) in zip(shape_of(x), pads, strict=True)]
    return graph.builder.emit_te(padded, x, [before for before, _ in pads], shape)


def _geometry(node: Node, kernel: Sequence[Dim]) -> tuple[list[int], list[int], list[Dim]]:
    """The strides, the dilations, and how many elements the window spans."""
    strides, dilations = (node.attributes.get(name) or [1] * len(kernel) for name in ("strides", "dilations"))
    if any(isinstance(n, int) and n < 1 for n in (*kernel, *strides, *dilations)):
        raise ValueError(f"expected a positive kernel, strides and dilations, found {kernel}, {strides}, {dilations}")
    return strides, dilations, [(taps - 1) * step + 1 for taps, step in zip(kernel, dilations, strict=True)]


def _pads(node: Node, totals: Sequence[Dim] | None = None) -> Pads:
    """The node's own pads, or else `totals` shared between the two ends."""
    if totals is None:
        rank = len(node.shape(0)) - 2
        pads = (node.text("auto_pad", "NOTSET") != "VALID" and node.attributes.get("pads")) or [0] * 2 * rank
        return list(zip(pads[:rank], pads[rank:], strict=True))
    halves = [(simplified(total // 2), simplified(total - total // 2)) for total in totals]
    return halves if node.text("auto_pad", "NOTSET") == "SAME_UPPER" else [(b, a) for a, b in halves]


def _sliding_pads(node: Node, strides: list[int], spans: list[Dim]) -> Pads:
    if not node.text("auto_pad", "NOTSET").startswith("SAME"):
        return _pads(node)
    axes = zip(node.shape(0)[2:], strides, spans, strict=True)
    return _pads(node, [simplified(tirx.max(span - 1 - (size - 1) % stride, 0)) for size, stride, span in axes])


def _convolved(node: Node, x: Expr, suffix: str, pads: Pads, **options: Any) -> list[Expr]:
    strides, dilations, _ = _geometry(node, node.shape(1)[2:])
    groups, (rows, columns) = node.attributes.get("group", 1), node.shape(1)[:2]
    y = getattr(relax.op.nn, f"conv{len(pads)}d{suffix}")(
        assumed(node.graph, x, [node.shape(0)[0], rows if suffix else columns * groups]),
        node.tensor(1),
        strides=strides,
        padding=[pair[end] for end in (0, 1) for pair in pads],
        dilation=dilations,
        groups=groups,
        **options,
    )
    if node.given(2) is None:
        return [y]
    return [node.graph.emit(y) + node.graph.reshape(node.tensor(2), [*node.shape(2), *[1] * len(pads)])]


def _conv(node: Node) -> list[Expr]:
    strides, _, spans = _geometry(node, node.shape(1)[2:])
    x, pads = node.tensor(0), _sliding_pads(node, strides, spans)
    if not all(isinstance(amount, int) for pair in pads for amount in pair):
        x, pads = _padded(node.graph, x, [(0, 0), (0, 0), *pads]), [(0, 0)] * len(pads)
    return _convolved(node, x, "", pads)


def _conv_transpose(node: Node) -> list[Expr]:
    sizes, (strides, _, spans) = node.shape(0)[2:], _geometry(node, node.shape(1)[2:])
    extra, wanted = node.attributes.get("output_padding") or [0] * len(sizes), node.attributes.get("output_shape")
    if not wanted and node.text("auto_pad", "NOTSET").startswith("SAME"):
        wanted = [size * stride for size, stride in zip(sizes, strides, strict=True)]
    totals = None
    if wanted:
        axes = zip(sizes, strides, spans, extra, wanted[-len(sizes) :], strict=True)
        totals = [simplified((size - 1) * stride + span + more - goal) for size, stride, span, more, goal in axes]
        if not all(isinstance(total, int) for total in totals):
            raise UnknownShapeError("its output_shape needs fixed sizes")
        if "output_shape" in node.attributes:
            extra = [more - min(total, 0) for more, total in zip(extra, totals, strict=True)]
        totals = [max(total, 0) for total in totals]
    return _convolved(node, node.tensor(0), "_transpose", _pads(node, totals), output_padding=extra)


def _pool(node: Node) -> list[Expr]:
    if any(node.proto.output[1:]):
        raise UnsupportedError("with an output of indices")
    kind, kernel, power = node.proto.op_type, node.attributes["kernel_shape"], node.attributes.get("p", 2)
    strides, dilations, spans = _geometry(node, kernel)
    pads, shape = _sliding_pads(node, strides, spans), node.shape(0)
    for axis, (stride, span, (before, after)) in enumerate(zip(strides, spans, pads, strict=True), 2):
        last = shape[axis] + before + after - span
        if node.attributes.get("ceil_mode"):  # but no window starts in the padding at the end
            last += min(stride - 1, span - after - 1) if isinstance(after, int) else 0
        shape[axis] = simplified(last // stride + 1)

    def pooled(x: te.Tensor, befores: list[Dim], afters: list[Dim], shape: list[Dim]) -> te.Tensor:
        def reduced(reduce: Any, value: Callable[[list[Expr]], Expr], fill: float, with_pads: bool) -> te.Tensor:
            def element(*i: Expr) -> Expr:
                taps, at, inside = [te.reduce_axis((0, count), "tap") for count in kernel], list(i), []
                for a, tap in enumerate(taps):
                    at[a + 2] = i[a + 2] * strides[a] + tap * dilations[a] - befores[a]
                    low, high = (-befores[a], afters[a]) if with_pads else (0, 0)
                    inside += [at[a + 2] >= low, at[a + 2] < x.shape[a + 2] + high]
                return reduce(tirx.if_then_else(tirx.all(*inside), value(at), tirx.const(fill, x.dtype)), taps)

            return te.compute(shape, element, "pooled")

        if kind == "MaxPool":
            return reduced(te.max, lambda at: x(*at), tirx.min_value(x.dtype).value, False)
        if kind == "LpPool":
            sums = reduced(te.sum, lambda at: math.prod([tirx.abs(x(*at))] * power), 0, False)
            return te.compute(shape, lambda *i: tirx.power(sums[i], 1 / power), "norm")
        sums = reduced(te.sum, lambda at: x(*at), 0, False)
        if not node.attributes.get("ceil_mode") and all(equals(amount, 0) for pair in pads for amount in pair):
            return te.compute(shape, lambda *i: sums[i] / math.prod(kernel), "mean")
        counts = reduced(te.sum, lambda _: tirx.const(1, x.dtype), 0, bool(node.attributes.get("count_include_pad")))
        return te.compute(shape, lambda *i: sums[i] / counts[i], "mean")

    return [node.graph.builder.emit_te(pooled, node.tensor(0), *map(list, zip(*pads, strict=True)), shape)]


CONVERTERS: dict[str, Callable[[Node], list[Expr]]] = {
    "AveragePool": _pool,
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "LpPool": _pool,
    "MaxPool": _pool,
    "Pad": _pad,
}
