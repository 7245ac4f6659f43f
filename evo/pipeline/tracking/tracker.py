"""Gives each object an id that lasts from frame to frame.

The method is ByteTrack's (Zhang et al., 2022): tracks are matched first to the confident
detections, and then to the doubtful ones, which may keep a track alive but never start one.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from evo._util import checks
from evo._util.tensors import Array
from evo.errors import FrameError
from evo.pipeline.tracking.clock import Clock
from evo.pipeline.tracking.kalman import BoxFilters
from evo.tasks import drawing
from evo.tasks.context import Box
from evo.tasks.extended_detect import ExtendedDetection

_CONFIDENT_WITHIN = 0.1  # of the score that starts a track
_MIN_IOU = 0.2  # for a confident detection
_MIN_IOU_DOUBTFUL = 0.4
_MAX_GROWTH = 0.5  # of a box's size, on each side, when its position is uncertain
_VOTE_DECAY = 0.95  # for each sighting, so that a class which has really changed wins in the end


class Track(NamedTuple):
    """One object in one frame. `detection` is the record that it was matched to, mask and all.

    Its class is the one that it has mostly had, so a detector's flicker does not show.
    """

    id: int
    box: Box
    score: float
    class_id: int
    label: str
    detection: Any

    def draw(self, canvas: drawing.Canvas) -> None:
        """Draw the box with its id, and any mask or keypoints, in a colour of the id's own."""
        label = f"#{self.id} {self.label}"
        if isinstance(self.detection, ExtendedDetection):
            drawing.draw_record(canvas, replace(self.detection, class_id=self.id, label=label))
        else:
            canvas.draw_box(self.box, drawing.caption(label, self.score), self.id)


@dataclass(slots=True)
class _Object:
    """What is remembered of an object, besides its filter."""

    seen_at: float
    id: int | None = None  # until it has been seen twice
    missed: bool = False  # in the last frame
    votes: dict[tuple[int, str], float] = field(default_factory=dict)

    def vote(self, detection: Any) -> tuple[int, str]:
        """Count a detection's class, and return the class and label that lead."""
        seen = detection.class_id, detection.label
        if len(self.votes) > 1 or seen not in self.votes:
            self.votes = {kind: v * _VOTE_DECAY for kind, v in self.votes.items() if v > 0.01}
            self.votes[seen] = self.votes.get(seen, 0) + detection.score
            return max(self.votes, key=self.votes.__getitem__)
        self.votes[seen] = self.votes[seen] * _VOTE_DECAY + detection.score
        return seen


class Tracker:
    """Follows the objects of one source. Give it the frames in order, from one thread at a time.

    score: the least that a detection must score to start a track. Those below only continue one.
    patience: the seconds for which an object that is not seen keeps its id.
    """

    def __init__(self, *, score: float = 0.6, patience: float = 1.0) -> None:
        # SciPy is slow to import, which should delay neither a command without tracks nor a frame.
        from evo.pipeline.tracking.assignment import pair_boxes

        self._pair_boxes = pair_boxes
        self._score = checks.number("score", score, 0, 1)
        self._patience = checks.number("patience", patience, 0, 3600)
        self._clock = Clock("Tracker")
        self._filters = BoxFilters()
        self._objects: list[_Object] = []
        self._last_id = 0

    def update(self, detections: Iterable[Any], time: float | None) -> list[Track]:
        """Take one frame's detections, masks or poses, and return a Track for each known object.

        `time` is the frame's, in seconds. After the first frame, a new object is known only from
        its second sighting in a row, so that one false detection takes no id.
        """
        detections, boxes, scores = _checked(detections)
        is_first_frame = self._clock.now is None
        now, seconds = self._clock.advance(time)
        self._forget(now)
        self._filters.predict(min(seconds, max(self._patience, 1.0)))
        pairs = self._match(boxes, scores)
        if pairs:
            self._filters.correct(list(pairs.values()), boxes[list(pairs)])
        self._mark_missed(set(pairs.values()))

        tracks, new = [], []
        for column, detection in enumerate(detections):
            if column in pairs:
                tracks.append(self._sight(self._objects[pairs[column]], detection, now))
            elif scores[column] >= self._score:
                new.append(column)
                self._objects.append(_Object(now))
                if is_first_frame:
                    tracks.append(self._sight(self._objects[-1], detection, now))
                else:
                    self._objects[-1].vote(detection)
        if new:
            self._filters.add(boxes[new])
        return tracks

    def _mark_missed(self, matched: set[int]) -> None:
        rows = [
            row for row, known in enumerate(self._objects) if not (known.missed or row in matched)
        ]
        for row in rows:
            self._objects[row].missed = True
        if rows:
            self._filters.stop_growing(rows)

    def _forget(self, now: float) -> None:
        """Drop the objects that have been missed for too long, or were only ever seen once."""
        rows = [
            row
            for row, known in enumerate(self._objects)
            if not known.missed or (known.id and now - known.seen_at <= self._patience)
        ]
        if len(rows) < len(self._objects):
            self._objects = [self._objects[row] for row in rows]
            self._filters.keep(rows)

    def _match(self, boxes: Array, scores: list[float]) -> dict[int, int]:
        """Return the row of the object that each matched detection belongs to, by detection."""
        predicted, pairs, taken = self._filters.boxes(), {}, set()

        def match(rows: list[int], columns: list[int], min_iou: float, grow: bool = False) -> None:
            rows = [row for row in rows if row not in taken]
            columns = [column for column in columns if column not in pairs]
            if not rows or not columns:
                return
            ours, theirs = predicted[rows], boxes[columns]
            if grow:
                growth = np.minimum(self._filters.uncertainty()[rows], _MAX_GROWTH)
                ours, theirs = _grown(ours, growth[:, None]), _grown(theirs, growth.max())
            for row, column in self._pair_boxes(ours, theirs, min_iou):
                pairs[columns[column]] = rows[row]
                taken.add(rows[row])

        threshold = self._score - _CONFIDENT_WITHIN
        confident = [column for column, score in enumerate(scores) if score >= threshold]
        doubtful = [column for column, score in enumerate(scores) if score < threshold]
        confirmed = [row for row, known in enumerate(self._objects) if known.id]
        tentative = [row for row, known in enumerate(self._objects) if not known.id]
        just_seen = [row for row, known in enumerate(self._objects) if not known.missed]
        match(confirmed, confident, _MIN_IOU)
        match(tentative, confident, _MIN_IOU)
        match(confirmed, doubtful, _MIN_IOU_DOUBTFUL)
        match(tentative, doubtful, _MIN_IOU_DOUBTFUL)
        # At a low frame rate, a quick object may have left its predicted box altogether.
        match(just_seen, confident, _MIN_IOU, grow=True)
        return pairs

    def _sight(self, known: _Object, detection: Any, now: float) -> Track:
        if known.id is None:
            known.id = self._last_id = self._last_id + 1
        known.seen_at, known.missed = now, False
        class_id, label = known.vote(detection)
        return Track(known.id, detection.box, detection.score, class_id, label, detection)


def _checked(detections: Iterable[Any]) -> tuple[list[Any], Array, list[float]]:
    """Return the detections as a list, with their boxes and scores, or raise FrameError."""
    try:
        records = list(detections)
        rows = [(record.box, record.score, record.class_id, record.label) for record in records]
        boxes = np.array([row[0] for row in rows], np.float64).reshape(len(rows), 4)
        scores = [float(row[1]) for row in rows]
    except (AttributeError, TypeError, ValueError):
        raise FrameError(
            "A Tracker takes a list of records with a box, a score, a class_id and a label, such "
            f"as the `value` of a Result from Detect, Segment or Pose; not {detections!r:.60}."
        ) from None
    if not math.isfinite(boxes.sum() + sum(scores)) or (boxes[:, 2:] < boxes[:, :2]).any():
        raise FrameError("A Tracker needs finite scores, and finite boxes of x1, y1, x2, y2.")
    return records, boxes, scores


def _grown(boxes: Array, share: Array | float) -> Array:
    """Return boxes that are larger on each side by a share of their size."""
    margins = (boxes[:, 2:] - boxes[:, :2]) * share
    return np.concatenate([boxes[:, :2] - margins, boxes[:, 2:] + margins], axis=1)
