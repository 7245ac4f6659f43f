"""Fits the MYRIAD and GPU profiles to published speeds: `python -m benchmarks.fit_profiles`.

It prints the fitted numbers, which belong in evo/backends/simulated/profiles/, and the error on
each network when it is left out of the fit. Nothing is timed, so every machine prints the same.
"""

import statistics
from dataclasses import dataclass, replace

from benchmarks.work import data, written
from evo._util.text import table
from evo.analysis.predict import fit
from evo.analysis.predict.deployment import deploy
from evo.backends.simulated.profile import Profile, built_in_profiles
from tests import nets

COLUMNS = ("MYRIAD", "FP16"), ("GPU", "FP32"), ("GPU", "FP16"), ("GPU", "I8")
PUBLISHED = {
    "ResNet-18": (97.8, 255, 568, 923),
    "ResNet-50": (29.0, 92, 168, 397),
    "MobileNet-v2": (86.3, 478, 873, 1969),
    "Inception-v3": (19.84, 67.65, 133.95, 257.81),
    "MobileNet-SSD": (56.69, 220.01, 318.81, 573.63),
}
"""Frames a second, from docs/_static/csv/benchmark-data.csv in OpenVINO 2022.1."""

FLAT = "ConvFlat", "ConvTranspose", "Gemm", "MatMul"
PARAMETERS = {"MYRIAD": [FLAT, ("memory_gb_per_s",)], "GPU": [("Conv",), FLAT]}

# The published time includes a DetectionOutput layer that this model lacks. Its cost does not
# shrink with the format, and on the GPU it is a large share. The row counts among the errors.
NOT_FITTED = {"GPU": "MobileNet-SSD"}


@dataclass(frozen=True)
class Fitted:
    """A device's fitted profile, and modelled over published speed by (network, format)."""

    profile: Profile
    in_fit: dict
    left_out: dict

    @property
    def median_error(self):
        return statistics.median(abs(ratio - 1) for ratio in self.left_out.values())

    @property
    def error_margin(self):
        return fit.error_margin(list(self.left_out.values()), len(PUBLISHED))


def models():
    return {
        "ResNet-18": "resnet18",
        "ResNet-50": "resnet50",
        "MobileNet-v2": nets.mobilenet_v2(written("mobilenet_v2.onnx", b"")),
        "Inception-v3": data() / "shapes/inception_v3.onnx",
        "MobileNet-SSD": data() / "shapes/mobilenet_ssd.onnx",
    }


def published_samples():
    """Return each device's samples. A network's work is the same in each format of a device."""
    samples = {device: [] for device in PARAMETERS}
    for network, model in models().items():
        devices = deploy(model, f"FP16:{','.join(samples)}").devices
        workloads = {device.name: device.costs.workload(device.shapes) for device in devices}
        for (device, format), fps in zip(COLUMNS, PUBLISHED[network], strict=True):
            workload = replace(workloads[device], format=format)
            seconds = built_in_profiles()[device].streams / fps
            samples[device].append(fit.Sample(network, workload, seconds))
    return samples


def fit_device(device, samples):
    # The guess is the shipped profile, with the fitted numbers put back to the device's peaks, so
    # that nothing learnt from a network reaches the fit that leaves it out.
    guess, parameters = built_in_profiles()[device], PARAMETERS[device]
    peak = {"MYRIAD": 512, "GPU": 1536}[device]
    rates = {**guess.macs_per_cycle, **dict.fromkeys(("Conv", *FLAT), peak)}
    guess = replace(guess, macs_per_cycle=rates, memory_gb_per_s=guess.weights_gb_per_s)

    used = [sample for sample in samples if sample.network != NOT_FITTED.get(device)]
    profile = fit.fit(guess, parameters, used)
    in_fit = {_key(sample): fit.speed_ratio(profile, sample) for sample in samples}
    ratios = fit.cross_validate(guess, parameters, used)
    return Fitted(profile, in_fit, in_fit | dict(zip(map(_key, used), ratios, strict=True)))


def _key(sample):
    return sample.network, sample.workload.format


def print_fit(device, fitted):
    print(device)
    for parameter in PARAMETERS[device]:
        print(f"{' = '.join(parameter)} = {fit.value_of(fitted.profile, parameter):.3g}")
    print(f"error_margin = {fitted.error_margin:.2f}")
    rows = [
        (*key, f"{fitted.in_fit[key] - 1:+.0%}", f"{ratio - 1:+.0%}")
        for key, ratio in fitted.left_out.items()
    ]
    print(table(("network", "format", "error of the profile", "error when left out"), rows))
    print(f"Median error when left out: {fitted.median_error:.1%}\n")


if __name__ == "__main__":
    for device, samples in published_samples().items():
        print_fit(device, fit_device(device, samples))
