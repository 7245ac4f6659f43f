"""A frame's outcome, with the fields that JSON Lines and Parquet share."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np

from evo._util.text import redacted
from evo.engine.result import Result
from evo.frames.frame import Frame


@dataclass(frozen=True)
class Record:
    source: str
    result: Result | None = None
    error: BaseException | None = None
    frame: Frame | None = None
    dropped: int = 0

    @property
    def index(self) -> int | None:
        """The frame's number in its video. None for an image."""
        return self.frame.index if self.frame else None

    def fields(self) -> dict[str, Any]:
        """Every record has the same ones, None where they do not apply."""
        result = self.result
        return {
            "source": redacted(self.source),
            "frame": self.index,
            "time": self.frame and self.frame.time,
            "dropped": self.dropped,
            "device": result and result.device,
            "simulated": result and result.simulated,
            "value": result and _value(result.value),
            "outputs": result and {name: _outline(each) for name, each in result.outputs.items()},
            "timing": result and dataclasses.asdict(result.timing),
            "error": self.error and str(self.error),
        }


def _outline(output: Any) -> dict[str, Any] | None:
    if not isinstance(output, np.ndarray):  # a sequence or a map
        return None
    return {"shape": output.shape, "dtype": output.dtype.name}


def _value(value: Any) -> Any:
    if isinstance(value, list):
        return [each._asdict() if hasattr(each, "_asdict") else each for each in value]
    return value
