"""ONNX operators that reshape, slice and index. These take sizes with free dimensions, and never read out of bounds."""

import math
from collections.abc import Callable

import numpy as np
import onnx
from tvm import relax, te, tirx
from tvm.ir import Expr

from tvm_rnn import limits
from tvm_rnn.errors import mismatch
from tvm_rnn.frontends.onnx import folding
from tvm_rnn.frontends.onnx.node import Node, UnsupportedError
from tvm_rnn.graph import Dim, Graph, UnknownShapeError, shape_of, simplified

_OPSET = 18  # any that has the operators which `_positions` evaluates


def _is(size: Dim, value: int) -> bool:
    return isinstance(size, int) and size == value


def _reshape(node: Node) -> list[Expr]:
    old, new = node.shape(0), node.sizes(1)
    new = [
        old[axis] if _is(size, 0) and not node.attributes.get("allowzero") else size for axis, size in enumerate(new)
    ]
    known = [size for size in new if not _is(size, -1)]
    for size in list(known):  # cancel first, so that the quotient stays simple
        if same := [axis for axis, other in enumerate(old) if _is(simplified(other - size), 0)]:
            del old[same[0]], known[next(axis for axis, other in enumerate(known) if other is size)]
    rest = [simplified(math.prod(old) // math.prod(known)) if _is(size, -1) else size for size in new]
    return [node.graph.reshape(node.tensor(0), rest)]


def _squeeze(node: Node) -> list[Expr]:
    shape, axes = node.shape(0), node.sizes(1, "axes")
    if axes is None and not all(isinstance(size, int) for size in shape):
        raise UnknownShapeError("which axes it removes depends on a free dimension")
    removed = [axis for axis, size in enumerate(shape) if size == 1] if axes is None else [a % len(shape) for a in axes]
    return [node.graph.reshape(node.tensor(0), [size for axis, size in enumerate(shape) if axis not in removed])]


def _expand(node: Node) -> list[Expr]:
    old, new = node.shape(0), node.sizes(1)
    old, new = [1] * (len(new) - len(old)) + old, [1] * (len(old) - len(new)) + new
    kept = [1 if _is(a, 1) else a if _is(b, 1) else b for a, b in zip(old, new, strict=True)]
    shape = [a if _is(b, 1) else b for a, b in zip(old, new, strict=True)]
    return [relax.op.broadcast_to(node.graph.reshape(node.tensor(0), kept), shape)]


def _constant_of_shape(node: Node) -> list[Expr]:
    value = (
        onnx.numpy_helper.to_array(node.attributes["value"]) if "value" in node.attributes else np.zeros(1, np.float32)
    )
    return [relax.op.broadcast_to(relax.const(value.reshape(())), node.sizes(0))]


def _range(node: Node) -> list[Expr]:
    (start,), (end,), (step,) = map(node.sizes, range(3))
    return [relax.op.arange(start, end, step, "int64")]


def _slice(node: Node) -> list[Expr]:
    shape, starts, ends = node.shape(0), node.sizes(1), node.sizes(2)
    axes, steps = node.sizes(3) or range(len(starts)), node.sizes(4) or [1] * len(starts)
    ranges = {
        axis % len(shape): _range_of(*bounds, shape[axis])
        for axis, *bounds in zip(axes, starts, ends, steps, strict=True)
    }
    return [_take_ranges(node.graph, node.tensor(0), ranges)]


def _range_of(start: Dim, end: Dim, step: int, size: Dim) -> tuple[Dim, Dim, int]:
    """(first, count, step), clamped as in Python."""
    low, high = (0, size) if step > 0 else (-1, size - 1)

    def clamped(bound: Dim) -> Dim:
        if not isinstance(bound, int):
            return tirx.max(tirx.min(tirx.Select(bound < 0, bound + size, bound), high), low)
        if abs(bound) > limits.TENSOR_ELEMENTS:
            return high if bound > 0 else low
        return tirx.max(bound + size, low) if bound < 0 else 0 if bound == low else tirx.min(bound, high)

    first, last = simplified(clamped(start)), simplified(clamped(end))
    count = simplified((last - first + step - (1 if step > 0 else -1)) // step)
    return first, count if _is(simplified(count - size), 0) else simplified(tirx.max(count, 0)), step


def _take_ranges(graph: Graph, x: Expr, ranges: dict[int, tuple[Dim, Dim, int]]) -> Expr:
    whole = [ranges.get(axis, (0, size, 1)) for axis, size in enumerate(shape_of(x))]
    if all(
        step == 1 and _is(simplified(count - size), 0)
        for (_, count, step), size in zip(whole, shape_of(x), strict=True)
    ):
        return x

    def sliced(x: te.Tensor, firsts: list[Dim], counts: list[Dim]) -> te.Tensor:
        return te.compute(
            counts, lambda *i: x[tuple(a + b * r[2] for a, b, r in zip(firsts, i, whole, strict=True))], "slice"
        )

    return graph.builder.emit_te(sliced, x, [first for first, _, _ in whole], [count for _, count, _ in whole])


def _gather(node: Node) -> list[Expr]:
    shape, ids = node.shape(0), node.inputs[1]
    axis = node.attributes.get("axis", 0) % len(shape)
    size = shape[axis]
    if not (isinstance(ids, np.ndarray) and ids.dtype != object and isinstance(size, int)):
        return [
            relax.op.take(
                node.tensor(0), node.graph.checked(node.proto.input[1], "wrapped", node.tensor(1), size), axis
            )
        ]
    if (outside := ids[(ids < -size) | (ids >= size)]).size:
        raise mismatch(f"the indices of {node.label!r}", f"at least {-size} and below {size}", outside[0])
    ids = np.asarray(ids % size, np.int64)
    if ids.size and (np.diff(ids.ravel()) == 1).all():
        run = _take_ranges(node.graph, node.tensor(0), {axis: (int(ids.flat[0]), ids.size, 1)})
        return [node.graph.reshape(run, [*shape[:axis], *ids.shape, *shape[axis + 1 :]])]
    return [relax.op.take(node.tensor(0), relax.const(ids), axis)]


def _positions(node: Node, sources: tuple[int, ...]) -> np.ndarray:
    """Where each element of the result comes from, counting through the `sources` among the inputs."""
    if node.attributes.get("reduction", b"none") != b"none":
        raise UnsupportedError("with a reduction")
    inputs, start = [None, node.constant(1, "indices"), None][: len(node.inputs)], 0
    for source in sources:
        if not all(isinstance(size, int) for size in node.shape(source)):
            raise UnknownShapeError("it needs fixed sizes")
        inputs[source] = start + np.arange(math.prod(node.shape(source))).reshape(node.shape(source))
        start += inputs[source].size
    return folding.evaluate(node, inputs, _OPSET)[0]


def _flat(node: Node, position: int) -> Expr:
    return node.graph.reshape(node.tensor(position), [math.prod(node.shape(position))])


def _gather_anywhere(node: Node) -> list[Expr]:
    return [relax.op.take(_flat(node, 0), relax.const(_positions(node, (0,)).astype(np.int32)), 0)]


def _scatter(node: Node) -> list[Expr]:
    positions = _positions(node, (0, 2))
    updated = np.nonzero(positions >= positions.size)
    box = [slice(int(axis.min()), int(axis.max()) + 1) for axis in updated if axis.size]
    in_order = np.arange(math.prod(node.shape(2))) + positions.size
    if not box or not np.array_equal(positions[tuple(box)].ravel(), in_order):
        return [
            relax.op.take(relax.op.concat([_flat(node, 0), _flat(node, 2)]), relax.const(positions.astype(np.int32)), 0)
        ]

    # An assignment to a slice, which is how streaming models update their caches.
    def assigned(old: te.Tensor, new: te.Tensor) -> te.Tensor:
        def element(*i: Expr) -> Expr:
            inside = tirx.all(*(tirx.all(at >= part.start, at < part.stop) for at, part in zip(i, box, strict=True)))
            return tirx.if_then_else(
                inside, new[tuple(at - part.start for at, part in zip(i, box, strict=True))], old[i]
            )

        return te.compute(old.shape, element, "assigned")

    update = node.graph.reshape(node.tensor(2), [part.stop - part.start for part in box])
    return [node.graph.builder.emit_te(assigned, node.tensor(0), update)]


CONVERTERS: dict[str, Callable[[Node], list[Expr]]] = {
    "ConstantOfShape": _constant_of_shape,
    "Expand": _expand,
    "Gather": _gather,
    "GatherElements": _gather_anywhere,
    "GatherND": _gather_anywhere,
    "Range": _range,
    "Reshape": _reshape,
    "ScatterElements": _scatter,
    "ScatterND": _scatter,
    "Slice": _slice,
    "Squeeze": _squeeze,
}
