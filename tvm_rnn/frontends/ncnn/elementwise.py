"""ncnn's activations and arithmetic."""

from collections.abc import Callable
from functools import reduce

from tvm import relax, te, tirx
from tvm.ir import Expr

from tvm_rnn.errors import mismatch
from tvm_rnn.frontends.ncnn.param import Layer
from tvm_rnn.model.graph import Dim, Graph, UnknownShapeError, shape_of, simplified
from tvm_rnn.ops.activations import SIGMOID, TANH, Activation, real

Formula = Callable[[Expr], Expr] | Activation
_LARGEST = 3.4028234e38


def _gated(gate: Formula) -> Formula:
    return lambda x: x * gate(x)


def _relu(slope: float) -> Formula:
    return Activation("leaky_relu", slope) if slope else Activation("relu")


def _gelu(layer: Layer) -> Formula:
    if layer.integer(0):
        return _gated(lambda x: (tirx.tanh((x + x * x * x * 0.044715) * 0.79788452) + 1) * 0.5)
    return _gated(lambda x: (tirx.erf(x * 0.70710678) + 1) * 0.5)


def _selu(layer: Layer) -> Formula:
    return lambda x: Activation("elu", layer.real(0, 1.67326324))(x) * layer.real(1, 1.050700987)


def _mish(x: Expr) -> Expr:
    """x * tanh(softplus(x)) with one exponential. The factor has reached 1 long before the bound."""
    e = tirx.exp(tirx.min(x, real(20)))
    return x * (e * (e + 2) / (e * (e + 2) + 2))


UNARY: dict[int, Formula] = {
    0: tirx.abs,
    1: lambda x: -x,
    2: tirx.floor,
    3: tirx.ceil,
    4: lambda x: x * x,
    5: tirx.sqrt,
    6: lambda x: 1 / tirx.sqrt(x),
    7: tirx.exp,
    8: tirx.log,
    9: tirx.sin,
    10: tirx.cos,
    14: tirx.atan,
    15: lambda x: 1 / x,
    16: tirx.tanh,
}

# Each layer of one input, as a function from its parameters to its formula.
FORMULAS: dict[str, Callable[[Layer], Formula]] = {
    "AbsVal": lambda layer: tirx.abs,
    "Clip": lambda layer: Activation("clip", layer.real(0, -_LARGEST), layer.real(1, _LARGEST)),
    "Dropout": lambda layer: lambda x: x * layer.real(0, 1),
    "ELU": lambda layer: Activation("elu", layer.real(0, 0.1)),
    "GELU": _gelu,
    "HardSigmoid": lambda layer: Activation("hard_sigmoid", layer.real(0, 0.2), layer.real(1, 0.5)),
    "HardSwish": lambda layer: _gated(FORMULAS["HardSigmoid"](layer)),
    "Mish": lambda layer: _mish,
    "ReLU": lambda layer: _relu(layer.real(0)),
    "SELU": _selu,
    "Sigmoid": lambda layer: SIGMOID,
    "Softplus": lambda layer: Activation("softplus"),
    "Swish": lambda layer: _gated(SIGMOID),
    "TanH": lambda layer: TANH,
    "UnaryOp": lambda layer: UNARY[layer.integer(0)],
}

# InnerProduct's activations by their code: the number of arguments, and the formula that those give.
_FUSED: list[tuple[int, Callable[..., Formula]]] = [
    (0, lambda: Activation("identity")),
    (0, lambda: _relu(0)),
    (1, _relu),
    (2, lambda low, high: Activation("clip", low, high)),
    (0, lambda: SIGMOID),
    (0, lambda: _mish),
    (2, lambda alpha, beta: _gated(Activation("hard_sigmoid", alpha, beta))),
]

BINARY = {
    0: relax.op.add,
    1: relax.op.subtract,
    2: relax.op.multiply,
    3: relax.op.divide,
    4: relax.op.maximum,
    5: relax.op.minimum,
    6: relax.op.power,
}
SWAPPED = {7: 1, 8: 3, 9: 6}  # the same operations with their operands exchanged


def apply(graph: Graph, formula: Formula, x: Expr) -> Expr:
    return graph.builder.emit_te(lambda x: te.compute(x.shape, lambda *i: formula(x[i]), "activation"), x)


def fused_activation(graph: Graph, layer: Layer, x: Expr) -> Expr:
    code, arguments = layer.integer(9, high=len(_FUSED) - 1), layer.array(10, float)
    count, formula = _FUSED[code]
    if len(arguments) < count:
        raise layer.wrong(10, f"{count} number(s)")
    return apply(graph, formula(*arguments[:count]), x) if code else x


def prelu(graph: Graph, layer: Layer, x: Expr) -> Expr:
    slopes, shape = layer.arrays["slope"], shape_of(x)
    if len(slopes) > 1:
        x = conformed(graph, layer, x, [len(slopes), *shape[1:]])
    zero, slope = relax.const(0.0), relax.const(slopes.reshape(-1, *[1] * (len(shape) - 1)))
    return relax.op.where(relax.op.less(x, zero), x * slope, x)


def binary(graph: Graph, layer: Layer, *operands: Expr) -> Expr:
    if len(operands) != (1 if layer.integer(1) else 2):
        raise mismatch(f"the inputs of {layer}", "one with a scalar, or else two", len(operands))
    a, b = (operands[0], relax.const(layer.real(2))) if layer.integer(1) else _broadcastable(graph, layer, *operands)
    code = layer.integer(0)
    return BINARY[SWAPPED[code]](b, a) if code in SWAPPED else BINARY[code](a, b)


def eltwise(graph: Graph, layer: Layer, *operands: Expr) -> Expr:
    terms = [conformed(graph, layer, operand, shape_of(operands[0])) for operand in operands]
    code, factors = layer.integer(0, high=2), layer.array(1, float)
    if code == 1 and factors:
        if len(factors) != len(terms):
            raise layer.wrong(1, f"{len(terms)} numbers")
        terms = [term * relax.const(float(factor)) for term, factor in zip(terms, factors, strict=True)]
    return reduce((relax.op.multiply, relax.op.add, relax.op.maximum)[code], terms)


def conformed(graph: Graph, layer: Layer, x: Expr, shape: list[Dim]) -> Expr:
    """`x`, which must have this shape. Free sizes are compared on every call."""
    found = shape_of(x)
    if len(found) != len(shape) or any(
        isinstance(a, int) and isinstance(b, int) and a != b for a, b in zip(found, shape, strict=True)
    ):
        raise mismatch(f"the shape of an input of {layer}", shape, found)
    return graph.reshape(x, shape)


def _broadcastable(graph: Graph, layer: Layer, a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """ncnn aligns a lower rank with the outer axes, unless it is a vector whose length is not the outermost size."""
    if a.ty.ndim < b.ty.ndim:
        return _broadcastable(graph, layer, b, a)[::-1]
    outer, shape = shape_of(a), shape_of(b)
    ones = [1] * (len(outer) - len(shape))
    inner = False
    if ones and len(shape) == 1 and not is_one(shape[0]):
        if not isinstance(difference := simplified(outer[0] - shape[0]), int):
            raise UnknownShapeError
        inner = difference != 0
    shape = ones + shape if inner else shape + ones
    b = graph.reshape(b, shape)
    return a, conformed(
        graph, layer, b, [n if is_one(n) or is_one(m) else m for m, n in zip(outer, shape, strict=True)]
    )


def is_one(size: Dim) -> bool:
    return isinstance(size, int) and size == 1
