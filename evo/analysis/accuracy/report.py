"""What an evaluation finds, and its tables."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from evo._util.text import counted, escape_unprintable, table

Metrics = dict[str, float]

_IN_TABLES = "AP", "AP50", "top1", "top5"  # and the same of masks and poses


class Scores(NamedTuple):
    metrics: Metrics
    classes: dict[str, Metrics]
    notes: list[str]


@dataclass(frozen=True)
class Evaluation:
    """An engine's accuracy on some labelled images. Each metric is from 0 to 1.

    metrics: `top1` and `top5`; or `AP`, `AP50` and `AP75` of boxes, AP by size, and the first
        three again after `mask_`, `pose_` or `oriented_`.
    classes: by the name of each class in the labels, its own metrics.
    images: how many were scored.
    failed: by its path, why an image gave no answer. It is scored as one in which nothing is found.
    notes: what was left out or assumed.
    """

    metrics: Metrics
    classes: dict[str, Metrics]
    images: int
    failed: dict[str, str]
    notes: list[str]

    def __str__(self) -> str:
        scores = metrics_table("", {counted(self.images, "image"): self.metrics})
        return "\n".join([scores, *map(escape_unprintable, self.notes)])


def metrics_table(title: str, rows: Mapping[str, Metrics], **columns: Mapping[str, str]) -> str:
    """Return a table of the main metrics as percentages, with more columns by row after them."""
    names = _main_names(rows.values())
    cells = [
        [
            escape_unprintable(row),
            *(f"{100 * metrics[name]:.1f}" if name in metrics else "-" for name in names),
            *(column[row] for column in columns.values()),
        ]
        for row, metrics in rows.items()
    ]
    return table([title, *names, *columns], cells)


def _main_names(rows: Iterable[Metrics]) -> list[str]:
    names = dict.fromkeys(name for metrics in rows for name in metrics)
    return [name for name in names if name.rpartition("_")[2] in _IN_TABLES]
