"""Exporters divide sizes as real numbers and then round them. This follows such sums as exact fractions."""

import math
from fractions import Fraction

from tvm_rnn.model.tensor import Tensor
from tvm_rnn.ops.elementwise import Map

FINEST = 256  # the largest denominator of a constant that is taken to be exact
_MOST_STEPS, _MOST_SIZES = 8, 8


def rounded(x: Tensor, division: str) -> Tensor | None:
    """As int64, by `floor_divide` or `divide`, if `x` is such a fraction."""
    ratio = _ratio(x, _MOST_STEPS) if x.known is None else None
    return None if ratio is None else x.graph.map(division, *ratio)


def _ratio(x: Tensor, steps: int) -> tuple[Tensor, int] | None:
    graph, node = x.graph, x.node
    if x.array is not None:
        if x.array.size > _MOST_SIZES or not (abs(x.array) < 2**24).all():
            return None
        below = math.lcm(*(Fraction(float(value)).denominator for value in x.array.flat))
        return (graph.constant(x.array.astype("float64") * below, "int64"), below) if below <= FINEST else None
    if x.known is not None:
        return graph.cast(x, "int64"), 1
    if not (steps and node and isinstance(node.op, Map)):
        return None
    parts = [part for operand in node.operands if (part := _ratio(operand, steps - 1))]
    match node.op.function, parts if len(parts) == len(node.operands) else None:
        case "cast", [part] if x.dtype.startswith("float"):
            return part
        case "negative", [(a, b)]:
            return -a, b
        case "add" | "subtract", [(a, b), (c, d)]:
            return graph.map(node.op.function, a * d, c * b), b * d
        case "multiply", [(a, b), (c, d)]:
            return a * c, b * d
        case "divide", [(a, b), (c, d)] if c.array is not None and c.array.size == 1 and (divisor := c.array.item()):
            return a * (c * 0 + (d if divisor > 0 else -d)), b * abs(divisor)
    return None
