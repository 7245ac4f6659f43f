"""A polygon that reports who enters it, and how long they stay."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import cv2

from evo._util import checks
from evo._util.text import counted
from evo.cameras.tracking.events import REGION_COLOR, Event, EventSource, Sighting
from evo.cameras.tracking.shape import polygon
from evo.errors import ConfigError
from evo.tasks.drawing import Canvas

# A box wobbles by a few per cent of its size, and now and then is quite wrong for a frame or two.
# So an object leaves only when it has been well outside for a while.
_MARGIN = 0.15  # of the object's size
_SETTLING_TIME_S = 0.3


@dataclass(slots=True)
class _Visit:
    entered_at: float | None = None  # None while the object counts as outside
    changing_since: float | None = None  # when it went to the other side, until that is certain
    has_dwelt: bool = False

    def inside_until(self, last: Sighting) -> float:
        return last.time if self.changing_since is None else self.changing_since


class Zone(EventSource[_Visit]):
    """Gives an `enter` event, and later a `leave` with its `seconds`, for each visit to a polygon.

    points: three or more of x, y, in pixels or, if none is above 1, in fractions of the picture.
        The edge counts as inside.
    anchor: where an object is: the middle of its box's lower edge (bottom), or its center.
    patience: the seconds after which an object that is not seen has left. Keep it above the
        Tracker's.
    dwell: the seconds after which a visit gives one `dwell` event.

    `counts` has the number of each kind of event so far.
    """

    def __init__(
        self,
        name: str,
        points: Iterable[Sequence[float]],
        *,
        anchor: str = "bottom",
        patience: float = 2.0,
        dwell: float | None = None,
    ) -> None:
        super().__init__(name, anchor, patience)
        if not isinstance(points, Iterable) or isinstance(points, str):
            raise ConfigError(f"The zone {name!r} needs a list of points, not {points!r:.60}.")
        self._shape = polygon(f"The zone {name!r}", points)
        self.points = self._shape.points
        self.dwell = None if dwell is None else checks.positive("dwell", dwell)
        self.counts = dict.fromkeys(["enter", "dwell", "leave"] if dwell else ["enter", "leave"], 0)

    def __repr__(self) -> str:
        return f"Zone({self.name!r}, {list(self.points)})"

    def draw(self, canvas: Canvas) -> None:
        """Outline the zone, with its name, the objects inside and the visits so far."""
        visits = self.counts["enter"]
        caption = f"{self.name}: {visits - self.counts['leave']} inside, {counted(visits, 'visit')}"
        points = self._shape.in_picture(canvas.width, canvas.height)
        canvas.draw_line(points, caption, REGION_COLOR, closed=True)

    def _first_state(self, sighting: Sighting) -> _Visit:
        return _Visit()

    def _move(self, state: _Visit, last: Sighting, sighting: Sighting) -> list[Event]:
        depth = cv2.pointPolygonTest(self._shape.contour, sighting.point, measureDist=True)
        margin, was_inside = _MARGIN * sighting.size, state.entered_at is not None
        is_inside = depth >= -margin if was_inside else depth >= 0
        if is_inside == was_inside:
            state.changing_since = None
            return self._dwell(state, sighting, sighting.time)
        if state.changing_since is None:
            state.changing_since = sighting.time
        settled = sighting.time - state.changing_since >= _SETTLING_TIME_S
        if was_inside:
            return self._leave(state, sighting, state.changing_since) if settled else []
        if not settled and depth < margin:  # a quick object may be seen inside only once
            return []
        entered_at = state.entered_at = state.changing_since
        state.changing_since = None
        self.counts["enter"] += 1
        entry = self._event("enter", sighting, entered_at)
        return [entry, *self._dwell(state, sighting, sighting.time)]

    def _dwell(self, state: _Visit, who: Sighting, until: float) -> list[Event]:
        """Return the visit's dwell event, if it is due by a time at which the visit still held."""
        if not self.dwell or state.entered_at is None or state.has_dwelt:
            return []
        if until - state.entered_at < self.dwell - 1e-9:
            return []
        state.has_dwelt = True
        self.counts["dwell"] += 1
        return [self._event("dwell", who, min(state.entered_at + self.dwell, until), self.dwell)]

    def _vanish(self, state: _Visit, last: Sighting) -> list[Event]:
        return self._leave(state, last, state.inside_until(last))

    def _owed(self, state: _Visit, last: Sighting) -> list[Event]:
        if state.entered_at is None:
            return []
        time = state.inside_until(last)
        return [self._event("leave", last, time, time - state.entered_at)]

    def _leave(self, state: _Visit, who: Sighting, time: float) -> list[Event]:
        if state.entered_at is None:
            return []
        seconds, dwelt = time - state.entered_at, self._dwell(state, who, time)
        state.entered_at = state.changing_since = None
        state.has_dwelt = False
        self.counts["leave"] += 1
        return [*dwelt, self._event("leave", who, time, seconds)]
