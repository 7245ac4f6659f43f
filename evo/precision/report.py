"""The report that `evo.convert` returns."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from evo._util.text import counted, table


@dataclass(frozen=True)
class Conversion:
    """What a conversion did, and whether the result passed its accuracy check.

    `agreement` is on the held-out frames, by `measure`; None if there was nothing to judge by.

    `float_layers` maps each layer that stayed in FP32 to the reason. `speedup` is for I8 and BF16:
    measured on one thread of this CPU, against the original, each on the backend that runs it.
    """

    path: Path
    format: str
    passed: bool
    failure: str | None
    measure: str | None
    agreement: float | None
    tolerance: float
    frames: int
    held_out: int
    layers: int
    float_layers: Mapping[str, str]
    speedup: float | None
    warnings: tuple[str, ...]

    def __str__(self) -> str:
        converted = self.layers - len(self.float_layers)
        lines = [f"{self.path}: {converted} of {counted(self.layers, 'layer')} in {self.format}."]
        if self.agreement is not None:
            was_rounded = self.passed and 1 - self.agreement > self.tolerance + 1e-9
            rounding = ", rounded up to whole answers" if was_rounded else ""
            lines.append(
                f"{'Passed' if self.passed else 'FAILED'}: {self.agreement:.1%} ({self.measure}) "
                f"on {self.held_out} held-out frames of {self.frames}; the tolerance is "
                f"{self.tolerance:.1%}{rounding}."
            )
        if self.speedup:
            lines.append(f"Measured at {self.speedup:.2f}x FP32's speed on one thread of this CPU.")
        if self.float_layers:
            lines += ["", table(("kept in FP32", "because"), self.float_layers.items())]
        return "\n".join(lines)
