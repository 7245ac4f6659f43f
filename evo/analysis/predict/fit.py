"""Fits some of a profile's numbers to measured times, and finds its error by cross-validation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.optimize import least_squares
from scipy.special import stdtrit

from evo._util.tensors import Array
from evo.backends.simulated.cost import Workload
from evo.backends.simulated.profile import Profile

Parameter = tuple[str, ...]
"""Keys of a profile, or entries of its `macs_per_cycle`, that share one fitted value."""

# Moving a parameter by some factor from its first guess counts as this share of an error of that
# factor in one sample. It only decides the values that the samples say nothing about.
_GUESS_WEIGHT = 0.02
_COVERAGE = 0.9


@dataclass(frozen=True)
class Sample:
    """One network in one format, and its measured time."""

    network: str
    workload: Workload
    seconds: float  # on one stream, with the others busy


def fit(guess: Profile, parameters: Sequence[Parameter], samples: Sequence[Sample]) -> Profile:
    """Return `guess` with the parameters that minimise the squared logarithms of the errors."""
    start = np.log([value_of(guess, parameter) for parameter in parameters])

    def with_logarithms(logarithms: Array) -> Profile:
        values = zip(parameters, np.exp(logarithms).tolist(), strict=True)
        return _with_values(guess, {key: value for keys, value in values for key in keys})

    def residuals(logarithms: Array) -> Array:
        profile = with_logarithms(logarithms)
        errors = np.log([speed_ratio(profile, sample) for sample in samples])
        return np.concatenate([errors, _GUESS_WEIGHT * (logarithms - start)])

    return with_logarithms(least_squares(residuals, start, ftol=1e-4).x)


def speed_ratio(profile: Profile, sample: Sample) -> float:
    """Return the modelled frames a second over the measured ones."""
    return sample.seconds / sample.workload.seconds(profile, 1)


def cross_validate(
    guess: Profile,
    parameters: Sequence[Parameter],
    samples: Sequence[Sample],
    anchors: Sequence[Sample] = (),
) -> list[float]:
    """Return each sample's speed ratio under a fit to `anchors` and the other networks' samples."""
    fits = {}
    for network in {sample.network for sample in samples}:
        others = (sample for sample in samples if sample.network != network)
        fits[network] = fit(guess, parameters, [*others, *anchors])
    return [speed_ratio(fits[sample.network], sample) for sample in samples]


def error_margin(ratios: Sequence[float], networks: int) -> float:
    """Return m, such that a new network's ratio should be within a factor of 1 + m, 9 times in 10.

    This is Student's prediction interval for the cross-validation's `ratios`, so it is wider the
    fewer `networks` they come from.
    """
    spread = np.sqrt(np.mean(np.log(ratios) ** 2))
    return float(np.expm1(stdtrit(networks, (1 + _COVERAGE) / 2) * spread))


def value_of(profile: Profile, parameter: Parameter) -> float:
    """Return a parameter's value in a profile."""
    key = parameter[0]
    return float(profile.macs_per_cycle.get(key) or getattr(profile, key))


def _with_values(profile: Profile, values: Mapping[str, float]) -> Profile:
    rates = {key: values.get(key, rate) for key, rate in profile.macs_per_cycle.items()}
    others: dict[str, Any] = {key: value for key, value in values.items() if key not in rates}
    return replace(profile, macs_per_cycle=rates, **others)
