"""Gives each object an id that lasts from frame to frame.

Boxes are kept in the pixels of the first picture, so a change of its size does not move them.
"""

import math
from collections import deque
from collections.abc import Iterable, Mapping
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np

from evo._util import checks
from evo._util.tensors import Array
from evo.cameras.tracking.appearance import Appearance
from evo.cameras.tracking.attributes import Answers, Attributes
from evo.cameras.tracking.clock import Clock
from evo.cameras.tracking.kalman import BoxFilters
from evo.cameras.tracking.known_object import KnownObject
from evo.cameras.tracking.track import Provenance, Size, Track
from evo.engine.engine import Engine
from evo.errors import FrameError
from evo.frames.frame import Frame
from evo.tasks.context import Box
from evo.tasks.oriented import OrientedDetection

_SURE_SCORE = 0.6  # from which two sightings in a row earn an id
_STEADY_SIGHTINGS = 4  # that earn an id at any score
_MAX_MISSES = 1  # in a row, for an object that has no id yet
_PATH_FRAMES = 4  # through which a quick object's path is looked for


class _Stray(NamedTuple):
    """A sighting that no track accounts for."""

    known: KnownObject
    time: float
    box: Box


class Tracker:
    """Follows the objects of one source. Give it the frames in order, from one thread at a time.

    score: the least that a detection must score to start a track. Those below only continue one.
        By default, whatever is detected steadily is tracked.
    patience: the seconds for which an object that is not seen keeps its id.
    appearance: an Embed engine. An object that comes back gets its old id if the cosine of their
        embeddings reaches `similarity`, and it was seen in the last `remember` seconds. With
        people, this goes by their clothes.
    attributes: engines by name. Each runs on a few crops of a track, and what it mostly says is
        in the `attributes` of tracks and events.
    """

    def __init__(
        self,
        *,
        score: float | None = None,
        patience: float = 1.0,
        appearance: Engine | None = None,
        similarity: float = 0.93,
        remember: float = 600.0,
        attributes: Mapping[str, Engine] | None = None,
    ) -> None:
        # SciPy is slow to import, which should delay neither a command without tracks nor a frame.
        from evo.cameras.tracking.matching import match_detections
        from evo.cameras.tracking.quick import straight_paths

        self._match, self._straight_paths = match_detections, straight_paths
        self._min_score = -math.inf if score is None else checks.number("score", score, 0, 1)
        self._sure_score = _SURE_SCORE if score is None else self._min_score
        self._patience = checks.number("patience", patience, 0, 3600)
        limits = (
            checks.number("similarity", similarity, 0, 1),
            checks.positive("remember", remember),
        )
        self._appearance = None
        if appearance is not None:
            self._appearance = Appearance(appearance, *limits, self._give_id)
        self._attributes = Attributes(attributes) if attributes else None
        self._clock = Clock("Tracker", self._patience)
        self._filters = BoxFilters()
        self._objects: list[KnownObject] = []
        self._strays = deque[list[_Stray]](maxlen=_PATH_FRAMES)  # by frame, newest first
        self._first_size: Size | None = None
        self._scale = 1.0, 1.0
        self._last_id = self._last_provisional_id = 0

    def update(
        self, detections: Iterable[Any], time: float | None, frame: Frame | None = None
    ) -> list[Track]:
        """Take one frame's detections, masks or poses, and return a Track for each known object.

        `time` is the frame's, in seconds. With the `frame`, tracks, zones and lines follow the
        picture's size. A new object is known only once it has been seen again, so that one false
        detection takes no id.
        """
        detections, boxes, scores = checked_detections(detections)
        size = _size_of(frame)
        if frame is None and (self._appearance or self._attributes):
            raise FrameError(
                "A Tracker with engines needs each frame, as in "
                "tracker.update(detections, frame.time, frame)."
            )
        is_first_frame = self._clock.now is None
        now = self._clock.advance(time)
        if size:
            first = self._first_size = self._first_size or size
            self._scale = first[0] / size[0], first[1] / size[1]
        in_frame, boxes = boxes, boxes * (self._scale * 2)
        self._forget()
        seconds = min(self._clock.step, max(self._patience, 1.0))
        self._filters.predict(seconds)

        overdue, corners = now - self._patience, _corners_of(detections)
        pairs, unmatched = self._match(
            self._objects, self._filters, boxes, scores, corners, self._sure_score, overdue, seconds
        )
        if pairs:
            self._filters.correct(list(pairs.values()), boxes[list(pairs)])
        self._mark_missed(set(pairs.values()))
        if new := [column for column in unmatched if scores[column] >= self._min_score]:
            pairs |= {column: row for row, column in enumerate(new, len(self._objects))}
            self._objects += [KnownObject() for _ in new]
            self._filters.add(boxes[new])

        pairs, box_list = dict(sorted(pairs.items())), boxes.tolist()
        for column, row in pairs.items():
            known = self._objects[row]
            if known.id is None and self._earns_id(known, scores[column], is_first_frame):
                known.id = self._new_id()
            known.see(detections[column], tuple(box_list[column]), now, self._clock.watched)
        if seconds or is_first_frame:
            self._follow_quick_objects(list(pairs.values()), now, seconds)
        seen = {column: self._objects[row] for column, row in pairs.items()}
        seen = {column: known for column, known in seen.items() if known.id}
        if frame and self._attributes:
            answers = {column: known.answers for column, known in seen.items()}
            self._attributes.look(answers, in_frame, frame, now)
        provenance = Provenance(self._first_size, self._scale)
        tracks = {column: seen[column].report(detections[column], provenance) for column in seen}
        if frame and self._appearance:
            return self._appearance.identify(tracks, in_frame, frame, now)
        return list(tracks.values())

    def _earns_id(self, known: KnownObject, score: float, is_first_frame: bool) -> bool:
        """Return whether a new sighting, with this score, gives an object its id."""
        if is_first_frame:
            return score >= self._sure_score
        return known.was_sure(self._sure_score) or known.sightings + 1 >= _STEADY_SIGHTINGS

    def _new_id(self) -> int:
        if self._appearance:
            self._last_provisional_id -= 1
            return self._last_provisional_id
        self._last_id += 1
        return self._last_id

    def _give_id(self, provisional: int, earlier: int | None) -> int:
        """Replace a provisional id with an earlier object's, or else with a new one."""
        self._last_id += earlier is None
        id = earlier or self._last_id
        for known in self._objects:
            if known.id == id:  # still looked for where it was last seen
                known.retire()
            elif known.id == provisional:
                known.id = id
        return id

    def _follow_quick_objects(self, seen: list[int], now: float, seconds: float) -> None:
        """Give an id to each object just seen that ends a straight path of strays."""
        rows = [row for row in seen if self._objects[row].is_stray]
        self._strays.appendleft([_Stray(self._objects[r], now, self._objects[r].box) for r in rows])
        frames = ([stray for stray in frame if stray.known.is_stray] for frame in self._strays)
        strays = list(takewhile(bool, frames))
        if len(strays) < _PATH_FRAMES - 1:
            return
        boxes = [np.array([stray.box for stray in frame]) for frame in strays]
        just_named = {stray.known.id: row for row, stray in enumerate(strays[1]) if stray.known.id}
        links = [just_named.get(stray.known.id or 0, -1) for stray in strays[0]]
        for path in self._straight_paths(boxes, [frame[0].time for frame in strays], links):
            last, *earlier = (frame[row] for frame, row in zip(strays, path, strict=False))
            if len(path) < _STEADY_SIGHTINGS and last.known.score < self._sure_score:
                continue
            first = earlier[-1].known
            first_id = None if first.unreported else first.id  # the first frame gives ids at once
            for stray in earlier:
                if stray.known is not last.known:
                    stray.known.retire()
            sightings = [(stray.time, stray.box) for stray in reversed(earlier)]
            last.known.unreported = sightings[1:] if first_id else sightings
            last.known.id = first_id or last.known.id or self._new_id()
            last.known.sightings = len(path)
            self._filters.launch(rows[path[0]], earlier[0].box, last.box, seconds)

    def _mark_missed(self, matched: set[int]) -> None:
        rows = [row for row in range(len(self._objects)) if row not in matched]
        for row in rows:
            self._objects[row].misses += 1
        if rows:
            self._filters.stop_growing(rows)

    def _forget(self) -> None:
        """Drop the objects that have been missed for too long."""

        def is_lost(known: KnownObject) -> bool:
            if known.id is None:
                return known.misses > _MAX_MISSES
            return bool(known.misses) and self._clock.has_given_up(known.watched)

        rows = [row for row, known in enumerate(self._objects) if not is_lost(known)]
        self._keep(rows)
        if self._clock.after_long_outage:
            self._forget_all()

    def _forget_all(self) -> None:
        self._keep([])
        self._strays.clear()

    def _keep(self, rows: list[int]) -> None:
        if len(rows) < len(self._objects):
            self._objects = [self._objects[row] for row in rows]
            self._filters.keep(rows)


# ruff: disable[SLF001] (these are functions so that they are no public names)
def forget_objects(tracker: Tracker) -> None:
    """Make a tracker give new ids to whatever it sees next."""
    tracker._forget_all()


def waiting_tracks(tracker: Tracker) -> list[Track]:
    """Return the objects that are waiting to be recognised, when no more frames will come."""
    return tracker._appearance.release() if tracker._appearance else []


def last_id(tracker: Tracker) -> int:
    return tracker._last_id


def number_after(tracker: Tracker, id: int) -> None:
    """Make a tracker give new objects only ids above this one."""
    tracker._last_id = max(tracker._last_id, id)


def continue_tracker(tracker: Tracker, old: Tracker) -> None:
    """Give a new tracker the objects of one that has stopped. Their settings may differ."""
    tracker._clock.continue_from(old._clock)
    tracker._objects, tracker._filters, tracker._strays = old._objects, old._filters, old._strays
    tracker._first_size = old._first_size
    appearance, earlier = tracker._appearance, old._appearance
    if appearance and earlier and appearance.engine is earlier.engine:
        appearance.looks = earlier.looks
    engines = [each._attributes and each._attributes.engines for each in (tracker, old)]
    if engines[0] != engines[1]:
        for known in tracker._objects:
            known.answers = Answers()


# ruff: enable[SLF001]


def checked_detections(detections: Iterable[Any]) -> tuple[list[Any], Array, list[float]]:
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


def _corners_of(detections: list[Any]) -> Array | None:
    """Return the corners of oriented boxes, or None for any other detections."""
    if not detections or not all(isinstance(each, OrientedDetection) for each in detections):
        return None
    return np.array([each.corners for each in detections])


def _size_of(frame: Any) -> Size | None:
    if frame is None:
        return None
    if not isinstance(frame, Frame):
        raise FrameError(
            f"A Tracker's frame is an evo.Frame, not a {type(frame).__name__}. Wrap an array, as "
            'in evo.Frame(array, "bgr").'
        )
    return frame.width, frame.height
