"""The record that every output format is written from."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from evo._util.text import redact_urls
from evo.engine.result import Result
from evo.frames.frame import Frame
from evo.tasks.task import Task


@dataclass(frozen=True)
class Record:
    """One frame's result or error, with the name of its source.

    task: the one that stores and draws the result's value, if not the writer's own.
    regions: the zones and lines to draw with it.
    skipped: whether an earlier frame's result was reused, or None in a run that skips none.
    """

    source: str
    result: Result | None = None
    error: BaseException | None = None
    frame: Frame | None = None
    dropped: int = 0
    task: Task | None = None
    regions: Sequence[Any] = ()
    skipped: bool | None = None

    @property
    def index(self) -> int | None:
        """The frame's number in its video, or None for an image."""
        return self.frame.index if self.frame else None

    def fields(self, task: Task) -> dict[str, Any]:
        """Return the columns of a JSON line or Parquet row, with None where one does not apply."""
        result = self.result
        return {
            "source": redact_urls(self.source),
            "frame": self.index,
            "time": self.frame and self.frame.time,
            "dropped": self.dropped,
            **({} if self.skipped is None else {"skipped": self.skipped}),
            "device": result and result.device,
            "simulated": result and result.simulated,
            "value": result and (self.task or task).to_json(result.value),
            "outputs": result
            and {name: _shape_and_dtype(output) for name, output in result.outputs.items()},
            "timing": result and dataclasses.asdict(result.timing),
            "error": self.error and str(self.error),
        }


def _shape_and_dtype(output: Any) -> dict[str, Any] | None:
    if not isinstance(output, np.ndarray):  # a sequence or a map
        return None
    return {"shape": output.shape, "dtype": output.dtype.name}
