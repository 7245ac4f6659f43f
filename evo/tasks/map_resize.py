"""Resizing a model's per-pixel output to its frame, which undoes letterboxing and cropping."""

from typing import NamedTuple

import cv2
import numpy as np

from evo._util.tensors import Array
from evo.frames.geometry import Placement, Size
from evo.tasks.context import Context


class _Axis(NamedTuple):
    """How a map lies over the frame along one axis."""

    seen: slice  # the frame's pixels that the model saw
    cells: slice  # the map's cells that show them
    step: float  # cells per pixel
    start: float  # the place, among those cells, of the first of those pixels


class MapResizer:
    """Resizes maps that cover the model's input. Without a frame, they keep their size."""

    def __init__(self, map_size: Size, context: Context | None) -> None:
        frame_size = input_size = map_size
        placement = Placement(0, 0, *map_size)
        if context and context.frame and context.placement and context.input_size:
            frame_size = context.frame.width, context.frame.height
            input_size, placement = context.input_size, context.placement
        x, y, width, height, _ = placement
        self._frame_shape = frame_size[::-1]
        self._x = _align(frame_size[0], x, width, input_size[0], map_size[0])
        self._y = _align(frame_size[1], y, height, input_size[1], map_size[1])

    def crop(self, maps: Array) -> Array:
        """Return the cells of the last two axes that show the frame, and not padding."""
        return maps[..., self._y.cells, self._x.cells]

    def resize(self, cropped: Array, interpolation: int = cv2.INTER_LINEAR) -> Array:
        """Return one cropped map as float32, at the size of what the model saw of the frame."""
        x, y = self._x, self._y
        return cv2.warpAffine(
            np.ascontiguousarray(cropped, np.float32),
            np.array([[x.step, 0, x.start], [0, y.step, y.start]]),
            (x.seen.stop - x.seen.start, y.seen.stop - y.seen.start),
            flags=interpolation | cv2.WARP_INVERSE_MAP,
            borderMode=cv2.BORDER_REPLICATE,
        )

    def pad(self, resized: Array, unseen: float) -> Array:
        """Return a map of the frame's size, with `unseen` wherever a crop hid the frame."""
        if resized.shape == self._frame_shape:
            return resized
        whole = np.full(self._frame_shape, unseen, resized.dtype)
        whole[self._y.seen, self._x.seen] = resized
        return whole


def _align(pixels: int, offset: int, length: int, input_side: int, cells: int) -> _Axis:
    """Align a map's cells with a frame's pixels, which fill `length` of the input from `offset`."""
    first, last = max(offset, 0), min(offset + length, input_side)
    pixels_per_input, cells_per_input = pixels / length, cells / input_side
    seen = _span((first - offset) * pixels_per_input, (last - offset) * pixels_per_input, pixels)
    shown = _span(first * cells_per_input, last * cells_per_input, cells)
    step = cells_per_input / pixels_per_input
    start = offset * cells_per_input + (seen.start + 0.5) * step - 0.5 - shown.start
    return _Axis(seen, shown, step, start)


def _span(start: float, stop: float, count: int) -> slice:
    """Return those of `count` cells whose centres lie between two places, and at least one."""
    first = min(round(start), count - 1)
    return slice(first, max(round(stop), first + 1))
