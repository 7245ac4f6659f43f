"""What a postprocess callable is told about its frame."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from evo.frames.frame import Frame
from evo.frames.geometry import Placement, Size
from evo.tensors import Array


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
        if self.frame and (at := self._placement):
            pairs = mapped.reshape(-1, 2)
            pairs -= at.x, at.y
            pairs /= at.ratio or (at.width / self.frame.width, at.height / self.frame.height)
        return mapped

    def map_boxes(self, boxes: ArrayLike) -> Array:
        """Rows of x1, y1, x2, y2 in input pixels, as source pixels clipped to the frame."""
        mapped = self.map_points(boxes)
        size = (self.frame.width, self.frame.height) if self.frame else self.input_size
        return np.clip(mapped, 0, size * 2) if size and mapped.size else mapped
