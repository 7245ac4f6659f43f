"""What a postprocess is told about its frame, and how coordinates map back to that frame."""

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
    """The frame that produced some outputs, and the mapping from input pixels to its pixels.

    frame: the picture. It is None if the input was tensors, and coordinates then map to themselves.
    input_size: the width and height of the model's image input, if it has one.
    placement: where preprocessing put the frame in that input.
    """

    frame: Frame | None = None
    input_size: Size | None = None
    placement: Placement | None = None

    def map_points(self, points: ArrayLike) -> Array:
        """Map rows of x, y (or of several such pairs) from input pixels to the frame's."""
        mapped = np.array(points, np.float64, order="C")
        if self.frame and self.placement:
            x, y, scale_x, scale_y = _offset_and_scale(self)
            pairs = mapped.reshape(-1, 2)
            pairs[:] = (pairs - (x, y)) / (scale_x, scale_y)
        return mapped

    def map_boxes(self, boxes: ArrayLike) -> Array:
        """Map rows of x1, y1, x2, y2 from input pixels to the frame's, and clip them to it."""
        mapped, size = self.map_points(boxes), _clip_size(self)
        return np.clip(mapped, 0, size * 2) if size and mapped.size else mapped


def map_box_list(context: Context, boxes: list[Box]) -> list[Box]:
    """Do what `Context.map_boxes` does without numpy, which is slower for a handful of boxes."""
    x, y, scale_x, scale_y = _offset_and_scale(context)
    size = _clip_size(context)
    lowest = 0.0 if size else -inf
    width, height = map(float, size) if size else (inf, inf)
    mapped = []
    for x1, y1, x2, y2 in boxes:
        x1, x2 = (x1 - x) / scale_x, (x2 - x) / scale_x
        y1, y2 = (y1 - y) / scale_y, (y2 - y) / scale_y
        if not (lowest <= x1 <= x2 <= width and lowest <= y1 <= y2 <= height):
            x1, x2 = min(max(x1, lowest), width), min(max(x2, lowest), width)
            y1, y2 = min(max(y1, lowest), height), min(max(y2, lowest), height)
        mapped.append((x1, y1, x2, y2))
    return mapped


def _offset_and_scale(context: Context) -> tuple[float, float, float, float]:
    """Return x and y of the frame's corner in the input, and the frame's scale in x and y."""
    frame, placement = context.frame, context.placement
    if not (frame and placement):
        return 0, 0, 1, 1
    scale_x = placement.ratio or placement.width / frame.width
    scale_y = placement.ratio or placement.height / frame.height
    return placement.x, placement.y, scale_x, scale_y


def _clip_size(context: Context) -> Size | None:
    frame = context.frame
    return (frame.width, frame.height) if frame else context.input_size
