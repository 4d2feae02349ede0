"""ONNX operators whose positions come from the inputs' values. None reads out of bounds."""

import numpy as np
from tvm import relax, te, tirx
from tvm.ir import Expr

from tvm_rnn.frontends.onnx.node import Node, UnsupportedError
from tvm_rnn.frontends.onnx.sizes import assumed, at_least
from tvm_rnn.model.graph import Dim, shape_of

_MOST_PASSES = 32  # up to this k, TopK scans once for each result. Beyond it, it compares every pair.


def _at(i: tuple[Expr, ...], axis: int, position: Expr) -> tuple[Expr, ...]:
    return (*i[:axis], position, *i[axis + 1 :])


def _picked(x: te.Tensor, ids: te.Tensor, axis: int) -> te.Tensor:
    return te.compute(ids.shape, lambda *i: x[_at(i, axis, ids[i])], "picked")


def gather_elements(node: Node) -> list[Expr]:
    x, shape = node.tensor(0), node.shape(0)
    axis = node.attributes.get("axis", 0) % len(shape)
    for other, size in enumerate(node.shape(1)):
        x = x if other == axis else at_least(node.graph, x, other, size)
    ids = node.graph.checked(node.proto.input[1], "wrapped", node.tensor(1), shape[axis])
    return [node.graph.builder.emit_te(_picked, x, ids, axis)]


def gather_nd(node: Node) -> list[Expr]:
    graph, shape, (*rows, depth) = node.graph, node.shape(0), node.shape(1)
    batch = node.attributes.get("batch_dims", 0)
    if not 0 <= batch <= len(rows):
        raise ValueError(f"expected batch_dims from 0 to {len(rows)}, found {batch}")
    columns = []
    for column in range(depth):
        ids = graph.emit(relax.op.take(node.tensor(1), relax.const(np.int64(column)), len(rows)))
        columns.append(graph.checked(node.proto.input[1], "wrapped", ids, shape[batch + column]))

    def gathered(x: te.Tensor, *columns: te.Tensor) -> te.Tensor:
        def element(*i: Expr) -> Expr:
            return x(*i[:batch], *(column(*i[: len(rows)]) for column in columns), *i[len(rows) :])

        return te.compute([*columns[0].shape, *x.shape[batch + depth :]], element, "gathered")

    return [graph.builder.emit_te(gathered, assumed(graph, node.tensor(0), rows[:batch]), *columns)]


def scatter_elements(node: Node) -> list[Expr]:
    """Each element looks for the last update that names it."""
    if node.text("reduction", "none") != "none":
        raise UnsupportedError("with a reduction")
    graph, x, shape = node.graph, node.tensor(0), node.shape(0)
    axis = node.attributes.get("axis", 0) % len(shape)
    ids = graph.checked(node.proto.input[1], "wrapped", node.tensor(1), shape[axis])

    def scattered(x: te.Tensor, ids: te.Tensor, updates: te.Tensor) -> te.Tensor:
        j, none = te.reduce_axis((0, ids.shape[axis]), "j"), tirx.const(-1, "int64")

        def source(*i: Expr) -> Expr:
            inside = tirx.all(*(at < size for at, size in zip(_at(i, axis, j.var), ids.shape, strict=True)))
            named = tirx.if_then_else(inside, ids[_at(i, axis, j)], none)
            return te.max(tirx.Select(tirx.EQ(named, i[axis]), j.var, none), j)

        last = te.compute(x.shape, source, "last")
        return te.compute(x.shape, lambda *i: tirx.if_then_else(last[i] < 0, x[i], updates[_at(i, axis, last[i])]))

    return [graph.builder.emit_te(scattered, x, ids, assumed(graph, node.tensor(2), shape_of(ids)))]


def one_hot(node: Node) -> list[Expr]:
    depth, values = int(node.constant(1, "depths").item()), node.constant(2, "values")
    axis = node.attributes.get("axis", -1) % (len(node.shape(0)) + 1)
    off, on = (tirx.const(value, str(values.dtype)) for value in values.tolist())

    def encoded(ids: te.Tensor) -> te.Tensor:
        def element(*i: Expr) -> Expr:
            hot, at = ids(*i[:axis], *i[axis + 1 :]), i[axis].astype("int64")
            return tirx.Select(tirx.any(tirx.EQ(hot, at), tirx.EQ(hot + depth, at)), on, off)

        return te.compute([*ids.shape[:axis], depth, *ids.shape[axis:]], element, "one_hot")

    return [node.graph.builder.emit_te(encoded, node.cast(0, "int64"))]


def top_k(node: Node) -> list[Expr]:
    """Equal values come in the order of their positions."""
    (k,), axis = node.sizes(1), node.attributes.get("axis", -1) % len(node.shape(0))
    x, emit_te = at_least(node.graph, node.tensor(0), axis, k), node.graph.builder.emit_te
    keys = x if node.attributes.get("largest", 1) else node.graph.emit(relax.op.negative(x))
    if isinstance(k, int) and 0 < k <= _MOST_PASSES:
        found: list[Expr] = []
        for _ in range(k):
            found.append(emit_te(_next_largest, keys, axis, *found[-1:]))
        ids = node.graph.emit(relax.op.concat(found, axis))
    else:
        ids = emit_te(_by_rank, keys, axis, [k])
    return [emit_te(_picked, x, ids, axis), ids]


def _precedes(x: te.Tensor, i: tuple[Expr, ...], axis: int, a: Expr, b: Expr) -> Expr:
    first, second = x[_at(i, axis, a)], x[_at(i, axis, b)]
    return tirx.any(first > second, tirx.all(first >= second, a < b))


def _next_largest(x: te.Tensor, axis: int, previous: te.Tensor | None = None) -> te.Tensor:
    shape, size = _at(tuple(x.shape), axis, 1), x.shape[axis]
    j, m = te.reduce_axis((0, size), "j"), te.reduce_axis((0, size), "m")

    def remaining(i: tuple[Expr, ...], at: Expr) -> Expr:
        return at >= 0 if previous is None else _precedes(x, i, axis, previous[i], at)

    def value(*i: Expr) -> Expr:
        return te.max(tirx.if_then_else(remaining(i, j.var), x[_at(i, axis, j)], tirx.min_value(x.dtype)), j)

    def position(*i: Expr) -> Expr:
        # The reduction starts from the lowest finite number, so `best` may lie above every value that remains.
        lowest = best[i] <= tirx.min_value(x.dtype)
        is_best = tirx.all(remaining(i, m.var), tirx.any(x[_at(i, axis, m)] >= best[i], lowest))
        return te.min(tirx.if_then_else(is_best, m.var, size - 1), m)

    best = te.compute(shape, value, "best")
    return te.compute(shape, position, "position")


def _by_rank(x: te.Tensor, axis: int, k: list[Dim]) -> te.Tensor:
    j, m = (te.reduce_axis((0, x.shape[axis]), name) for name in "jm")
    ranks = te.compute(x.shape, lambda *i: te.sum(_precedes(x, i, axis, j.var, i[axis]).astype("int64"), j), "ranks")

    def position(*i: Expr) -> Expr:
        return te.max(tirx.if_then_else(tirx.EQ(ranks[_at(i, axis, m)], i[axis]), m.var, tirx.const(0, "int64")), m)

    return te.compute(_at(tuple(x.shape), axis, k[0]), position, "position")
