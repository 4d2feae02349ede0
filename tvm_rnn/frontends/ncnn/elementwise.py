"""ncnn's activations and arithmetic."""

from collections.abc import Callable
from functools import partial, reduce

from tvm_rnn.errors import mismatch
from tvm_rnn.frontends.ncnn.param import Layer
from tvm_rnn.model import arithmetic, shaping
from tvm_rnn.model.refusals import FreeSizeError
from tvm_rnn.model.sizes import is_equal, text
from tvm_rnn.model.tensor import Tensor
from tvm_rnn.ops.base import is_one

_LARGEST = 3.4028234e38

UNARY: dict[int, Callable[[Tensor], Tensor]] = {
    **{
        code: arithmetic.unary(name)
        for code, name in {0: "abs", 1: "negative", 2: "floor", 5: "sqrt", 7: "exp"}.items()
    },
    **{code: arithmetic.unary(name) for code, name in {8: "log", 9: "sin", 10: "cos", 14: "atan", 16: "tanh"}.items()},
    3: arithmetic.ceil,
    4: lambda x: x * x,
    6: arithmetic.rsqrt,
    15: lambda x: 1 / x,
}
# The layers of one input.
FORMULAS: dict[str, Callable[[Layer, Tensor], Tensor]] = {
    "AbsVal": lambda layer, x: arithmetic.absolute(x),
    "Clip": lambda layer, x: arithmetic.clip(x, layer.real(0, -_LARGEST), layer.real(1, _LARGEST)),
    "Dropout": lambda layer, x: x * layer.real(0, 1),
    "ELU": lambda layer, x: arithmetic.elu(x, layer.real(0, 0.1)),
    "GELU": lambda layer, x: arithmetic.gelu(x, bool(layer.integer(0))),
    "HardSigmoid": lambda layer, x: arithmetic.hard_sigmoid(x, layer.real(0, 0.2), layer.real(1, 0.5)),
    "HardSwish": lambda layer, x: arithmetic.hard_swish(x, layer.real(0, 0.2), layer.real(1, 0.5)),
    "Mish": lambda layer, x: arithmetic.mish(x),
    "ReLU": lambda layer, x: arithmetic.leaky_relu(x, layer.real(0)) if layer.real(0) else arithmetic.relu(x),
    "SELU": lambda layer, x: arithmetic.elu(x, layer.real(0, 1.67326324), layer.real(1, 1.050700987)),
    "Sigmoid": lambda layer, x: arithmetic.sigmoid(x),
    "Softplus": lambda layer, x: arithmetic.softplus(x),
    "Swish": lambda layer, x: arithmetic.swish(x),
    "TanH": lambda layer, x: arithmetic.tanh(x),
    "UnaryOp": lambda layer, x: UNARY[layer.integer(0)](x),
}
# The activations within other layers by their code, each with its number of arguments.
_FUSED: list[tuple[int, Callable[..., Tensor]]] = [
    (0, lambda x: x),
    (0, arithmetic.relu),
    (1, arithmetic.leaky_relu),
    (2, arithmetic.clip),
    (0, arithmetic.sigmoid),
    (0, arithmetic.mish),
    (2, arithmetic.hard_swish),
]
BINARY = dict(enumerate(("add", "subtract", "multiply", "divide", "maximum", "minimum", "power")))
SWAPPED = {7: 1, 8: 3, 9: 6}  # the same operations with their operands exchanged


def fused_activation(layer: Layer, x: Tensor) -> Tensor:
    (count, activation), arguments = _FUSED[layer.integer(9, high=len(_FUSED) - 1)], layer.array(10, float)
    if len(arguments) < count:
        raise layer.wrong(10, f"{count} number(s)")
    return activation(x, *arguments[:count])


def prelu(layer: Layer, x: Tensor) -> Tensor:
    return arithmetic.leaky_relu(x, shaping.along(x.graph.constant(layer.arrays["slope"]), 0, x.ndim))


def binary(layer: Layer, *operands: Tensor) -> Tensor:
    if len(operands) != (1 if layer.integer(1) else 2):
        raise mismatch(f"the inputs of {layer}", "one with a scalar, or else two", len(operands))
    a, b = (operands[0], layer.real(2)) if layer.integer(1) else _aligned(*operands)
    code, graph = layer.integer(0), operands[0].graph
    return graph.map(BINARY[SWAPPED[code]], b, a) if code in SWAPPED else graph.map(BINARY[code], a, b)


def eltwise(layer: Layer, *operands: Tensor) -> Tensor:
    terms = [shaping.conform(operand, operands[0].shape) for operand in operands]
    code, factors = layer.integer(0, high=2), layer.array(1, float)
    if code == 1 and factors:
        if len(factors) != len(terms):
            raise layer.wrong(1, f"{len(terms)} numbers")
        terms = [term * factor for term, factor in zip(terms, factors, strict=True)]
    return reduce(partial(terms[0].graph.map, ("multiply", "add", "maximum")[code]), terms)


def _aligned(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """ncnn aligns a lower rank with the outer axes, unless it is a vector whose length is not the outermost size."""
    if a.ndim < b.ndim:
        return _aligned(b, a)[::-1]
    if a.ndim > b.ndim == 1 and not is_one(b.shape[0]):
        is_outer = a.graph.facts.settled(is_equal(a.shape[0], b.shape[0]))
        if not isinstance(is_outer, bool):
            raise FreeSizeError(f"how it broadcasts depends on whether {text(a.shape[0])} is {text(b.shape[0])}")
        if not is_outer:
            return a, b
    return a, shaping.unsqueeze(b, range(b.ndim, a.ndim))
