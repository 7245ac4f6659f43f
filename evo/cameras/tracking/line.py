"""A line that reports who crosses it, and which way."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from evo.cameras.tracking.edges import MAX_SIGHTINGS, beyond_edge, has_heading
from evo.cameras.tracking.events import REGION_COLOR, Event, EventSource, Sighting
from evo.cameras.tracking.shape import Point, Shape
from evo.errors import ConfigError
from evo.tasks.drawing import Canvas

# A box wobbles by a few per cent of its size, so an object is clear of the line only when it is
# this far from it twice in a row, or twice as far once.
_MARGIN = 0.15  # of the object's size
_ARROW_SIZE = 0.04  # of the picture's longer side


@dataclass(slots=True)
class _Passage:
    recent: deque[Sighting] = field(default_factory=lambda: deque(maxlen=MAX_SIGHTINGS))
    # On which it appeared, or last was clearly: 1 for in, -1 for out. It is 0 until the object has
    # shown where it came from, and its sightings wait in `recent`.
    side: int = 0
    has_been_clear: bool = False  # of the line, on either side
    crossed_at: float | None = None  # when it last went between the line's ends


class Line(EventSource[_Passage]):
    """Gives an `in` or an `out` event each time that an object passes between two points.

    start, end: x, y, in pixels or, if none is above 1, in fractions of the picture. For a line
        drawn from left to right, `in` is downwards.
    anchor: where an object is: the middle of its box's lower edge (bottom), or its center.
    patience: the seconds after which an object that is not seen is forgotten.

    `counts` has the number of each kind of event so far.
    """

    def __init__(
        self,
        name: str,
        start: Sequence[float],
        end: Sequence[float],
        *,
        anchor: str = "bottom",
        patience: float = 2.0,
    ) -> None:
        super().__init__(name, anchor, patience)
        self._shape = Shape(f"The line {name!r}", (start, end))
        self.start, self.end = self.points = self._shape.points
        if self.start == self.end:
            raise ConfigError(f"The line {name!r} starts where it ends; give two different points.")
        self.counts = {"in": 0, "out": 0}

    def __repr__(self) -> str:
        return f"Line({self.name!r}, {self.start}, {self.end})"

    def draw(self, canvas: Canvas) -> None:
        """Draw the line, with its name, its counts, and an arrow that points the way `in`."""
        caption = f"{self.name}: {self.counts['in']} in, {self.counts['out']} out"
        start, end = self._shape.in_picture(canvas.width, canvas.height)
        canvas.draw_line((start, end), caption, REGION_COLOR)
        size = _ARROW_SIZE * max(canvas.width, canvas.height)
        along = np.subtract(end, start) / math.dist(start, end) * size
        across = np.array([-along[1], along[0]])
        middle = np.add(start, end) / 2
        tip = middle + across
        barbs = tip - (across + along) / 3, tip - (across - along) / 3
        canvas.draw_line([middle, tip, barbs[0], tip, barbs[1]], color=REGION_COLOR)

    def _first_state(self, sighting: Sighting) -> _Passage:
        return _Passage()

    def _move(self, state: _Passage, last: Sighting, sighting: Sighting) -> list[Event]:
        state.recent.append(sighting)
        if state.side:
            return self._step(state, last, sighting)
        return self._arrive(state) if has_heading(state.recent) else []

    def _arrive(self, state: _Passage) -> list[Event]:
        """Follow an object's first sightings, from outside the picture if it came over the edge."""
        path = list(state.recent)
        path.insert(0, beyond_edge(path, self._shape.first_size, self._clock.started_at))
        state.side = _side_of(self._along_and_across(path[0].point)[1])
        return [event for step in pairwise(path) for event in self._step(state, *step)]

    def _step(self, state: _Passage, last: Sighting, sighting: Sighting) -> list[Event]:
        last_along, last_across = self._along_and_across(last.point)
        along, across = self._along_and_across(sighting.point)
        if _side_of(across) != _side_of(last_across):
            share = last_across / (last_across - across)  # of the step, at which it met the line
            between_ends = 0 <= last_along + share * (along - last_along) <= 1
            time = last.time + share * (sighting.time - last.time)
            state.crossed_at = time if between_ends else None
        margin, side = _MARGIN * sighting.size, _side_of(across)
        is_clear = abs(across) > 2 * margin or min(side * across, side * last_across) > margin
        if not is_clear:
            return []
        state.has_been_clear = True
        return self._settle(state, sighting, side)

    def _vanish(self, state: _Passage, last: Sighting) -> list[Event]:
        events = [] if state.side else self._arrive(state)
        gone = beyond_edge(list(state.recent)[::-1], self._shape.first_size, self._clock.now or 0)
        if gone is not last:
            events += self._step(state, last, gone)
        # It may have been lost just past the line, with no time to get clear of it.
        side = _side_of(self._along_and_across(gone.point)[1])
        return events + (self._settle(state, gone, side) if state.has_been_clear else [])

    def _settle(self, state: _Passage, who: Sighting, side: int) -> list[Event]:
        """Take an object to be on this side, and report it if it came through the line."""
        has_changed, crossed_at = state.side == -side, state.crossed_at
        state.side, state.crossed_at = side, None
        if not has_changed or crossed_at is None:
            return []
        kind = "in" if side > 0 else "out"
        self.counts[kind] += 1
        return [self._event(kind, who, crossed_at)]

    def _along_and_across(self, point: Point) -> tuple[float, float]:
        """Return a point's share of the way along the line, and its distance towards `in`."""
        start, end = self._shape.pixels
        line_x, line_y, length = end[0] - start[0], end[1] - start[1], math.dist(start, end)
        x, y = point[0] - start[0], point[1] - start[1]
        return (x * line_x + y * line_y) / length / length, (y * line_x - x * line_y) / length


def _side_of(across: float) -> int:
    return 1 if across >= 0 else -1
