"""Charts: of error by layer, and of speed by instances."""

from pathlib import Path
from typing import TYPE_CHECKING

from evo._util import checks
from evo._util.atomic import check_writable, replacing
from evo.errors import ConfigError

if TYPE_CHECKING:
    from evo.analysis.compare.report import Comparison
    from evo.analysis.measure.bench import Bench

try:
    from matplotlib.backend_bases import FigureCanvasBase
    from matplotlib.figure import Figure
except ImportError:
    raise ConfigError("Charts need matplotlib: install Evo's `plot` extra.") from None

_FLOOR = 1e-7  # float32's own rounding, and a place on a log axis for an error of 0


def check_chart(path: Path) -> None:
    checks.choice("file type", _format(path), FigureCanvasBase.get_supported_filetypes())
    check_writable(path)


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
    _save(figure, path)


def plot_bench(report: "Bench", path: Path) -> None:
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    rate, wait = figure.subplots(1, 2)
    for mode in dict.fromkeys(row.run_mode for row in report.rows):
        rows = [row for row in report.rows if row.run_mode == mode]
        counts = [row.instances for row in rows]
        rate.plot(counts, [row.fps for row in rows], marker="o", label=mode)
        wait.plot(counts, [row.latency.p50 * 1e3 for row in rows], marker="o")
    for axes, label in (rate, "frames a second"), (wait, "median latency, ms"):
        axes.set(xlabel="instances", ylabel=label, xticks=counts)
        axes.set_ylim(0, axes.get_ylim()[1] * 1.1)
        axes.grid(alpha=0.3)
    rate.legend()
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
