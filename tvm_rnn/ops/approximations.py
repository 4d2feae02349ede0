"""float32 mathematics without the C library, in operations that every vector unit has.

TVM turns tanh, exp and their kin into scalar calls to libm. These stand in for them once loops are
vectorised, so each takes a scalar or a vector. All of them return NaN for NaN.
"""

import math
from collections.abc import Callable, Sequence

from tvm import tirx
from tvm.ir import Expr

# tanh(x) = x P(x²) / Q(x²), a minimax fit of the relative error on [0, 7.9].
_TANH_P = (1.0, 0.13452858, 0.0035816429, 2.2066935e-05, 1.5489624e-08)
_TANH_Q = (1.0, 0.4678619, 0.026202338, 0.00034279836, 8.6237145e-07)
# Here the fit first rounds to 1. Stopping at it keeps |tanh| <= 1, and lets a saturated gate be exactly 0 or 1.
_TANH_LIMIT = 8.073825

# Adding this leaves a float's nearest integer in the low bits of the sum.
ROUNDER = 1.5 * 2**23


def _type(x: Expr, element: str) -> str:
    lanes = x.ty.dtype.lanes
    return element if lanes == 1 else f"{element}x{lanes}"


def _like(x: Expr, value: float) -> Expr:
    lanes, scalar = x.ty.dtype.lanes, tirx.const(value, "float32")
    return scalar if lanes == 1 else tirx.Broadcast(scalar, lanes)


def _bits(x: Expr) -> Expr:
    return tirx.reinterpret(_type(x, "int32"), x)


def _from_bits(bits: Expr) -> Expr:
    return tirx.reinterpret(_type(bits, "float32"), bits)


def let(value: Expr, body: Callable[[Expr], Expr]) -> Expr:
    """Names a value, so that nested functions grow the expression linearly."""
    name = tirx.Var("value", value.ty)
    return tirx.Let(name, value, body(name))


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    total = _like(x, coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = total * x + _like(x, coefficient)
    return total


def maximum(x: Expr, bound: Expr) -> Expr:
    """Unlike TVM's own, keeps a NaN in x. It is still one instruction when the bound is a constant."""
    return let(x, lambda x: let(bound, lambda bound: tirx.Select(x < bound, bound, x)))


def minimum(x: Expr, bound: Expr) -> Expr:
    return let(x, lambda x: let(bound, lambda bound: tirx.Select(x > bound, bound, x)))


def _clamp(x: Expr, low: float, high: float) -> Expr:
    return minimum(maximum(x, _like(x, low)), _like(x, high))


def _scaled_tanh(x: Expr, scale: float) -> Expr:
    """scale * tanh(scale * x). A power of two folds into the coefficients exactly."""
    above = [c * scale ** (2 * i + 2) for i, c in enumerate(_TANH_P)]
    below = [c * scale ** (2 * i) for i, c in enumerate(_TANH_Q)]
    clamped = _clamp(x, -_TANH_LIMIT / scale, _TANH_LIMIT / scale)
    return let(
        clamped, lambda x: let(x * x, lambda square: x * _polynomial(square, above) / _polynomial(square, below))
    )


def tanh(x: Expr) -> Expr:
    return _scaled_tanh(x, 1)


def sigmoid(x: Expr) -> Expr:
    return _scaled_tanh(x, 0.5) + 0.5


def exp(x: Expr) -> Expr:
    """2^n e^r, where r = x - n log 2 is small."""

    def evaluate(x: Expr, shifted: Expr) -> Expr:
        n = shifted - ROUNDER
        rest = n * 2.12194440e-4 + (n * -0.693359375 + x)  # log 2 in two parts, the first exact in float32
        series = let(rest, lambda r: _polynomial(r, [1 / math.factorial(i) for i in range(8)]))
        whole = _bits(shifted) - _bits(_like(x, ROUNDER))
        half = whole >> 1  # two factors, so that the result overflows and underflows as it should
        return series * _from_bits((half + 127) << 23) * _from_bits((whole - half + 127) << 23)

    return let(_clamp(x, -104, 89), lambda x: let(x * math.log2(math.e) + ROUNDER, lambda s: evaluate(x, s)))


def log(x: Expr) -> Expr:
    """n log 2 + 2 atanh((m - 1) / (m + 1)), where x = 2^n m and m is near 1."""

    def evaluate(x: Expr, n: Expr) -> Expr:
        m = _from_bits(_bits(x) - (n << 23))
        series = let((m - 1) / (m + 1), lambda s: s * _polynomial(s * s, [2 / i for i in (1, 3, 5, 7, 9)]))
        finite = tirx.Select(x < _like(x, math.inf), n.astype(_type(x, "float32")) * math.log(2) + series, x)
        return tirx.Select(x > 0, finite, tirx.Select(x >= 0, _like(x, -math.inf), _like(x, math.nan)))

    return let(x, lambda x: let((_bits(x) - _bits(_like(x, math.sqrt(0.5)))) >> 23, lambda n: evaluate(x, n)))


def power(x: Expr, y: Expr) -> Expr:
    exponent = y.value if isinstance(y, tirx.Broadcast) else y
    if isinstance(exponent, tirx.FloatImm) and exponent.value in (1, 2, 3, 4):
        return let(x, lambda x: math.prod([x] * (int(exponent.value) - 1), start=x))
    if isinstance(exponent, tirx.FloatImm) and exponent.value == 0.5:
        return tirx.sqrt(x)

    def evaluate(x: Expr, y: Expr, size: Expr) -> Expr:
        signed = tirx.Select(tirx.floor(y * 0.5) < y * 0.5, -size, size)
        negative = tirx.Select(tirx.floor(y) < y, _like(x, math.nan), signed)
        return tirx.Select(tirx.abs(y) <= 0, _like(x, 1), tirx.Select(x < 0, negative, size))

    return let(x, lambda x: let(y, lambda y: let(exp(y * log(tirx.abs(x))), lambda size: evaluate(x, y, size))))


def erf(x: Expr) -> Expr:
    """Abramowitz and Stegun's formula 7.1.26."""

    def evaluate(x: Expr, t: Expr) -> Expr:
        tail = _polynomial(t, [0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429]) * exp(-x * x)
        return let(_like(x, 1) - tail, lambda size: tirx.Select(x < 0, -size, size))

    return let(x, lambda x: let(_like(x, 1) / (tirx.abs(x) * 0.3275911 + 1), lambda t: evaluate(x, t)))


def _sine(x: Expr, half_turns: float) -> Expr:
    """sin(x + pi * half_turns). The angle is reduced in float64, which keeps large ones accurate."""

    def evaluate(turns: Expr) -> Expr:
        n = tirx.nearbyint(turns)
        signed = tirx.Select(tirx.floor(n * 0.5) < n * 0.5, n - turns, turns - n).astype(_type(x, "float32"))
        series = [(-1) ** i * math.pi ** (2 * i + 1) / math.factorial(2 * i + 1) for i in range(7)]
        return let(signed, lambda r: r * _polynomial(r * r, series))

    return let(x.astype(_type(x, "float64")) * tirx.const(1 / math.pi, "float64") + half_turns, evaluate)


def atan(x: Expr) -> Expr:
    """Halving the angle three times leaves one that a short series covers."""
    x = _clamp(x, -1e18, 1e18)
    for _ in range(3):
        x = let(x, lambda t: t / (tirx.sqrt(t * t + 1) + 1))
    return let(x, lambda t: t * _polynomial(t * t, [8 * (-1) ** i / (2 * i + 1) for i in range(5)]))


BY_NAME: dict[str, Callable[..., Expr]] = {
    "tanh": tanh,
    "sigmoid": sigmoid,
    "exp": exp,
    "log": log,
    "pow": power,
    "erf": erf,
    "sin": lambda x: _sine(x, 0),
    "cos": lambda x: _sine(x, 0.5),
    "atan": atan,
}
