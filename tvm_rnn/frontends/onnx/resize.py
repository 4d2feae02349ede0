"""ONNX's Resize, one axis at a time."""

from collections.abc import Callable
from fractions import Fraction

import numpy as np
from tvm import te, tirx
from tvm.ir import Expr

from tvm_rnn.frontends.onnx.node import Node, UnsupportedError
from tvm_rnn.frontends.onnx.sizes import at_least
from tvm_rnn.model.graph import Dim, UnknownShapeError, equals, simplified
from tvm_rnn.ops.activations import real

# Where a position of the result lies in the input, from the scale and the old and new sizes.
_COORDINATES: dict[str, Callable[[Expr, Expr, Expr, Expr], Expr]] = {
    "align_corners": lambda at, scale, old, new: at * (old - 1) / tirx.max(new - 1, real(1)),
    "asymmetric": lambda at, scale, old, new: at / scale,
    "half_pixel": lambda at, scale, old, new: (at + 0.5) / scale - 0.5,
    "pytorch_half_pixel": lambda at, scale, old, new: tirx.Select(new > 1, (at + 0.5) / scale - 0.5, real(0)),
    "tf_half_pixel_for_nn": lambda at, scale, old, new: (at + 0.5) / scale,
}
# Whether to take the later neighbour, from the distance to the earlier one.
_ROUNDINGS: dict[str, Callable[[Expr], Expr]] = {
    "ceil": lambda distance: distance > 0,
    "floor": lambda distance: distance >= 1,
    "round_prefer_ceil": lambda distance: distance >= 0.5,
    "round_prefer_floor": lambda distance: distance > 0.5,
}
_FINEST_EXACT_SCALE = 256


def convert(node: Node) -> list[Expr]:
    for name, default, supported in (
        ("mode", "nearest", ["nearest", "linear"]),
        ("coordinate_transformation_mode", "half_pixel", list(_COORDINATES)),
        ("keep_aspect_ratio_policy", "stretch", ["stretch"]),
    ):
        if node.text(name, default) not in supported:
            raise UnsupportedError(f"with {name} {node.text(name, default)}")
    if node.attributes.get("antialias"):
        raise UnsupportedError("with antialias")
    x, shape, sizes = node.tensor(0), node.shape(0), node.sizes(3)
    for position, axis in enumerate(node.attributes.get("axes", range(len(shape)))):
        scale = None if sizes else float(node.constant(2, "scales")[position])
        size = sizes[position] if scale is None else _scaled(shape[axis], scale)
        if not equals(size, shape[axis]) or scale not in (None, 1):
            x = _resized(node, x, axis % len(shape), size, scale)
    return [x]


def _scaled(size: Dim, scale: float) -> Dim:
    if isinstance(size, int):
        return int(np.float32(size) * np.float32(scale))
    if (ratio := Fraction(scale)).denominator > _FINEST_EXACT_SCALE:
        raise UnknownShapeError(f"a scale of {scale:g} needs a fixed size")
    return simplified(size * ratio.numerator // ratio.denominator)


def _resized(node: Node, x: Expr, axis: int, size: Dim, scale: float | None) -> Expr:
    coordinate = _COORDINATES[node.text("coordinate_transformation_mode", "half_pixel")]

    def resized(x: te.Tensor, sizes: list[Dim]) -> te.Tensor:
        shape = [*x.shape[:axis], *sizes, *x.shape[axis + 1 :]]

        def element(*i: Expr) -> Expr:
            old, new = (tirx.Cast("float32", n) for n in (x.shape[axis], shape[axis]))
            at = coordinate(tirx.Cast("float32", i[axis]), new / old if scale is None else real(scale), old, new)
            first = tirx.Cast("int64", at := tirx.max(at, real(0)))
            distance = at - tirx.Cast("float32", first)
            a, b = (x(*i[:axis], tirx.min(n, x.shape[axis] - 1), *i[axis + 1 :]) for n in (first, first + 1))
            if node.text("mode", "nearest") == "linear":
                return a * (1 - distance) + b * distance
            return tirx.if_then_else(_ROUNDINGS[node.text("nearest_mode", "round_prefer_floor")](distance), b, a)

        return te.compute(shape, element, "resized")

    size = tirx.const(size, "int64") if isinstance(size, int) else size
    return node.graph.builder.emit_te(resized, at_least(node.graph, x, axis, 1), [size])
