"""Checks on arguments, so that each kind of mistake is worded one way."""

import contextlib
import math
import numbers
from collections.abc import Collection, Sequence

from evo._util.text import counted, unknown
from evo.errors import ConfigError, EvoError


def choice(
    name: str, value: object, options: Collection[str], error: type[EvoError] = ConfigError
) -> str:
    if not isinstance(value, str) or value not in options:
        raise error(unknown(name, value, options))
    return value


def whole(name: str, value: object, least: int = 0, most: float = math.inf) -> int:
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        number = int(value)
        if least <= number <= most:
            return number
    raise ConfigError(f"{name} must be a whole number{_span(least, most)}, not {value!r}")


def number(name: str, value: object, least: float = -math.inf, most: float = math.inf) -> float:
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        with contextlib.suppress(OverflowError):
            if math.isfinite(real := float(value)) and least <= real <= most:
                return real
    raise ConfigError(f"{name} must be a finite number{_span(least, most)}, not {value!r}")


def positive(name: str, value: object, most: float = math.inf) -> float:
    if (real := number(name, value, most=most)) <= 0:
        raise ConfigError(f"{name} must be above 0, not {value!r}")
    return real


def cuts(split_at: object, devices: Sequence[str]) -> tuple[str, ...]:
    """The tensors of `split_at`, of which there must be one between each two devices."""
    names = [split_at] if isinstance(split_at, str) else [] if split_at is None else split_at
    if not isinstance(names, list | tuple) or not all(isinstance(each, str) for each in names):
        raise ConfigError(f"split_at must be a list of tensors' names, not {split_at!r:.60}")
    if names and len(names) != len(devices) - 1:
        raise ConfigError(
            f"split_at makes {len(names) + 1} groups of layers, but the descriptor lists "
            f"{counted(len(devices), 'device')}; give one device for each group."
        )
    return tuple(names)


def _span(least: float, most: float) -> str:
    if most == math.inf:
        return "" if least == -math.inf else f" of at least {least:,}"
    return f" of at most {most:,}" if least == -math.inf else f" from {least:,} to {most:,}"
