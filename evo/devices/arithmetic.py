"""How a device rounds."""

from dataclasses import dataclass

from evo.devices.profile import Profile


@dataclass(frozen=True)
class Arithmetic:
    """What to round to FP16. The operators in `spared` keep their outputs in FP32."""

    weights: bool = False
    activations: bool = False
    spared: tuple[str, ...] = ()


def arithmetic_of(format: str, profile: Profile | None = None) -> Arithmetic:
    """That of a simulated device, or without a profile, of the CPU."""
    if format != "FP16":
        return Arithmetic()
    return Arithmetic(True, True, profile.unsupported) if profile else Arithmetic(weights=True)
