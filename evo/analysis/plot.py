"""A chart of error by layer."""

from pathlib import Path
from typing import TYPE_CHECKING

from evo.atomic import replacing
from evo.errors import ConfigError

if TYPE_CHECKING:
    from evo.analysis.comparison import Comparison

try:
    from matplotlib.figure import Figure
except ImportError:
    raise ConfigError("Charts need matplotlib: install Evo's `plot` extra.") from None

_FLOOR = 1e-7  # float32's own rounding, and a place on a log axis for an error of 0


def plot_layers(report: "Comparison", path: Path) -> None:
    if not report.layers:
        raise ConfigError("There is no layer to draw; compare with layers=True.")
    figure = Figure(figsize=(10, 4.5), layout="constrained")
    axes = figure.subplots()
    distances = [max(layer.distance, _FLOOR) for layer in report.layers]
    axes.semilogy(distances, marker=".")
    if bad := [n for n, layer in enumerate(report.layers) if layer.mismatched]:
        axes.plot(bad, [distances[n] for n in bad], "rx", label="NaN or infinity on one side")
    for n, layer in enumerate(report.layers):
        if layer.name == report.suspect:
            label = f"first suspect: {layer.name}".replace("$", r"\$")
            axes.axvline(n, color="darkorange", linestyle="--", label=label)
            axes.legend()
    axes.set_title("Error by layer" + " (simulated device)" * report.simulated)
    axes.set(xlabel="layer, in the graph's order", ylabel="relative Euclidean distance")
    axes.grid(alpha=0.3)
    try:
        with replacing(path) as partial:
            figure.savefig(partial, format=path.suffix[1:] or "png")
    except (OSError, ValueError) as error:
        raise ConfigError(f"Cannot write {path}: {getattr(error, 'strerror', error)}") from None
