"""A frame's outcome, as a line of JSON or a row of a table."""

import dataclasses
import json
from dataclasses import dataclass
from typing import Any

import numpy as np

from evo.cli.console import printable
from evo.frames.frame import Frame
from evo.result import Result
from evo.tasks.classify import Prediction
from evo.tasks.detect import Detection
from evo.text import labelled, redacted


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

    def json(self) -> str:
        """Every line has the same fields, null where they do not apply."""
        result = self.result
        fields = {
            "source": redacted(self.source),
            "frame": self.index,
            "time": self.frame and self.frame.time,
            "dropped": self.dropped,
            "device": result and result.device,
            "simulated": result and result.simulated,
            "value": result and result.value and [each._asdict() for each in result.value],
            "outputs": result and {name: _outline(each) for name, each in result.outputs.items()},
            "timing": result and dataclasses.asdict(result.timing),
            "error": self.error and str(self.error),
        }
        return json.dumps(fields)

    def cells(self) -> tuple[str, str, str]:
        place = printable(redacted(self.source) + f" #{self.index}" * (self.index is not None))
        if self.result is None:
            return place, "-", "failed"
        device = labelled(self.result.device, self.result.simulated)
        return place, device, printable(_summary(self.result))


def _outline(output: Any) -> dict[str, Any] | None:
    if not isinstance(output, np.ndarray):  # a sequence or a map
        return None
    return {"shape": output.shape, "dtype": output.dtype.name}


def _summary(result: Result) -> str:
    if result.value is None:
        return ", ".join(
            f"{name} {getattr(each, 'shape', '')}" for name, each in result.outputs.items()
        )
    return ", ".join(map(caption, result.value)) or "nothing"


def caption(each: Prediction | Detection) -> str:
    return f"{each.label.partition(',')[0]} {each.score:.0%}"
