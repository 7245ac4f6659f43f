"""Which of a model's values each kind of device rounds to FP16."""

from dataclasses import dataclass

from evo.backends.simulated.profile import Profile


@dataclass(frozen=True)
class Arithmetic:
    """Which values of a graph to round to FP16. By default, none."""

    weights: bool = False
    activations: bool = False
    fp32_operators: tuple[str, ...] = ()  # whose outputs are not rounded
    in_hardware: bool = False  # the device gets FP16 operators, and does the rounding itself

    def cache_key(self) -> dict[str, object]:
        """Return the fields under the names that existing cache entries are keyed by."""
        return {
            "weights": self.weights,
            "activations": self.activations,
            "spared": self.fp32_operators,
            "native": self.in_hardware,
        }


def arithmetic_of(format: str, profile: Profile | None = None) -> Arithmetic:
    """Return the rounding of the simulated device with this profile, or without one, the CPU's."""
    if format != "FP16":
        return Arithmetic()
    if profile is None:
        return Arithmetic(weights=True)
    return Arithmetic(weights=True, activations=True, fp32_operators=profile.unsupported)


def accelerator_arithmetic(format: str) -> Arithmetic:
    """Return the rounding of a real GPU or NPU."""
    return Arithmetic(weights=True, in_hardware=True) if format == "FP16" else Arithmetic()


def precision_on_cpu(format: str) -> str:
    """Say in words what onnxruntime and OpenVINO compute in on a CPU, given a format."""
    widened = {"FP16": "FP16 weights, computed in FP32", "BF16": "FP32, as only native has BF16"}
    return widened.get(format, format)
