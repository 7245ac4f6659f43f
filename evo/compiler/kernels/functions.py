"""The functions that an expression can apply, good to a few units in the last place.

All but the comparisons pass a NaN on, and give the limit for an infinite argument if there is one.
"""

import math
import operator
from collections.abc import Callable, Sequence

from evo.compiler.codegen.conversions import ROUNDER
from evo.compiler.codegen.vectors import F32, Vector, splat_integer, vector_type

_LOG2_E = 1 / math.log(2)
_MANTISSA_BITS, _EXPONENT_BIAS = 23, 127

# Minimax fits, constant term first: (2^f - 1) / f for |f| <= 0.5, and log2(erfc x) / x up to 4.
_EXP2 = (0.693146978, 0.240222421, 0.0555073375, 0.00967151313, 0.00132647271)
_COARSE_EXP2 = (0.69328293, 0.24221096, 0.05500893)  # good to 1e-4
_LOG_ERFC = (
    *(-1.62790735, -0.91842542, -0.148519874, 0.0285847974),
    *(-0.00149644891, -0.000810426258, 0.000156546586),
)
# Likewise of (log2 P(X > t) + 1) / t for a normal X, weighted by the error that GELU gets from it.
_LOG_TAIL = (-1.15112768, -0.459001827, -0.0531052176, 0.0078856768, -0.000711012907, 2.6573506e-05)
_COARSE_LOG_TAIL = (-1.14333254, -0.484835571, -0.0287245907)  # good to 1e-4
_MAX_TAIL = 5.65  # beyond which 1 + erf rounds to 0 or 2
_ATANH = tuple(1 / (2 * n + 1) for n in range(8))  # atanh(s) / s as a series in s^2
_SINE = tuple((-1) ** n / math.factorial(2 * n + 1) for n in range(7))  # likewise sin(r) / r

_PI_PARTS = 3.1415927410125732, -8.742277657347586e-08, -3.4302490200117637e-15  # each a float32
_MAX_ANGLE = 1e6  # beyond which those three no longer give the remainder accurately
_SMALLEST_NORMAL = 2.0**-126
_BITS_OF_ROOT_HALF = 0x3F3504F3


def _polynomial(x: Vector, coefficients: Sequence[float]) -> Vector:
    total = x.fma(coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        total = total.fma(x, coefficient)
    return total


def _split_power(exponent: Vector) -> tuple[Vector, Vector]:
    """Return 2^n and f, where n + f is the exponent. An n of -127 gives 0, and 128 infinity."""
    rounded = exponent + (ROUNDER + _EXPONENT_BIAS)
    fraction = exponent - (rounded - (ROUNDER + _EXPONENT_BIAS))
    return _power(rounded), fraction


def _power(rounded: Vector) -> Vector:
    """Return 2^n, given n plus the exponent's bias in the low bits."""
    shift = splat_integer(_MANTISSA_BITS, rounded.width)
    return rounded.with_bits(rounded.builder.code.shl(rounded.bits(), shift))


def _exp2_minus_one(exponent: Vector) -> Vector:
    """Accurate near zero too. The exponent must be from -127 to 127."""
    scale, fraction = _split_power(exponent)
    return (_polynomial(fraction, _EXP2) * fraction).fma(scale, scale - 1)


def exp(x: Vector) -> Vector:
    # Half of the exponent is split and the result squared, so that the whole range of floats is
    # reached. The constant's second part restores the bits that rounding it to float32 loses.
    x = x.at_least(-110).at_most(90)
    whole = x.fma(_LOG2_E / 2, ROUNDER) - ROUNDER
    scale, _ = _split_power(whole)
    rest = whole.fma(-2 * 0.693359375, x)
    fraction = whole.fma(2 * 2.12194440e-4, rest) * (_LOG2_E / 2)
    root = _polynomial(fraction, (1, *_EXP2)) * scale
    return root * root


def exp_of_negative(x: Vector, is_coarse: bool = False) -> Vector:
    """A cheaper `exp` for x up to 0. Its relative error grows with -x, and below -88 it is 0."""
    x = x.at_least(-_EXPONENT_BIAS / _LOG2_E)
    rounded = x.fma(_LOG2_E, ROUNDER + _EXPONENT_BIAS)
    fraction = x.fma(_LOG2_E, x.builder.number(ROUNDER + _EXPONENT_BIAS) - rounded)
    return _polynomial(fraction, (1, *(_COARSE_EXP2 if is_coarse else _EXP2))) * _power(rounded)


def _one_plus_exp_of_negative(x: Vector, fit: Sequence[float] = _EXP2) -> Vector:
    scale, fraction = _split_power((x * -_LOG2_E).at_least(-127).at_most(128))
    return _polynomial(fraction, (1, *fit)).fma(scale, 1)


def tanh(x: Vector) -> Vector:
    growth = _exp2_minus_one(x.at_least(-10).at_most(10) * (2 * _LOG2_E))
    return growth / (growth + 2)


def erf(x: Vector) -> Vector:
    size = x.intrinsic("fabs").at_most(4)
    return _exp2_minus_one(_polynomial(size, _LOG_ERFC) * size).intrinsic("copysign", x)


def gelu(x: Vector, fit: Sequence[float] = _LOG_TAIL, exp2: Sequence[float] = _EXP2) -> Vector:
    """x P(X < x) is max(x, 0) - |x| P(X > |x|), and that tail has a smooth logarithm."""
    size, positive = x.intrinsic("fabs"), x.at_least(0)
    scale, fraction = _split_power(_polynomial(size, (-1, *fit)))
    result = positive - _polynomial(fraction, (1, *exp2)) * (size * scale)
    return size.where("<", _MAX_TAIL, result, positive)


def softplus(x: Vector) -> Vector:
    """log(1 + e^x) is max(x, 0) + log(1 + u) with u = e^-|x|, and that log is 2 atanh(u/(2+u))."""
    small = exp(x.intrinsic("fabs") * -1)
    ratio = small / (small + 2)
    return (_polynomial(ratio * ratio, _ATANH) * ratio).fma(2, x.at_least(0))


def log(x: Vector) -> Vector:
    """With x = m 2^n and m near 1, this is n log 2 + 2 atanh((m - 1) / (m + 1))."""
    code, width = x.builder.code, x.width
    normal = x.where("<", _SMALLEST_NORMAL, x * 2.0**_MANTISSA_BITS, x)
    shift = splat_integer(_MANTISSA_BITS, width)
    power = code.ashr(code.sub(normal.bits(), splat_integer(_BITS_OF_ROOT_HALF, width)), shift)
    mantissa = x.with_bits(code.sub(normal.bits(), code.shl(power, shift)))
    exponent = Vector(x.builder, code.sitofp(power, vector_type(F32, width)))
    exponent -= x.where("<", _SMALLEST_NORMAL, _MANTISSA_BITS, 0)
    ratio = (mantissa - 1) / (mantissa + 1)
    result = exponent.fma(math.log(2), _polynomial(ratio * ratio, _ATANH[:5]) * (ratio * 2))
    result = x.where("==", math.inf, x, result)
    return x.where(">", 0, result, x.where("==", 0, -math.inf, math.nan))


def _sine(x: Vector, phase: float) -> Vector:
    """sin(x + phase pi), from the distance to the nearest zero, and whether it rises there."""
    code, size = x.builder.code, x.intrinsic("fabs")
    x.builder.give_up_if(size.where("<", math.inf, size, 0).is_outside(0, _MAX_ANGLE))
    rounded = x.fma(1 / math.pi, phase) + ROUNDER
    turns, rest = rounded - ROUNDER - phase, x
    for part in _PI_PARTS:
        rest = turns.fma(-part, rest)
    rising = (_polynomial(rest * rest, _SINE) * rest).at_least(-1).at_most(1)
    sign = code.shl(rounded.bits(), splat_integer(31, x.width))
    return x.with_bits(code.xor(rising.bits(), sign))


def maximum(a: Vector, b: Vector) -> Vector:
    return b.where("uno", b, b, a.at_least(b))


def minimum(a: Vector, b: Vector) -> Vector:
    return b.where("uno", b, b, a.at_most(b))


FUNCTIONS: dict[str, Callable[..., Vector]] = {
    "abs": lambda x: x.intrinsic("fabs"),
    "add": operator.add,
    "at_least": Vector.at_least,
    "at_most": Vector.at_most,
    "ceil": lambda x: x.intrinsic("ceil"),
    "coarse_gelu": lambda x: gelu(x, _COARSE_LOG_TAIL, _COARSE_EXP2),
    "coarse_sigmoid": lambda x: 1 / _one_plus_exp_of_negative(x, _COARSE_EXP2),
    "coarse_silu": lambda x: x / _one_plus_exp_of_negative(x, _COARSE_EXP2),
    "cos": lambda x: _sine(x, 0.5),
    "divide": operator.truediv,
    "equal": lambda a, b: a.where("==", b, 1, 0),
    "erf": erf,
    "exp": exp,
    "floor": lambda x: x.intrinsic("floor"),
    "gelu": gelu,
    "if_negative": lambda x, yes, no: x.where("<", 0, yes, no),
    "less": lambda a, b: a.where("<", b, 1, 0),
    "less_or_equal": lambda a, b: a.where("<=", b, 1, 0),
    "log": log,
    "maximum": maximum,
    "minimum": minimum,
    "multiply": operator.mul,
    "round": lambda x: x.intrinsic("roundeven"),
    "sigmoid": lambda x: 1 / _one_plus_exp_of_negative(x),
    "silu": lambda x: x / _one_plus_exp_of_negative(x),
    "sin": lambda x: _sine(x, 0),
    "softplus": softplus,
    "sqrt": lambda x: x.intrinsic("sqrt"),
    "subtract": operator.sub,
    "tanh": tanh,
    "truncate": lambda x: x.intrinsic("trunc"),
    "where": lambda test, yes, no: test.where("==", 0, no, yes),
}

LONG_FUNCTIONS = frozenset(
    "coarse_gelu coarse_sigmoid coarse_silu cos erf exp gelu log sigmoid silu sin softplus "  # noqa: SIM905
    "tanh".split()
)
"""Those that take a dozen instructions or more."""

IDENTITIES = {"add": 0.0, "maximum": -math.inf, "minimum": math.inf}
"""What a reduction by each function starts from."""
