"""Draws the charts of `evo compare` and `evo bench`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from evo._util import checks
from evo._util.atomic import check_writable, replacing
from evo._util.options import advice
from evo._util.requirements import extra_advice
from evo.errors import ConfigError

if TYPE_CHECKING:
    from evo.analysis.measure.bench import Bench

try:
    from matplotlib.backend_bases import FigureCanvasBase
    from matplotlib.figure import Figure
except ImportError:
    raise ConfigError(f"Charts need matplotlib: {extra_advice('plot')}.") from None

_FLOOR = 1e-7  # float32's own rounding, and a place on a log axis for an error of 0


def check_chart(path: Path) -> None:
    """Raise ConfigError unless a chart can be written to `path`."""
    checks.choice("file type", _format(path), FigureCanvasBase.get_supported_filetypes())
    check_writable(path)


class LayerPoint(NamedTuple):
    """One layer's error, and whether it has NaN or infinity on one side only."""

    name: str
    distance: float
    mismatched: bool


def plot_layers(
    layers: Sequence[LayerPoint], suspect: str | None, simulated: bool, path: Path
) -> None:
    """Draw each layer's error, and mark overflows and the first suspect."""
    if not layers:
        raise ConfigError(f"There is no layer to draw; add {advice('layers=True', '--layers')}.")
    figure = Figure(figsize=(10, 4.5), layout="constrained")
    axes = figure.subplots()
    distances = [max(layer.distance, _FLOOR) for layer in layers]
    axes.semilogy(distances, marker=".")
    overflowing = [index for index, layer in enumerate(layers) if layer.mismatched]
    if overflowing:
        heights = [distances[index] for index in overflowing]
        axes.plot(overflowing, heights, "rx", label="NaN or infinity on one side")
    for index, layer in enumerate(layers):
        if layer.name == suspect:
            label = f"first suspect: {layer.name}".replace("$", r"\$")
            axes.axvline(index, color="darkorange", linestyle="--", label=label)
            axes.legend()
    axes.set_title("Error by layer (simulated device)" if simulated else "Error by layer")
    axes.set(xlabel="layer, in the graph's order", ylabel="relative Euclidean distance")
    axes.grid(alpha=0.3)
    _save(figure, path)


def plot_bench(report: "Bench", path: Path) -> None:
    """Draw throughput and latency against the number of instances."""
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    fps_axes, latency_axes = figure.subplots(1, 2)
    for mode in dict.fromkeys(row.run_mode for row in report.rows):
        rows = [row for row in report.rows if row.run_mode == mode]
        counts = [row.instances for row in rows]
        fps_axes.plot(counts, [row.fps for row in rows], marker="o", label=mode)
        latency_axes.plot(counts, [row.latency.p50 * 1e3 for row in rows], marker="o")
    for axes, label in (fps_axes, "frames a second"), (latency_axes, "median latency, ms"):
        axes.set(xlabel="instances", ylabel=label, xticks=counts)
        axes.set_ylim(0, axes.get_ylim()[1] * 1.1)
        axes.grid(alpha=0.3)
    fps_axes.legend()
    figure.suptitle(report.title, parse_math=False)
    _save(figure, path)


def _format(path: Path) -> str:
    return path.suffix[1:].lower() or "png"


def _save(figure: Figure, path: Path) -> None:
    try:
        with replacing(path) as partial:
            figure.savefig(partial, format=_format(path))
    except (OSError, ValueError) as error:
        raise ConfigError(f"Cannot write {path}: {getattr(error, 'strerror', error)}") from None
