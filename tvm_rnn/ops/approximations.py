"""float32 mathematics without the C library, in operations that every vector unit has.

TVM turns tanh, exp and their kin into scalar calls to libm. These stand in for them once loops are
vectorised, so each takes a scalar or a vector. All of them return NaN for NaN, and keep their relative
accuracy for tiny results. Only `sigmoid`, which the cells' gates use, trades that for speed.

Each takes `keep`, which stores a value and gives a load of it. That keeps expressions small when functions nest.
"""

import math
from collections.abc import Callable, Sequence
from typing import Protocol

import tvm
from tvm import tirx
from tvm.ir import Expr


class Keep(Protocol):
    def __call__(self, value: Expr) -> Expr: ...

    def rarely(self, condition: Expr, special: Callable[["Keep"], Expr], usual: Expr) -> Expr:
        """A selection whose special value is worked out only when some lane needs it."""
        ...


# tanh(x) = x P(x²) / Q(x²), a minimax fit of the relative error on [0, 7.9].
_TANH_P = (1.0, 0.13452858, 0.0035816429, 2.2066935e-05, 1.5489624e-08)
_TANH_Q = (1.0, 0.4678619, 0.026202338, 0.00034279836, 8.6237145e-07)
# Here the fit first rounds to 1. Stopping at it keeps |tanh| <= 1, and lets a saturated gate be exactly 0 or 1.
_TANH_LIMIT, _TANH_LIMIT_BY_ESTRIN = 8.073825, 7.9911966

# exp(x) = 1 + x + x² P(x), a minimax fit of the relative error within log 2 / 2 of zero.
_EXP = (0.49999994, 0.16666521, 0.04166839, 0.008368736, 0.001381456)

# P in `erfc`: the Chebyshev fit of Numerical Recipes, with a relative error of 1.2e-7.
_ERFC = (
    *(-1.26551223, 1.00002368, 0.37409196, 0.09678418, -0.18628806),
    *(0.27886807, -1.13520398, 1.48851587, -0.82215223, 0.17087277),
)

# sin(pi x) = x P(x²), a minimax fit of the relative error on [0, 0.53].
_SINE = (3.1415927, -5.167717, 2.5501666, -0.59867084, 0.0781492)

# Adding this leaves a float's nearest integer in the low bits of the sum.
ROUNDER = 1.5 * 2**23
WIDE_ROUNDER = 1.5 * 2**52

# A float32 times a number of this many bits is exact in float64.
_DIGIT_BITS = 28
# 1 / pi in such digits, which reach 68 bits past the point of the largest float32.
OVER_PI = [
    math.ldexp(digit, -_DIGIT_BITS * place)
    for place, digit in enumerate((0x517CC1B, 0x727220A, 0x94FE13A, 0xBE8FA9A, 0x6EE06DB, 0x14ACC9E, 0x21C820F), 1)
]


def type_like(x: Expr, element: str) -> str:
    lanes = x.ty.dtype.lanes
    return element if lanes == 1 else f"{element}x{lanes}"


def like(x: Expr, value: float) -> Expr:
    lanes, scalar = x.ty.dtype.lanes, tirx.const(value, f"float{x.ty.dtype.bits}")
    return scalar if lanes == 1 else tirx.Broadcast(scalar, lanes)


def bits_of(x: Expr) -> Expr:
    return tirx.reinterpret(type_like(x, f"int{x.ty.dtype.bits}"), x)


def from_bits(bits: Expr) -> Expr:
    return tirx.reinterpret(type_like(bits, f"float{bits.ty.dtype.bits}"), bits)


def _wide(x: Expr) -> Expr:
    return x.astype(type_like(x, "float64"))


def _double(value: float) -> Expr:
    return tirx.const(value, "float64")


def polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    total = like(x, coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = total * x + like(x, coefficient)
    return total


def _clamp(x: Expr, low: float, high: float) -> Expr:
    return tirx.min(tirx.max(x, like(x, low)), like(x, high))


def _is_odd(whole: Expr) -> Expr:
    return tirx.floor(whole * 0.5) < whole * 0.5


def tanh_by_horner(keep: Keep, x: Expr, scale: float = 1) -> tuple[Expr, Expr]:
    """scale * tanh(scale * x), as what is above and below a division. A power of two folds into the terms exactly."""
    x = keep(_clamp(x, -_TANH_LIMIT / scale, _TANH_LIMIT / scale))
    return _by_horner(keep, x, keep(x * x), scale)


def _by_horner(keep: Keep, x: Expr, square: Expr, scale: float) -> tuple[Expr, Expr]:
    above, below = (polynomial(square, terms) for terms in _tanh_terms(scale))
    return keep(x * above), keep(below)


def tanh_by_estrin(keep: Keep, x: Expr, scale: float = 1) -> tuple[Expr, Expr]:
    """The same in pairs of terms. It is one operation longer, but only three constants are sums of multiply-adds."""
    x = keep(_clamp(x, -_TANH_LIMIT_BY_ESTRIN / scale, _TANH_LIMIT_BY_ESTRIN / scale))
    square = keep(x * x)
    fourth = keep(square * square)
    above, below = _tanh_terms(scale)

    def in_pairs(terms: Sequence[float]) -> Expr:
        c = [term / below[3] for term in terms]  # which makes one factor 1
        low, high = (keep((square if c[i + 1] == 1 else square * c[i + 1]) + c[i]) for i in (0, 2))
        return keep(fourth * keep(fourth * c[4] + high) + low)

    return keep(x * in_pairs(above)), in_pairs(below)


def tanh_by_reciprocal(keep: Keep, x: Expr, scale: float, reciprocal: Callable[[Keep, Expr], Expr]) -> Expr:
    """A reciprocal rounds less well than a division, so this follows the fit until it is past 1, and clamps that."""
    x = keep(x)
    above, below = _by_horner(keep, x, keep(tirx.min(x * x, like(x, (10 / scale) ** 2))), scale)
    return _clamp(above * reciprocal(keep, below), -scale, scale)


def _tanh_terms(scale: float) -> tuple[list[float], list[float]]:
    above = [c * scale ** (2 * i + 2) for i, c in enumerate(_TANH_P)]
    return above, [c * scale ** (2 * i) for i, c in enumerate(_TANH_Q)]


def exp(keep: Keep, x: Expr) -> Expr:
    """2^n e^r, where r = x - n log 2 is small. The terms go in pairs, which spares NEON a move for most of them."""
    x, rounder = keep(_clamp(x, -104, 89)), ROUNDER + 2 * 127  # with the bias of two exponents
    shifted = keep(x * math.log2(math.e) + rounder)
    n = keep(shifted - rounder)
    rest = keep(n * 2.12194440e-4 + (n * -0.693359375 + x))  # log 2 in two parts, the first exact in float32
    square = keep(rest * rest)
    low, high = (keep(rest * _EXP[i + 1] + _EXP[i]) for i in (0, 2))
    gain = keep(square * keep(square * keep(square * _EXP[4] + high) + low) + rest)
    half = keep(bits_of(shifted) >> 1)  # two factors, so that the result overflows and underflows as it should
    first = keep(from_bits(half << 23))
    return (first * gain + first) * from_bits((bits_of(shifted) - half) << 23)


def expm1(keep: Keep, x: Expr) -> Expr:
    x = keep(x)
    series = x * polynomial(x, [1 / math.factorial(i) for i in range(1, 9)])
    return tirx.Select(tirx.abs(x) < 0.5, series, exp(keep, x) - 1)


def logistic(keep: Keep, x: Expr) -> Expr:
    return like(x, 1) / (exp(keep, -x) + 1)


def log(keep: Keep, x: Expr) -> Expr:
    """n log 2 + 2 atanh((m - 1) / (m + 1)), where x = 2^n m and m is near 1."""
    x = keep(x)
    n = keep((bits_of(x) - bits_of(like(x, math.sqrt(0.5)))) >> 23)
    m = keep(from_bits(bits_of(x) - (n << 23)))
    s = keep((m - 1) / (m + 1))
    result = n.astype(type_like(x, "float32")) * math.log(2) + s * polynomial(s * s, [2 / i for i in (1, 3, 5, 7, 9)])
    outside = tirx.Select(x >= 0, like(x, -math.inf), like(x, math.nan))
    return tirx.Select(x > 0, tirx.Select(x < like(x, math.inf), result, x), outside)


def log1p(keep: Keep, x: Expr, log: Callable[..., Expr] = log) -> Expr:
    """The logarithm of the rounded sum, plus the slope there times what the rounding lost."""
    x = keep(x)
    total = keep(x + 1)
    correction = (x - keep(total - 1)) / total
    return log(keep, total) + tirx.Select(tirx.abs(x) < 1, correction, like(x, 0))


def power(keep: Keep, x: Expr, y: Expr, exp: Callable[..., Expr] = exp, log: Callable[..., Expr] = log) -> Expr:
    x, exponent = keep(x), y.value if isinstance(y, tirx.Broadcast) else y
    if isinstance(exponent, tirx.FloatImm) and exponent.value in (1, 2, 3, 4):
        return math.prod([x] * (int(exponent.value) - 1), start=x)
    if isinstance(exponent, tirx.FloatImm) and exponent.value == 0.5:
        return tirx.sqrt(x)
    y = keep(y)
    logarithm = keep(log(keep, tirx.abs(x)))
    is_unit = tirx.all(tirx.abs(logarithm) <= 0, tirx.any(x > 0, tirx.abs(y) > 0))  # 1 to any power, -1 to any number
    size = keep(tirx.Select(is_unit, like(x, 1), exp(keep, y * logarithm)))
    is_undefined = tirx.all(x < 0, x > like(x, -math.inf))
    fractional = tirx.Select(is_undefined, like(x, math.nan), size)
    negative = tirx.Select(tirx.floor(y) < y, fractional, tirx.Select(_is_odd(y), -size, size))
    return tirx.Select(tirx.abs(y) <= 0, like(x, 1), tirx.Select(bits_of(x) < 0, negative, size))


def erfc(keep: Keep, x: Expr) -> Expr:
    """t exp(P(t) - x²) with t = 1 / (1 + |x| / 2), a form whose relative error is even over the whole tail."""
    x = keep(x)
    t = keep(like(x, 1) / (tirx.abs(x) * 0.5 + 1))
    tail = keep(t * exp(keep, polynomial(t, _ERFC) - x * x))
    return tirx.Select(x < 0, like(x, 2) - tail, tail)


def erf(keep: Keep, x: Expr) -> Expr:
    x = keep(x)
    terms = [2 / math.sqrt(math.pi) * (-1) ** i / (math.factorial(i) * (2 * i + 1)) for i in range(7)]
    size = keep(like(x, 1) - erfc(keep, tirx.abs(x)))
    return tirx.Select(tirx.abs(x) < 0.625, x * polynomial(x * x, terms), tirx.Select(x < 0, -size, size))


def _within_turns(keep: Keep, angle: Expr) -> Expr:
    """A float32 angle of any size, less most of its whole turns. Those drop out of each exact product by itself."""
    parts = [keep(angle * _double(digit / 2)) for digit in OVER_PI]
    first, *others = (part - tirx.nearbyint(part) for part in parts)
    return sum(others, first) * _double(2 * math.pi)


def _angle(keep: Keep, x: Expr) -> Expr:
    """In float64, and small enough for `_sine`."""
    wide = keep(_wide(x := keep(x)))
    return keep.rarely(tirx.abs(x) > 2.0**24, lambda keep: _within_turns(keep, wide), wide)


def _sine(keep: Keep, angle: Expr, is_cosine: bool) -> Expr:
    """Of what is left after n half turns. 1 / pi comes in two parts, so that results near zero stay accurate."""
    turns, rounder = angle * _double(OVER_PI[0]), _double(WIDE_ROUNDER)
    shifted = keep((keep(turns + _double(0.5)) if is_cosine else turns) + rounder)
    minus_n = keep(rounder - shifted)
    rest = keep(turns + (keep(minus_n + _double(0.5)) if is_cosine else minus_n))
    rest = angle * _double(math.fsum(OVER_PI[1:])) + rest
    sign = tirx.reinterpret(type_like(angle, "int64"), shifted).astype(type_like(angle, "int32")) << 31  # of (-1)^n
    rest = keep(from_bits(bits_of(rest.astype(type_like(angle, "float32"))) ^ sign))
    return rest * polynomial(rest * rest, _SINE)


def sin(keep: Keep, x: Expr) -> Expr:
    return _sine(keep, _angle(keep, x), is_cosine=False)


def cos(keep: Keep, x: Expr) -> Expr:
    return _sine(keep, _angle(keep, x), is_cosine=True)


def tan(keep: Keep, x: Expr) -> Expr:
    angle = _angle(keep, x)
    return _sine(keep, angle, is_cosine=False) / _sine(keep, angle, is_cosine=True)


def fmod(keep: Keep, x: Expr, y: Expr) -> Expr:
    """Long division in float64, where every step is exact. Most quotients have only one digit."""
    x = keep(x)
    size, divisor = keep(tirx.abs(x)), keep(tirx.abs(y))
    whole, unit = keep(_wide(size)), keep(_wide(divisor))

    def after_digits(keep: Keep, rest: Expr, places: Sequence[int]) -> Expr:
        for place in places:
            step = keep(unit * _double(2.0 ** (_DIGIT_BITS * place)))
            rest = keep(rest - tirx.floor(rest / step) * step)
        return rest

    is_long = size >= divisor * 2.0**_DIGIT_BITS
    rest = keep.rarely(is_long, lambda keep: after_digits(keep, whole, range(9, 0, -1)), whole)
    rest = after_digits(keep, rest, [0]).astype(type_like(x, "float32"))
    return tirx.Select(size < divisor, x, from_bits(bits_of(rest) | (bits_of(x) ^ bits_of(size))))


def atan(keep: Keep, x: Expr) -> Expr:
    """Halving the angle three times leaves one that a short series covers."""
    x = keep(_clamp(x, -1e18, 1e18))
    for _ in range(3):
        x = keep(x / (tirx.sqrt(x * x + 1) + 1))
    return x * polynomial(x * x, [8 * (-1) ** i / (2 * i + 1) for i in range(5)])


def atan2(keep: Keep, y: Expr, x: Expr) -> Expr:
    """From the angle to the horizontal axis. Sign bits decide the quadrant, so that zeros of either sign are right."""
    y, x = keep(y), keep(x)
    rise, run = keep(tirx.abs(y)), keep(tirx.abs(x))
    diagonal = tirx.Select(rise <= 0, like(x, 0), like(x, 1))  # for 0 / 0, and for two infinities
    acute = keep(atan(keep, tirx.Select(tirx.EQ(rise, run), diagonal, rise / run)))
    size = keep(tirx.Select(bits_of(x) < 0, like(x, math.pi) - acute, acute))
    return tirx.Select(bits_of(y) < 0, -size, size)


def maximum(keep: Keep, x: Expr, y: Expr) -> Expr:
    x, y = keep(x), keep(y)
    return tirx.Select(tirx.EQ(y, y), tirx.Max(x, y), y)


def minimum(keep: Keep, x: Expr, y: Expr) -> Expr:
    x, y = keep(x), keep(y)
    return tirx.Select(tirx.EQ(y, y), tirx.Min(x, y), y)


def nearest(keep: Keep, x: Expr) -> Expr:
    return tirx.nearbyint(x)  # which TVM would not vectorise


def nearest_by_adding(keep: Keep, x: Expr) -> Expr:
    """For processors that cannot round. From `whole` up, every float is a whole number."""
    x, element = keep(x), str(x.ty.dtype).partition("x")[0]
    whole, size = tirx.const(2.0 ** (52 if element == "float64" else 23), element), keep(tirx.abs(x))
    size = keep(tirx.Select(size < whole, keep(size + whole) - whole, size))
    return tirx.Select(x < 0, size * -1, tirx.Select(x > 0, size, x))


def floor_by_adding(keep: Keep, x: Expr) -> Expr:
    x = keep(x)
    rounded = keep(nearest_by_adding(keep, x))
    return tirx.Select(rounded > x, rounded - 1, rounded)


_FUNCTIONS = (
    *(exp, expm1, logistic, log, log1p, power, erf, erfc),
    *(sin, cos, tan, atan, atan2, fmod, maximum, minimum, nearest),
)
BY_NAME: dict[str, Callable[..., Expr]] = {function.__name__: function for function in _FUNCTIONS}
# These are scale * tanh(scale * x) + offset.
BY_TANH = {"tanh": (1, 0), "sigmoid": (0.5, 0.5)}


def register(name: str) -> str:
    """Tells TVM of a pure function that applies lane by lane."""
    tvm.get_global_func("ir.RegisterOp")(name, name)
    tvm.ir.register_op_attr(name, "TVectorizable", True)
    tvm.ir.register_op_attr(name, "TCallEffectKind", tirx.CallEffectKind.Pure.value)
    return name


_STAND_INS = {name: register(f"tirx.tvm_rnn.{name}") for name in (*BY_NAME, *BY_TANH)}


def call(name: str, *operands: Expr) -> Expr:
    """Stands for one of these functions until the loops are vectorised."""
    return tirx.call_intrin(operands[0].ty, _STAND_INS[name], *operands)
