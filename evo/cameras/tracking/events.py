"""The Event record, and what zones and lines have in common."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from evo._util import checks
from evo.cameras.tracking.clock import Clock
from evo.cameras.tracking.shape import Point, Shape
from evo.cameras.tracking.track import provenance_of
from evo.errors import ConfigError, FrameError
from evo.tasks.context import Box

ANCHORS = ("bottom", "center")
KINDS = ("enter", "dwell", "leave", "in", "out")
REGION_COLOR = (255, 214, 0)  # yellow, in which zones and lines are drawn


class Event(NamedTuple):
    """Something that an object did at a zone or a line.

    source: the camera's name, or None straight from a Zone or a Line.
    time: when it happened, in the source's seconds. It is reported a moment later, once it is sure.
    name: the zone's or the line's.
    kind: enter, dwell or leave for a zone; in or out for a line.
    id, label: the track's.
    seconds: for dwell and leave, how long the object had stayed.
    utc: for a live source, `time` as an ISO 8601 date and time.
    seq: its number in the event store, once it is there.
    box, score, attributes: the track's, in the last frame that showed it before this was reported.
    """

    source: str | None
    time: float
    name: str
    kind: str
    id: int
    label: str
    seconds: float | None = None
    utc: str | None = None
    seq: int | None = None
    box: Box | None = None
    score: float | None = None
    attributes: Mapping[str, Any] = {}


@dataclass(slots=True)
class Sighting:
    """Where and when an object was seen, in the first picture's pixels."""

    id: int
    label: str
    box: Box
    point: Point
    size: float  # the geometric mean of its box's sides
    time: float
    watched: float  # by the Clock


State = TypeVar("State")


class EventSource(Generic[State]):
    """Follows the tracks of one source, keeping a `State` for each, and reports events."""

    def __init__(self, name: str, anchor: str, patience: float) -> None:
        if not isinstance(name, str) or not name:
            raise ConfigError(f"A {type(self).__name__} starts with its name, not {name!r:.60}.")
        self.name = name
        self.anchor = checks.choice("anchor", anchor, ANCHORS)
        self.patience = checks.number("patience", patience, 0, 3600)
        self._clock = Clock(type(self).__name__, self.patience)
        self._objects: dict[int, tuple[Sighting, State]] = {}
        self._details: dict[int, dict[str, Any]] = {}  # for events, from each object's last track
        self._shape: Shape

    def update(self, tracks: Iterable[Any], time: float | None) -> list[Event]:
        """Take one frame's tracks and its time in seconds, and return the events now certain."""
        try:
            seen = [(each.id, each.label, _details(each), *self._boxes_of(each)) for each in tracks]
        except FrameError:
            raise
        except (AttributeError, TypeError, ValueError):
            raise FrameError(
                f"A {type(self).__name__} takes what Tracker.update returns, not {tracks!r:.60}."
            ) from None
        now = self._clock.advance(time)
        events = self._lose(list(self._objects)) if self._clock.after_long_outage else []
        for id, label, details, earlier, box in seen:
            self._details[id] = details
            for seen_at, place in (*earlier, (now, box)) if box else earlier:
                sighting = self._sighting(id, label, place, seen_at)
                last, state = self._objects.get(id) or (sighting, self._first_state(sighting))
                self._objects[id] = sighting, state
                events += self._move(state, last, sighting)
        has_given_up = self._clock.has_given_up
        lost = [id for id, (last, _) in self._objects.items() if has_given_up(last.watched)]
        return sorted(events + self._lose(lost), key=lambda event: event.time)

    def finish(self) -> list[Event]:
        """Say that the source has ended, and return the events of the objects that were in view."""
        events = self._lose(list(self._objects))
        self._clock = Clock(type(self).__name__, self.patience)
        return sorted(events, key=lambda event: event.time)

    def _lose(self, ids: list[int]) -> list[Event]:
        events = []
        for id in ids:
            last, state = self._objects.pop(id)
            events += self._vanish(state, last)
            del self._details[id]
        return events

    def _boxes_of(self, track: Any) -> tuple[Sequence[tuple[float, Box]], Box | None]:
        """Return a track's earlier sightings and its box now, in the first picture's pixels."""
        provenance = provenance_of(track)
        box = provenance.scaled(track.box)
        self._shape.meet(provenance.first_size, box)
        return provenance.earlier, None if provenance.last_frame else box

    def _sighting(self, id: int, label: str, box: Box, time: float) -> Sighting:
        x1, y1, x2, y2 = box
        size = math.sqrt(abs((x2 - x1) * (y2 - y1)))
        return Sighting(
            id, label, box, position_of(box, self.anchor), size, time, self._clock.watched
        )

    def _event(self, kind: str, who: Sighting, time: float, seconds: float | None = None) -> Event:
        return Event(
            None, time, self.name, kind, who.id, who.label, seconds, **self._details[who.id]
        )

    def _owed(self, state: State, last: Sighting) -> list[Event]:
        return []

    def _first_state(self, sighting: Sighting) -> State:
        raise NotImplementedError

    def _move(self, state: State, last: Sighting, sighting: Sighting) -> list[Event]:
        raise NotImplementedError

    def _vanish(self, state: State, last: Sighting) -> list[Event]:
        raise NotImplementedError


def position_of(box: Box, anchor: str) -> Point:
    """Return where an object is taken to be."""
    x1, y1, x2, y2 = box
    return (x1 + x2) / 2, y2 if anchor == "bottom" else (y1 + y2) / 2


def _details(track: Any) -> dict[str, Any]:
    attributes = dict(getattr(track, "attributes", ()))
    box, score = tuple(map(float, track.box)), float(track.score)
    return {"box": box, "score": score, "attributes": attributes}


# ruff: disable[SLF001] (these are functions so that they are no public names)
def shape_of(region: EventSource[Any]) -> Shape:
    return region._shape


def followed_ids(region: EventSource[Any]) -> Iterable[int]:
    """Return the ids of the objects that may yet cause an event."""
    return region._objects.keys()


def pending_events(region: EventSource[Any]) -> list[Event]:
    """Return the events that the objects in view are sure to cause, as of their last sightings."""
    return [
        event for last, state in region._objects.values() for event in region._owed(state, last)
    ]


def continue_region(region: EventSource[Any], old: EventSource[Any]) -> None:
    """Give a new zone or line the objects of one that has the same shape, and has stopped."""
    region._clock.continue_from(old._clock)
    region._objects, region._details = old._objects, old._details


# ruff: enable[SLF001]
