"""A JPEG decoded at 1/2, 1/4 or 1/8 of its size, which still stands for the whole picture."""

import functools
from collections.abc import Callable

import cv2
import numpy as np

from evo.frames import jpeg, planes
from evo.frames.frame import Frame
from evo.frames.geometry import Extent, Size

# OpenCV's flags for reduced grey are the scale alone, so they combine with any colour order.
_FLAGS = {
    8: cv2.IMREAD_REDUCED_GRAYSCALE_8 | cv2.IMREAD_COLOR_RGB,
    4: cv2.IMREAD_REDUCED_GRAYSCALE_4 | cv2.IMREAD_COLOR_RGB,
    2: cv2.IMREAD_REDUCED_GRAYSCALE_2 | cv2.IMREAD_COLOR_RGB,
}

MaxReduction = Callable[[Size], float]
"""From an upright picture's size, the most by which its sides may be divided in decoding."""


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
    def _planes(self) -> planes.Planes:  # type: ignore[override]
        return self._decode()._planes


def decode_reduced(
    data: bytes, stored: Size, max_reduction: MaxReduction, decode: Callable[[], Frame]
) -> ReducedFrame | None:
    """Decode a JPEG as small as is allowed. None leaves it to `decode`, which also reports damage.

    `stored` is its size before the EXIF orientation is applied.
    """
    if max(max_reduction(stored), max_reduction(stored[::-1])) < min(_FLAGS):
        return None
    turn = jpeg.orientation(data)
    if turn is None:
        return None
    width, height = size = stored[::-1] if turn.transposed else stored
    factor = max((each for each in _FLAGS if each <= max_reduction(size)), default=None)
    if factor is None:
        return None
    pixels = cv2.imdecode(np.frombuffer(data, np.uint8), _FLAGS[factor])
    if pixels is None or pixels.shape != (-(-height // factor), -(-width // factor), 3):
        return None
    extents = _extent(width, factor, turn.flipped_x), _extent(height, factor, turn.flipped_y)
    return ReducedFrame(size, decode, Frame(pixels, "rgb"), factor, extents)


def _extent(side: int, factor: int, flipped: bool) -> Extent:
    """The last stored pixel may be only partly picture, and a flip puts that pixel first."""
    return Extent((-side % factor) / factor if flipped else 0.0, side / factor)
