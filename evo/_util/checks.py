"""Validation of arguments, so that each kind of mistake has one wording."""

import contextlib
import math
import numbers
from collections.abc import Collection

from evo._util.options import as_given
from evo._util.text import unknown
from evo.errors import ConfigError, EvoError


def choice(
    name: str, value: object, options: Collection[str], error: type[EvoError] = ConfigError
) -> str:
    """Return `value` if it is one of `options`, or raise an error that suggests the closest."""
    if not isinstance(value, str) or value not in options:
        raise error(unknown(as_given(name), value, options))
    return value


def whole_number(name: str, value: object, least: int = 0, most: float = math.inf) -> int:
    """Return `value` as an int, or raise ConfigError if it is not an integer in the range."""
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        number = int(value)
        if least <= number <= most:
            return number
    raise ConfigError(
        f"{as_given(name)} must be a whole number{_describe_range(least, most)}, not {value!r}"
    )


def number(name: str, value: object, least: float = -math.inf, most: float = math.inf) -> float:
    """Return `value` as a float, or raise ConfigError if it is not a finite number in the range."""
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        with contextlib.suppress(OverflowError):
            real = float(value)
            if math.isfinite(real) and least <= real <= most:
                return real
    raise ConfigError(
        f"{as_given(name)} must be a finite number{_describe_range(least, most)}, not {value!r}"
    )


def positive(name: str, value: object, most: float = math.inf) -> float:
    """Return `value` as a float, or raise ConfigError if it is not a finite number above 0."""
    real = number(name, value, most=most)
    if real <= 0:
        raise ConfigError(f"{as_given(name)} must be above 0, not {value!r}")
    return real


def _describe_range(least: float, most: float) -> str:
    """Return a range in words, such as ' from 0 to 1', or nothing if it is unbounded."""
    if most == math.inf:
        return "" if least == -math.inf else f" of at least {least:,}"
    return f" of at most {most:,}" if least == -math.inf else f" from {least:,} to {most:,}"
