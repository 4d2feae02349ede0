"""The activation functions that a cell may choose."""

from collections.abc import Callable
from typing import NamedTuple

from tvm import tirx
from tvm.ir import Expr

from tvm_rnn.ops.approximations import call


def real(value: float) -> Expr:
    return tirx.const(value, "float32")


def clamp(x: Expr, low: float, high: float) -> Expr:
    return tirx.min(tirx.max(x, real(low)), real(high))


def clip(x: Expr, limit: float | None) -> Expr:
    return x if limit is None else clamp(x, -limit, limit)


# Each one's formula of (x, alpha, beta), then the defaults of alpha and beta, which are ONNX's.
_FORMULAS: dict[str, tuple[Callable[[Expr, float, float], Expr], float, float]] = {
    "identity": (lambda x, a, b: x, 0, 0),
    "sigmoid": (lambda x, a, b: tirx.sigmoid(x), 0, 0),
    "tanh": (lambda x, a, b: tirx.tanh(x), 0, 0),
    "relu": (lambda x, a, b: tirx.max(x, real(0)), 0, 0),
    "clip": (lambda x, a, b: clamp(x, a, b), -1, 1),
    "affine": (lambda x, a, b: x * real(a) + real(b), 1, 0),
    "leaky_relu": (lambda x, a, b: tirx.Select(x < 0, x * real(a), x), 0.01, 0),
    "thresholded_relu": (lambda x, a, b: tirx.Select(x <= real(a), real(0), x), 1, 0),
    "scaled_tanh": (lambda x, a, b: tirx.tanh(x * real(b)) * real(a), 1, 1),
    "hard_sigmoid": (lambda x, a, b: clamp(x * real(a) + real(b), 0, 1), 0.2, 0.5),
    "elu": (lambda x, a, b: tirx.Select(x < 0, call("expm1", tirx.min(x, real(0))) * real(a), x), 1, 0),
    "softsign": (lambda x, a, b: x / (tirx.abs(x) + 1), 0, 0),
    "softplus": (lambda x, a, b: tirx.max(x, real(0)) + call("log1p", call("exp", -tirx.abs(x))), 0, 0),
}
NAMES = tuple(_FORMULAS)


class Activation(NamedTuple):
    name: str
    alpha: float | None = None
    beta: float | None = None

    def __call__(self, x: Expr) -> Expr:
        formula, alpha, beta = _FORMULAS[self.name]
        return formula(x, alpha if self.alpha is None else self.alpha, beta if self.beta is None else self.beta)


SIGMOID, TANH = Activation("sigmoid"), Activation("tanh")
