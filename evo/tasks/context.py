"""What a postprocess callable is told about its frame."""

from dataclasses import dataclass
from math import inf

import numpy as np
from numpy.typing import ArrayLike

from evo._util.tensors import Array
from evo.frames.frame import Frame
from evo.frames.geometry import Placement, Size

Box = tuple[float, float, float, float]


@dataclass(frozen=True)
class Context:
    """The frame behind some outputs, and the way from the model's pixels back to the frame's.

    For tensors there is no frame, and coordinates stay as they are. `input_size` is the width and
    height of the model's image input, where it has one.
    """

    frame: Frame | None = None
    input_size: Size | None = None
    _placement: Placement | None = None

    def map_points(self, points: ArrayLike) -> Array:
        """Rows of x, y (or several such pairs) in input pixels, as source pixels."""
        mapped = np.array(points, np.float64, order="C")
        if self.frame and self._placement:
            x, y, across, down = self._fit()
            pairs = mapped.reshape(-1, 2)
            pairs[:] = (pairs - (x, y)) / (across, down)
        return mapped

    def map_boxes(self, boxes: ArrayLike) -> Array:
        """Rows of x1, y1, x2, y2 in input pixels, as source pixels clipped to the frame."""
        mapped, size = self.map_points(boxes), self._size()
        return np.clip(mapped, 0, size * 2) if size and mapped.size else mapped

    def _map_few(self, boxes: list[Box]) -> list[Box]:
        """`map_boxes` without numpy, whose calls cost more than a handful of boxes does."""
        x, y, across, down = self._fit()
        size = self._size()
        least, (width, height) = (0.0, map(float, size)) if size else (-inf, (inf, inf))
        mapped = []
        for x1, y1, x2, y2 in boxes:
            x1, y1, x2, y2 = (x1 - x) / across, (y1 - y) / down, (x2 - x) / across, (y2 - y) / down
            if not (least <= x1 <= x2 <= width and least <= y1 <= y2 <= height):
                x1, x2 = min(max(x1, least), width), min(max(x2, least), width)
                y1, y2 = min(max(y1, least), height), min(max(y2, least), height)
            mapped.append((x1, y1, x2, y2))
        return mapped

    def _fit(self) -> tuple[float, float, float, float]:
        """Where the frame's corner is in the input, and its scale across and down."""
        if not (self.frame and (at := self._placement)):
            return 0, 0, 1, 1
        across, down = at.width / self.frame.width, at.height / self.frame.height
        return at.x, at.y, at.ratio or across, at.ratio or down

    def _size(self) -> Size | None:
        return (self.frame.width, self.frame.height) if self.frame else self.input_size
