"""The items and statistics that a pipeline returns."""

from dataclasses import dataclass
from typing import Any

from evo._util.text import table
from evo.scheduling.stats import Percentiles


@dataclass(frozen=True, eq=False)
class Item:
    """One frame's outcome. For a source's own error, `index` and `frame` are None.

    `dropped` counts the frames that a live source dropped since its last item.
    """

    source: str
    index: int | None
    frame: Any
    value: Any
    error: BaseException | None
    dropped: int


@dataclass(frozen=True)
class SourceStats:
    """One source's statistics. Each frame produced is delivered, dropped or still in flight.

    `skipped` counts the delivered frames that needed no inference, because nothing had moved.
    """

    produced: int
    delivered: int
    dropped: int
    errors: int
    rate: float  # frames delivered a second
    lag: Percentiles  # from a frame's arrival until its item is taken
    skipped: int = 0


class PipelineStats(dict[str, SourceStats]):
    """Statistics by source name, which print as a table."""

    def __str__(self) -> str:
        header = (
            "source",
            "produced",
            "delivered",
            "dropped",
            "skipped",
            "errors",
            "a second",
            "lag",
        )
        rows = [
            (name, s.produced, s.delivered, s.dropped, s.skipped, s.errors, f"{s.rate:.1f}", s.lag)
            for name, s in self.items()
        ]
        return f"{table(header, rows)}\nLag is p50/p95/p99 in ms."
