"""How a device rounds."""

from dataclasses import dataclass

from evo.backends.simulated.profile import Profile


@dataclass(frozen=True)
class Arithmetic:
    """What to round to FP16. The operators in `spared` keep their outputs in FP32.

    `native` is for hardware that does the rounding itself, given a graph of FP16 operators.
    """

    weights: bool = False
    activations: bool = False
    spared: tuple[str, ...] = ()
    native: bool = False


def arithmetic_of(format: str, profile: Profile | None = None) -> Arithmetic:
    """That of a simulated device, or without a profile, of the CPU."""
    if format != "FP16":
        return Arithmetic()
    return Arithmetic(True, True, profile.unsupported) if profile else Arithmetic(weights=True)


def precision_on_cpu(format: str) -> str:
    """What onnxruntime and OpenVINO make of a format."""
    widened = {"FP16": "FP16 weights, computed in FP32", "BF16": "FP32, as only native has BF16"}
    return widened.get(format, format)


def accelerator_arithmetic(format: str) -> Arithmetic:
    """That of a real accelerator."""
    return Arithmetic(weights=True, native=True) if format == "FP16" else Arithmetic()
