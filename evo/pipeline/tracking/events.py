"""The Event record, and what zones and lines have in common."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from evo._util import checks
from evo.errors import ConfigError, FrameError
from evo.pipeline.tracking.clock import Clock

Point = tuple[float, float]
ANCHORS = ("bottom", "center")
REGION_COLOR = (255, 214, 0)  # yellow, in which zones and lines are drawn


class Event(NamedTuple):
    """Something that an object did at a zone or a line.

    source: the camera's name, or None straight from a Zone or a Line.
    time: when it happened, in the source's seconds. It is reported a moment later, once it is sure.
    name: the zone's or the line's.
    kind: enter or leave for a zone; in or out for a line.
    id, label: the track's.
    seconds: for leave, how long the object stayed.
    utc: for a live source, `time` as an ISO 8601 date and time.
    """

    source: str | None
    time: float
    name: str
    kind: str
    id: int
    label: str
    seconds: float | None = None
    utc: str | None = None


@dataclass(slots=True)
class Sighting:
    """Where and when an object was last seen."""

    id: int
    label: str
    point: Point
    size: float  # the geometric mean of its box's sides
    time: float


State = TypeVar("State")


class EventSource(Generic[State]):
    """Follows the tracks of one source, keeping a `State` for each, and reports events."""

    def __init__(self, name: str, anchor: str, patience: float) -> None:
        if not isinstance(name, str) or not name:
            raise ConfigError(f"A {type(self).__name__} starts with its name, not {name!r:.60}.")
        self.name = name
        self.anchor = checks.choice("anchor", anchor, ANCHORS)
        self.patience = checks.number("patience", patience, 0, 3600)
        self._clock = Clock(type(self).__name__)
        self._objects: dict[int, tuple[Sighting, State]] = {}

    def update(self, tracks: Iterable[Any], time: float | None) -> list[Event]:
        """Take one frame's tracks and its time in seconds, and return the events now certain."""
        try:
            seen = [(track.id, track.label, self._locate(track.box)) for track in tracks]
        except (AttributeError, TypeError, ValueError):
            raise FrameError(
                f"A {type(self).__name__} takes what Tracker.update returns, not {tracks!r:.60}."
            ) from None
        now, _ = self._clock.advance(time)
        events: list[Event] = []
        for id, label, (point, size) in seen:
            sighting = Sighting(id, label, point, size, now)
            last, state = self._objects.get(id) or (sighting, self._first_state(sighting))
            self._objects[id] = sighting, state
            events += self._move(state, last, sighting)
        for id, (last, state) in list(self._objects.items()):
            if now - last.time > self.patience:
                del self._objects[id]
                events += self._vanish(state, last)
        return sorted(events, key=lambda event: event.time)

    def finish(self) -> list[Event]:
        """Say that the source has ended, and return the events of the objects that were in view."""
        objects, self._objects = self._objects, {}
        self._clock = Clock(type(self).__name__)
        events = [event for last, state in objects.values() for event in self._vanish(state, last)]
        return sorted(events, key=lambda event: event.time)

    def _locate(self, box: Sequence[float]) -> tuple[Point, float]:
        x1, y1, x2, y2 = box
        y = y2 if self.anchor == "bottom" else (y1 + y2) / 2
        return ((x1 + x2) / 2, y), math.sqrt(abs((x2 - x1) * (y2 - y1)))

    def _event(self, kind: str, who: Sighting, time: float, seconds: float | None = None) -> Event:
        return Event(None, time, self.name, kind, who.id, who.label, seconds)

    def _first_state(self, sighting: Sighting) -> State:
        raise NotImplementedError

    def _move(self, state: State, last: Sighting, sighting: Sighting) -> list[Event]:
        raise NotImplementedError

    def _vanish(self, state: State, last: Sighting) -> list[Event]:
        raise NotImplementedError


def checked_point(point: Any, owner: str) -> Point:
    """Return x and y as floats, or raise ConfigError."""
    try:
        x, y = point
        if not isinstance(x, str | bool) and not isinstance(y, str | bool) and math.isfinite(x + y):
            return float(x), float(y)
    except (TypeError, ValueError, OverflowError):
        pass
    raise ConfigError(
        f"{owner}: a point is x and y in pixels, as in [200, 150], not {point!r:.60}."
    )
