"""ONNX operators that reshape, slice and index. These take sizes with free dimensions, and never read out of bounds."""

import math
from collections.abc import Callable

import numpy as np
import onnx
from tvm import relax, te, tirx
from tvm.ir import Expr

from tvm_rnn import limits
from tvm_rnn.errors import mismatch
from tvm_rnn.frontends.common import divisible
from tvm_rnn.frontends.onnx import folding, indexing
from tvm_rnn.frontends.onnx.node import Node, UnsupportedError
from tvm_rnn.frontends.onnx.sizes import assumed, broadcast
from tvm_rnn.model.graph import Dim, Graph, UnknownShapeError, equals, shape_of, simplified

_OPSET = 18  # any that has the operators which `_positions` evaluates


def _reshape(node: Node) -> list[Expr]:
    old, new = node.shape(0), node.sizes(1)
    new = [
        old[axis] if equals(size, 0) and not node.attributes.get("allowzero") else size for axis, size in enumerate(new)
    ]
    known = [size for size in new if not equals(size, -1)]
    for size in list(known):  # cancel first, so that the quotient stays simple
        if same := [axis for axis, other in enumerate(old) if equals(other, size)]:
            del old[same[0]], known[next(axis for axis, other in enumerate(known) if other is size)]
    rest = [simplified(math.prod(old) // math.prod(known)) if equals(size, -1) else size for size in new]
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
    x, (old, new) = node.graph.reshape(node.tensor(0), old), broadcast([old, new])
    shape = [a if equals(b, 1) else b for a, b in zip(old, new, strict=True)]
    return [relax.op.broadcast_to(assumed(node.graph, x, old), shape)]


def _tile(node: Node) -> list[Expr]:
    pairs = list(zip(node.sizes(1), node.shape(0), strict=True))
    spaced = node.graph.reshape(node.tensor(0), [n for _, size in pairs for n in (1, size)])
    repeated = node.graph.emit(relax.op.broadcast_to(spaced, [n for pair in pairs for n in pair]))
    return [node.graph.reshape(repeated, [simplified(count * size) for count, size in pairs])]


def _flatten(node: Node) -> list[Expr]:
    shape, axis = node.shape(0), node.attributes.get("axis", 1)
    return [node.graph.reshape(node.tensor(0), [simplified(math.prod(part)) for part in (shape[:axis], shape[axis:])])]


def _split(node: Node) -> list[Expr]:
    shape, count = node.shape(0), len(node.proto.output)
    axis = node.attributes.get("axis", 0) % len(shape)
    most = simplified((shape[axis] + count - 1) // count)
    sizes = node.sizes(1, "split") or [*[most] * (count - 1), simplified(shape[axis] - most * (count - 1))]
    x = assumed(node.graph, divisible(node.graph, node.tensor(0), axis, sizes), [*shape[:axis], sum(sizes)])
    return [_take_ranges(node.graph, x, {axis: (simplified(sum(sizes[:n])), size, 1)}) for n, size in enumerate(sizes)]


def _constant_of_shape(node: Node) -> list[Expr]:
    value = (
        onnx.numpy_helper.to_array(node.attributes["value"]) if "value" in node.attributes else np.zeros(1, np.float32)
    )
    return [relax.op.broadcast_to(relax.const(value.reshape(())), node.sizes(0))]


def _range(node: Node) -> list[Expr]:
    (start,), (end,), (step,) = map(node.sizes, range(3))
    count = simplified(tirx.max(-((start - end) // step), 0))

    def counted(first: list[Dim], shape: list[Dim]) -> te.Tensor:
        return te.compute(shape, lambda i: first[0] + i.astype("int64") * step, "range")

    return [node.graph.builder.emit_te(counted, [start], [count])]


def _slice(node: Node) -> list[Expr]:
    shape, starts, ends = node.shape(0), node.sizes(1), node.sizes(2)
    axes, steps = node.sizes(3) or range(len(starts)), node.sizes(4) or [1] * len(starts)
    ranges = {
        axis % len(shape): _range_of(start, end, step, shape[axis])
        for axis, start, end, step in zip(axes, starts, ends, steps, strict=True)
    }
    return [_take_ranges(node.graph, node.tensor(0), ranges)]


def _range_of(start: Dim, end: Dim, step: int, size: Dim) -> tuple[Dim, Dim, int]:
    """(first, count, step), clamped as in Python."""
    step = max(-limits.TENSOR_ELEMENTS, min(step, limits.TENSOR_ELEMENTS))  # so that the count cannot overflow
    low, high = (0, size) if step > 0 else (-1, size - 1)

    def clamped(bound: Dim) -> Dim:
        if not isinstance(bound, int):
            return tirx.max(tirx.min(tirx.Select(bound < 0, bound + size, bound), high), low)
        if abs(bound) > limits.TENSOR_ELEMENTS:
            return high if bound > 0 else low
        return tirx.max(bound + size, low) if bound < 0 else 0 if bound == low else tirx.min(bound, high)

    first, last = simplified(clamped(start)), simplified(clamped(end))
    count = simplified((last - first + step - (1 if step > 0 else -1)) // step)
    return first, count if equals(count, size) else simplified(tirx.max(count, 0)), step


def _take_ranges(graph: Graph, x: Expr, ranges: dict[int, tuple[Dim, Dim, int]]) -> Expr:
    whole = [ranges.get(axis, (0, size, 1)) for axis, size in enumerate(shape_of(x))]
    if all(step == 1 and equals(count, size) for (_, count, step), size in zip(whole, shape_of(x), strict=True)):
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
    _check_indices(node, ids, size)
    ids = np.asarray(ids % size, np.int64)
    if ids.size and (np.diff(ids.ravel()) == 1).all():
        run = _take_ranges(node.graph, node.tensor(0), {axis: (int(ids.flat[0]), ids.size, 1)})
        return [node.graph.reshape(run, [*shape[:axis], *ids.shape, *shape[axis + 1 :]])]
    return [relax.op.take(node.tensor(0), relax.const(ids), axis)]


def _check_indices(node: Node, ids: np.ndarray, size: int) -> None:
    if (outside := ids[(ids < -size) | (ids >= size)]).size:
        raise mismatch(f"the indices of {node.label!r}", f"at least {-size} and below {size}", outside[0])


def _positions(node: Node, sources: tuple[int, ...]) -> np.ndarray:
    """Where each element of the result comes from, counting through the `sources` among the inputs."""
    if node.attributes.get("reduction", b"none") != b"none":
        raise UnsupportedError("with a reduction")
    if not all(isinstance(size, int) for source in sources for size in node.shape(source)):
        raise UnknownShapeError("it needs fixed sizes")
    inputs, start = [None, node.constant(1, "indices"), None][: len(node.inputs)], 0
    if node.proto.op_type.endswith("Elements"):  # the evaluator may wrap these round
        _check_indices(node, node.inputs[1], node.shape(0)[node.attributes.get("axis", 0)])
    for source in sources:
        inputs[source] = start + np.arange(math.prod(node.shape(source))).reshape(node.shape(source))
        start += math.prod(node.shape(source))
    return folding.evaluate(node, inputs, _OPSET)[0]


def _flat(node: Node, position: int) -> Expr:
    return node.graph.reshape(node.tensor(position), [math.prod(node.shape(position))])


def _is_fixed(node: Node) -> bool:
    """Whether every position is known while building."""
    ids, sizes = node.inputs[1], [size for position in range(len(node.inputs)) for size in node.shape(position)]
    return isinstance(ids, np.ndarray) and ids.dtype != object and all(isinstance(size, int) for size in sizes)


def _gather_anywhere(node: Node) -> list[Expr]:
    if not _is_fixed(node):
        return indexing.gather_nd(node) if node.proto.op_type == "GatherND" else indexing.gather_elements(node)
    return [relax.op.take(_flat(node, 0), relax.const(_positions(node, (0,)).astype(np.int32)), 0)]


def _scatter(node: Node) -> list[Expr]:
    if node.proto.op_type == "ScatterElements" and not _is_fixed(node):
        return indexing.scatter_elements(node)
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
    "Flatten": _flatten,
    "Gather": _gather,
    "GatherElements": _gather_anywhere,
    "GatherND": _gather_anywhere,
    "Range": _range,
    "Reshape": _reshape,
    "ScatterElements": _scatter,
    "ScatterND": _scatter,
    "Slice": _slice,
    "Split": _split,
    "Squeeze": _squeeze,
    "Tile": _tile,
}
