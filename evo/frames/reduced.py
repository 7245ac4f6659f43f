"""Decoding a JPEG at 1/2, 1/4 or 1/8 of its size, as a Frame that reports the full size.

Only antialiasing filters allow it, and only down to twice the size needed. Without that margin,
resnet18's top class changed on 5 of 200 photos. Other filters sample pixels that a reduced decode
averages: at 1/2, YOLOX-nano lost 9 of 255 boxes.
"""

import functools
from collections.abc import Callable
from math import ceil

import cv2
import numpy as np

from evo.frames import jpeg
from evo.frames.frame import Frame
from evo.frames.geometry import Extent, Size
from evo.frames.planes import Planes

# OpenCV's flags for reduced grey are the scale alone, so they combine with any colour order.
_IMREAD_FLAGS = {
    8: cv2.IMREAD_REDUCED_GRAYSCALE_8 | cv2.IMREAD_COLOR_RGB,
    4: cv2.IMREAD_REDUCED_GRAYSCALE_4 | cv2.IMREAD_COLOR_RGB,
    2: cv2.IMREAD_REDUCED_GRAYSCALE_2 | cv2.IMREAD_COLOR_RGB,
}

MaxReduction = Callable[[Size], float]
"""Given an upright picture's size, returns the largest factor by which decoding may shrink it."""


class ReducedFrame(Frame):
    """A Frame of the JPEG's full size, whose full-size pixels are decoded only if they are read.

    `reduced` is the picture with its sides divided by `factor` and rounded up. `extents` say where
    the picture lies in it, across and down.
    """

    def __init__(
        self,
        size: Size,
        decode: Callable[[], Frame],
        reduced: Frame,
        factor: int,
        extents: tuple[Extent, Extent],
    ) -> None:
        self.pixel_format = reduced.pixel_format
        self.color_space, self.color_range = reduced.color_space, reduced.color_range
        self.index = self.time = None
        self.reduced, self.factor, self.extents = reduced, factor, extents
        self._size, self._decode = size, decode

    @property
    def width(self) -> int:
        return self._size[0]

    @property
    def height(self) -> int:
        return self._size[1]

    @functools.cached_property
    def planes(self) -> Planes:  # type: ignore[override]
        return self._decode().planes


def decode_reduced(
    data: bytes, stored: Size, max_reduction: MaxReduction, decode: Callable[[], Frame]
) -> ReducedFrame | None:
    """Decode a JPEG at the smallest size allowed, or return None if it cannot be reduced.

    `stored` is its size before the EXIF orientation is applied. After None, the caller uses
    `decode`, which also reports any damage.
    """
    if max(max_reduction(stored), max_reduction(stored[::-1])) < min(_IMREAD_FLAGS):
        return None
    orientation = jpeg.orientation(data)
    if orientation is None:
        return None
    width, height = size = stored[::-1] if orientation.transposed else stored
    factor = reduction_factor(size, max_reduction)
    if factor == 1:
        return None
    pixels = cv2.imdecode(np.frombuffer(data, np.uint8), _IMREAD_FLAGS[factor])
    if pixels is None or pixels.shape != (ceil(height / factor), ceil(width / factor), 3):
        return None
    extents = (
        _extent(width, factor, orientation.flipped_x),
        _extent(height, factor, orientation.flipped_y),
    )
    return ReducedFrame(size, decode, Frame(pixels, "rgb"), factor, extents)


def reduction_factor(size: Size, max_reduction: MaxReduction) -> int:
    """Return by how much decoding shrinks each side of a JPEG of this upright size."""
    most = max_reduction(size)
    return max((factor for factor in _IMREAD_FLAGS if factor <= most), default=1)


def _extent(side: int, factor: int, flipped: bool) -> Extent:
    """Return the part of one reduced side that the picture fills."""
    # The last stored pixel may be only partly picture, and a flip puts that pixel first.
    return Extent((-side % factor) / factor if flipped else 0.0, side / factor)
