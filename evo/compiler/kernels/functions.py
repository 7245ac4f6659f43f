"""The functions that an expression can apply, good to a few units in the last place.

All of them pass a NaN on, and give the limit for an infinite argument.
"""

import math
import operator
from collections.abc import Callable, Sequence

from evo.compiler.codegen.conversions import ROUNDER
from evo.compiler.codegen.vectors import Vector, splat_integer

_LOG2_E = 1 / math.log(2)
_MANTISSA_BITS, _EXPONENT_BIAS = 23, 127

# Minimax fits, constant term first: (2^f - 1) / f for |f| <= 0.5, and log2(erfc x) / x up to 4.
_EXP2 = (0.693146978, 0.240222421, 0.0555073375, 0.00967151313, 0.00132647271)
_COARSE_EXP2 = (0.69328293, 0.24221096, 0.05500893)  # good to 1e-4
_LOG_ERFC = (
    *(-1.62790735, -0.91842542, -0.148519874, 0.0285847974),
    *(-0.00149644891, -0.000810426258, 0.000156546586),
)
_ATANH = tuple(1 / (2 * n + 1) for n in range(8))  # atanh(s) / s as a series in s^2


def _polynomial(x: Vector, coefficients: Sequence[float]) -> Vector:
    total = x.fma(coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        total = total.fma(x, coefficient)
    return total


def _split_power(exponent: Vector) -> tuple[Vector, Vector]:
    """Return 2^n and f, where n + f is the exponent. An n of -127 gives 0, and 128 infinity."""
    rounded = exponent + (ROUNDER + _EXPONENT_BIAS)
    fraction = exponent - (rounded - (ROUNDER + _EXPONENT_BIAS))
    shift = splat_integer(_MANTISSA_BITS, exponent.width)
    return rounded.with_bits(exponent.builder.code.shl(rounded.bits(), shift)), fraction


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


def _one_plus_exp_of_negative(x: Vector, fit: Sequence[float] = _EXP2) -> Vector:
    scale, fraction = _split_power((x * -_LOG2_E).at_least(-127).at_most(128))
    return _polynomial(fraction, (1, *fit)).fma(scale, 1)


def tanh(x: Vector) -> Vector:
    growth = _exp2_minus_one(x.at_least(-10).at_most(10) * (2 * _LOG2_E))
    return growth / (growth + 2)


def erf(x: Vector) -> Vector:
    size = x.intrinsic("fabs").at_most(4)
    return _exp2_minus_one(_polynomial(size, _LOG_ERFC) * size).intrinsic("copysign", x)


def softplus(x: Vector) -> Vector:
    """log(1 + e^x) is max(x, 0) + log(1 + u) with u = e^-|x|, and that log is 2 atanh(u/(2+u))."""
    small = exp(x.intrinsic("fabs") * -1)
    ratio = small / (small + 2)
    return (_polynomial(ratio * ratio, _ATANH) * ratio).fma(2, x.at_least(0))


def maximum(a: Vector, b: Vector) -> Vector:
    return b.where("uno", b, b, a.at_least(b))


def minimum(a: Vector, b: Vector) -> Vector:
    return b.where("uno", b, b, a.at_most(b))


FUNCTIONS: dict[str, Callable[..., Vector]] = {
    "abs": lambda x: x.intrinsic("fabs"),
    "add": operator.add,
    "at_least": Vector.at_least,
    "at_most": Vector.at_most,
    "coarse_sigmoid": lambda x: 1 / _one_plus_exp_of_negative(x, _COARSE_EXP2),
    "coarse_silu": lambda x: x / _one_plus_exp_of_negative(x, _COARSE_EXP2),
    "divide": operator.truediv,
    "erf": erf,
    "exp": exp,
    "if_negative": lambda x, yes, no: x.where("<", 0, yes, no),
    "maximum": maximum,
    "minimum": minimum,
    "multiply": operator.mul,
    "sigmoid": lambda x: 1 / _one_plus_exp_of_negative(x),
    "silu": lambda x: x / _one_plus_exp_of_negative(x),
    "softplus": softplus,
    "sqrt": lambda x: x.intrinsic("sqrt"),
    "subtract": operator.sub,
    "tanh": tanh,
}

LONG_FUNCTIONS = frozenset(
    ("coarse_sigmoid", "coarse_silu", "erf", "exp", "sigmoid", "silu", "softplus", "tanh")
)
"""Those that take a dozen instructions or more."""

IDENTITIES = {"add": 0.0, "maximum": -math.inf, "minimum": math.inf}
"""What a reduction by each function starts from."""
