"""Attributes of tracks: what other engines make of a few crops of each."""

import math
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from evo._util.tensors import Array
from evo.cameras.tracking import crops
from evo.engine.engine import Engine
from evo.errors import ConfigError
from evo.frames.frame import Frame
from evo.tasks.task import to_builtins

_CLEAR_CROPS, _OTHER_CROPS = 5, 3  # at most, for each track
_INTERVAL_S = 0.3  # between two, so that they differ
_WEIGHT_OF_NOTHING = 0.5  # of a crop in which a detector finds nothing, against a label's score


@dataclass(slots=True)
class Answers:
    """What the engines have said of one object. Once it has had a clear crop, only those count."""

    values: dict[str, Any] = field(default_factory=dict)  # as they are settled, by name
    votes: dict[str, list[tuple[Any, float]]] = field(default_factory=dict)  # with their weights
    clear_crops: int = 0
    other_crops: int = 0
    cropped_at: float = -math.inf


class Attributes:
    """Runs each of some engines on a track's first crop, and then on a few clear ones."""

    def __init__(self, engines: object) -> None:
        if not isinstance(engines, Mapping) or not all(isinstance(name, str) for name in engines):
            raise ConfigError(
                'attributes takes engines by name, as in {"helmet": engine}, '
                f"not {engines!r:.60}."
            )
        self.engines: dict[str, Engine] = {
            name: crops.checked_engine(f"the attribute {name!r}", engine)
            for name, engine in engines.items()
        }

    def look(self, seen: Mapping[int, Answers], boxes: Array, frame: Frame, now: float) -> None:
        """Update the answers of the objects that are due a crop. Each is by its row of `boxes`."""
        rows = [
            row for row, answers in seen.items() if _takes_crop(answers, row, boxes, frame, now)
        ]
        for name, engine in self.engines.items():
            role = f"the attribute {name!r}"
            for position, value in crops.run_on_crops(role, engine, frame, boxes[rows]).items():
                answers = seen[rows[position]]
                votes = answers.votes.setdefault(name, [])
                votes.append(_vote(value))
                answers.values = answers.values | {name: _settle(votes)}  # tracks hold the old one


def _takes_crop(answers: Answers, row: int, boxes: Array, frame: Frame, now: float) -> bool:
    """Return whether to crop an object in this frame, and if so, count the crop."""
    if answers.clear_crops == _CLEAR_CROPS or now - answers.cropped_at < _INTERVAL_S - 1e-9:
        return False
    if not crops.has_pixels(boxes[row], frame):
        return False
    if crops.is_cut_off(boxes[row], frame) or crops.is_covered(row, boxes):
        if answers.clear_crops or answers.other_crops == _OTHER_CROPS:
            return False
        answers.other_crops += 1
    else:
        if not answers.clear_crops:
            answers.votes.clear()
        answers.clear_crops += 1
    answers.cropped_at = now
    return True


def _vote(value: Any) -> tuple[Any, float]:
    """Return what one crop's value says, and its weight: of records, the best label and score."""
    if isinstance(value, list) and all(hasattr(record, "label") for record in value):
        best = max(value, key=lambda record: record.score, default=None)
        return (None, _WEIGHT_OF_NOTHING) if best is None else (best.label, best.score)
    return to_builtins(value), 1.0


def _settle(votes: Sequence[tuple[Any, float]]) -> Any:
    """Return the median of measurements, or else the value with the most weight."""
    values = [value for value, _ in votes]
    if all(isinstance(value, float) for value in values):
        return statistics.median(values)
    weights = defaultdict[str, float](float)
    for value, weight in votes:
        weights[repr(value)] += weight
    return max(reversed(values), key=lambda value: weights[repr(value)])
