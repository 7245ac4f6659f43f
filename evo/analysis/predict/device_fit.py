"""Turns the measured times of the calibration networks into a device's profile."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from onnx import ModelProto

from evo.analysis.predict import fit
from evo.analysis.predict.synthetic import ANCHORS
from evo.backends.simulated.cost import CostModel
from evo.backends.simulated.profile import Profile, parse_profile

# What a backend fuses and how wide its vectors are cannot be asked, so each choice is tried.
_ALWAYS_FUSABLE = ["Add", "BatchNormalization", "Clip", "LeakyRelu", "Relu"]
_SMOOTH_ACTIVATIONS = ("Sigmoid", "Elu", "Erf", "Exp", "Gelu", "Mish", "Softplus", "Tanh")
_ALL_FUSABLE = [
    *(*_ALWAYS_FUSABLE, *_SMOOTH_ACTIVATIONS),
    *("Concat", "Div", "HardSigmoid", "HardSwish", "Mul", "PRelu", "Sub"),
]
_FUSIONS = {"fusable": _ALWAYS_FUSABLE}, {"fusable": _ALL_FUSABLE, "fused": ["Split"]}
_TILE_CHANNELS = 8, 16

_RATE_GUESSES: Mapping[fit.Parameter, float] = {  # as a share of the best rate of any network
    ("Conv", "ConvFlat", "ConvTranspose"): 0.5,
    ("ConvWinograd",): 1,
    ("ConvThin",): 0.25,
    ("ConvDepthwise",): 0.25,
    ("MatMul", "Gemm"): 0.5,
    ("Window",): 0.1,
    _SMOOTH_ACTIVATIONS: 0.02,
    ("default",): 0.1,
}
_BYTES_PER_MAC = 0.2  # the first guess at a bandwidth, from the best rate


@dataclass(frozen=True)
class Measurement:
    """One network, and its measured times in the device's preferred format."""

    name: str
    network: ModelProto
    shared: float  # seconds on one stream, with the others busy
    alone: float  # seconds on the whole device


def fit_device(device: Mapping[str, Any], measurements: Sequence[Measurement]) -> dict[str, Any]:
    """Return the profile keys that best explain the times, given the keys that name the device."""
    candidates = []
    for fusion, channels in itertools.product(_FUSIONS, _TILE_CHANNELS):
        structure = {**fusion, "tile": {"channels": channels}}
        guess, parameters, samples = _prepare({**device, **structure}, measurements)
        profile = fit.fit(guess, parameters, samples)
        error = sum(np.log(fit.speed_ratio(profile, sample)) ** 2 for sample in samples)
        candidates.append((error, structure, profile, guess, parameters, samples))
    _, structure, profile, guess, parameters, samples = min(candidates, key=lambda x: x[0])

    anchors = [sample for sample in samples if sample.network in ANCHORS]
    others = [sample for sample in samples if sample.network not in ANCHORS]
    margin = fit.error_margin(fit.cross_validate(guess, parameters, others, anchors), len(others))
    return {
        **{key: getattr(profile, key) for key, *_ in parameters if hasattr(profile, key)},
        "parallel_share": _parallel_share(profile, samples, measurements),
        **structure,
        "macs_per_cycle": dict(profile.macs_per_cycle),
        "error_margin": {profile.formats[0]: margin},
    }


def _prepare(
    keys: Mapping[str, Any], measurements: Sequence[Measurement]
) -> tuple[Profile, list[fit.Parameter], list[fit.Sample]]:
    """Return a first guess at the profile, the parameters to fit, and the samples."""
    shares = {name: share for names, share in _RATE_GUESSES.items() for name in names}
    profile = parse_profile({**keys, "macs_per_cycle": shares})
    samples = []
    for measured in measurements:
        workload = CostModel(measured.network, profile, profile, profile.formats[0]).workload({})
        samples.append(fit.Sample(measured.name, workload, measured.shared))
    best_macs_per_second = profile.streams * max(
        sum(work.operations * count for work, count in sample.workload.layers.items())
        / sample.seconds
        for sample in samples
    )
    rate = best_macs_per_second / (profile.clock_mhz * 1e6)
    bandwidths = ["memory_gb_per_s", "weights_gb_per_s"]
    if profile.name != "CPU":
        bandwidths.append("link_gb_per_s")
    others: dict[str, Any] = dict.fromkeys(bandwidths, best_macs_per_second * _BYTES_PER_MAC / 1e9)
    shortest = min(sample.seconds for sample in samples)
    others |= {"frame_overhead_ms": shortest / 2 * 1e3, "layer_overhead_us": shortest / 20 * 1e6}
    rates = {name: share * rate for name, share in shares.items()}
    guess = replace(profile, macs_per_cycle=rates, **others)
    return guess, [*_RATE_GUESSES, *((key,) for key in others)], samples


def _parallel_share(
    profile: Profile, samples: Sequence[fit.Sample], measurements: Sequence[Measurement]
) -> float:
    """Return the time that more streams save, over what they would save at perfect scaling."""
    ideal = replace(profile, parallel_share=1)
    possible = sum(
        sample.seconds
        * (1 - sample.workload.seconds(ideal, profile.streams) / sample.workload.seconds(ideal, 1))
        for sample in samples
    )
    saved = sum(measured.shared - measured.alone for measured in measurements)
    return float(np.clip(saved / possible, 0, 1)) if possible else 1.0
