"""The report that `evo.compare` returns."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from evo._util.text import counted, plain, table

Metrics = Mapping[str, Any]


@dataclass(frozen=True)
class LayerComparison:
    """The error of one inner tensor."""

    name: str  # of the tensor
    op: str
    metrics: Metrics
    mismatched: int  # elements that are NaN or infinite on one side alone

    @property
    def distance(self) -> float:
        return float(self.metrics["RelativeEuclideanDistance"])


@dataclass(frozen=True)
class Comparison:
    """The result of comparing two engines or two arrays.

    It passes if `agreement`, by `measure`, is at least `required` and nothing is `mismatched`.
    `metrics` cover all outputs together, and `outputs` has them for each. `suspect` is the first of
    `layers` where the error grows or overflows.
    """

    passed: bool
    measure: str
    agreement: float
    required: float
    mismatched: int
    metrics: Metrics
    outputs: Mapping[str, Metrics] = field(default_factory=dict)
    frames: int = 0
    simulated: bool = False
    layers: tuple[LayerComparison, ...] = ()
    suspect: str | None = None
    notes: tuple[str, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        """Return the report as JSON-ready values. An infinite metric becomes None."""
        return dict(plain(self))

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draw error by layer in an image file. Needs the `plot` extra."""
        from evo.analysis.plot import LayerPoint, plot_layers

        points = [LayerPoint(x.name, x.distance, bool(x.mismatched)) for x in self.layers]
        plot_layers(points, self.suspect, self.simulated, Path(path))

    def __str__(self) -> str:
        columns = self.outputs or {"value": self.metrics}
        rows = [
            [name, *(_cell(column[name]) for column in columns.values())] for name in self.metrics
        ]
        parts = [table(("metric", *columns), rows)]
        if self.layers:
            header = "layer", "operator", "distance", "cosine", "max error", ""
            parts.append(table(header, map(self._layer_row, self.layers)))
        return "\n\n".join([*parts, self._summary()])

    def _layer_row(self, layer: LayerComparison) -> list[str]:
        shown = "RelativeEuclideanDistance", "CosineSimilarity", "MaxAbsoluteError"
        note = f"{layer.mismatched:,} not finite " if layer.mismatched else ""
        if layer.name == self.suspect:
            note += "<- first"
        return [layer.name, layer.op, *(_cell(layer.metrics[name]) for name in shown), note]

    def _summary(self) -> str:
        where = f" over {counted(self.frames, 'frame')}" if self.frames else ""
        if self.simulated:
            where += ", on a simulated device"
        lines = [
            f"{'Passed' if self.passed else 'FAILED'}: {self.agreement:.1%} ({self.measure})"
            f"{where}; {self.required:.1%} is required."
        ]
        if self.mismatched:
            lines.append(
                f"NaN or infinity on one side alone: {counted(self.mismatched, 'element')}."
            )
        if self.suspect:
            what = "first overflow is" if self.mismatched else "error first grows"
            lines.append(f"The {what} at {self.suspect}.")
        return "\n".join([*lines, *self.notes])


def _cell(value: Any) -> str:
    if isinstance(value, Mapping):
        return " against ".join(
            f"{side['mean']:.4g} +- {side['std']:.4g}" for side in value.values()
        )
    return f"{value:.6g}"
