"""The points of a zone or a line, in pixels or in fractions, on pictures of any size."""

import math
from collections.abc import Iterable
from typing import Any

import cv2
import numpy as np

from evo.cameras.tracking.track import Size
from evo.errors import ConfigError, FrameError, warn
from evo.tasks.context import Box

Point = tuple[float, float]

_MIN_PIXELS = 2  # a shape or a box with no number so large is not in pixels


class Shape:
    """Points that keep their place in the picture when its size changes.

    owner: what it outlines, as a message would start.
    points: as they were given: pixels of the first picture, or fractions if none is above 1.
    pixels, contour: the same in the first picture's pixels, as tuples and for OpenCV.
    first_size: that picture's width and height, once they are known.
    """

    def __init__(self, owner: str, points: Iterable[Any]) -> None:
        self.owner = owner
        self.points = tuple(checked_point(point, owner) for point in points)
        largest = max(map(max, self.points), default=0)
        if 1 < largest < _MIN_PIXELS:
            raise ConfigError(
                f"{owner} is too small for pixels, and {largest:g} is no fraction of the picture; "
                "give fractions from 0 to 1."
            )
        self.is_in_fractions = largest <= 1
        self.first_size: Size | None = None
        self.pixels, self.contour = self.points, np.array(self.points, np.float32)

    def place(self, first_size: Size) -> None:
        """Take the size of the source's first picture."""
        self.first_size = first_size
        self.pixels = self.in_picture(*first_size)
        self.contour = np.array(self.pixels, np.float32)

    def meet(self, first_size: Size | None, box: Box) -> None:
        """Get ready for a track's box, or raise FrameError if the two cannot be compared."""
        if first_size and first_size != self.first_size:
            self.place(first_size)
        if self.is_in_fractions and not self.first_size and max(box) >= _MIN_PIXELS:
            raise FrameError(
                f"{self.owner} is in fractions, so it needs the picture's size. Give the tracker "
                "each frame, as in tracker.update(detections, frame.time, frame)."
            )

    def in_picture(self, width: int, height: int) -> tuple[Point, ...]:
        """Return the points in the pixels of a picture of this size."""
        units = (1, 1) if self.is_in_fractions else self.first_size or (width, height)
        x_scale, y_scale = width / units[0], height / units[1]
        return tuple((x * x_scale, y * y_scale) for x, y in self.points)


def polygon(owner: str, points: Iterable[Any]) -> Shape:
    """Return a shape that has an inside, or raise ConfigError."""
    shape = Shape(owner, points)
    if len(shape.points) < 3 or not cv2.contourArea(cv2.convexHull(shape.contour)):
        raise ConfigError(f"{owner} needs three or more points, not all in a line.")
    if crossing := _first_crossing(shape.points):
        first, second = crossing
        warn(
            f"{owner} crosses itself, on the way from its points {first + 1} and {second + 1}, so "
            "a part of it may not count as inside. Give its corners in order around it."
        )
    return shape


def _first_crossing(points: tuple[Point, ...]) -> tuple[int, int] | None:
    """Return the corners at which two crossing edges start. Edges that only touch do not cross."""

    def side(start: Any, end: Any, point: Any) -> Any:
        return np.sign(((end - start).conjugate() * (point - start)).imag)

    starts = np.array([complex(*point) for point in points])
    ends = np.roll(starts, -1)
    with np.errstate(all="ignore"):  # a point may be absurdly far away
        for index, (a, b) in enumerate(zip(starts, ends, strict=True)):
            c, d = starts[index + 2 :], ends[index + 2 :]
            crosses = (side(a, b, c) * side(a, b, d) < 0) & (side(c, d, a) * side(c, d, b) < 0)
            if index == 0:
                crosses[-1] = False  # the last edge is its neighbour
            if crosses.any():
                return index, index + 2 + int(crosses.argmax())
    return None


def checked_point(point: Any, owner: str) -> Point:
    """Return x and y as floats, or raise ConfigError."""
    try:
        x, y = point
        if not isinstance(x, str | bool) and not isinstance(y, str | bool) and math.isfinite(x + y):
            return float(x), float(y)
    except (TypeError, ValueError, OverflowError):
        pass
    raise ConfigError(
        f"{owner}: a point is x and y in pixels or in fractions, as in [200, 150] or [0.25, 0.5], "
        f"not {point!r:.60}."
    )
