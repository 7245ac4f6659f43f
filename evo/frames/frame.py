"""A picture that knows its pixel format."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from evo._util import checks
from evo._util.tensors import Array
from evo.errors import FrameError
from evo.frames import color, planes
from evo.frames.color import Encoding


class Frame:
    """Pixels in one of rgb, bgr, gray, yuv444, nv12 and i420, as an array or a tuple of planes.

    A Frame is a view: it copies nothing. `color_space` (bt601, bt709, bt2020) and `color_range`
    (limited, full) describe YUV pixels. `index` and `time` (seconds) place it in its source.
    """

    def __init__(
        self,
        data: Array | Sequence[Array],
        pixel_format: str,
        color_space: str = "bt601",
        color_range: str = "limited",
        *,
        index: int | None = None,
        time: float | None = None,
    ) -> None:
        self.pixel_format = checks.choice(
            "pixel format", pixel_format, planes.PIXEL_FORMATS, FrameError
        )
        self.color_space = checks.choice("color_space", color_space, color.LUMA_WEIGHTS, FrameError)
        self.color_range = checks.choice("color_range", color_range, color.RANGES, FrameError)
        self.index = index
        self.time = time
        self._planes = planes.split(data, pixel_format)

    def __repr__(self) -> str:
        return f"<Frame {self.width}x{self.height} {self.pixel_format} index={self.index}>"

    @property
    def width(self) -> int:
        return int(self._planes[0].shape[1])

    @property
    def height(self) -> int:
        return int(self._planes[0].shape[0])

    def copy(self) -> "Frame":
        """The same picture in memory of its own."""
        return self._with(tuple(plane.copy() for plane in self._planes), self.pixel_format)

    def crop(self, box: Sequence[float]) -> "Frame":
        """The part inside x1, y1, x2, y2, rounded outward and clipped to the frame."""
        try:
            left, top, right, bottom = (float(edge) for edge in box)
            x1, y1 = math.floor(max(left, 0)), math.floor(max(top, 0))
            x2, y2 = math.ceil(min(right, self.width)), math.ceil(min(bottom, self.height))
        except (TypeError, ValueError, OverflowError):
            raise FrameError(f"A box is four numbers, x1, y1, x2, y2; got {box!r}.") from None
        if x1 >= x2 or y1 >= y2 or left > right or top > bottom:
            raise FrameError(
                f"The box {left, top, right, bottom} (x1, y1, x2, y2) holds no pixel of this "
                f"{self.width}x{self.height} frame."
            )
        part = planes.window(self._planes, self.pixel_format, x1, y1, x2, y2)
        doubled = self.pixel_format in planes.SUBSAMPLED and (x1 % 2 or y1 % 2)
        return self._with(part, "yuv444" if doubled else self.pixel_format)

    def to_array(self, pixel_format: str) -> Array:
        """The pixels as a new array. YUV keeps this frame's color_space and color_range."""
        checks.choice("pixel format", pixel_format, planes.PIXEL_FORMATS, FrameError)
        pixels = color.convert(
            planes.interleave(self._full_planes()),
            self._encoding(self.pixel_format),
            self._encoding(pixel_format),
        )
        if pixel_format in planes.SUBSAMPLED:
            return planes.pack(pixels, pixel_format)
        return pixels.copy() if pixels is self._planes[0] else pixels

    def _resampled(
        self, resize: Callable[[Array], Array], target: Encoding, round_once: bool
    ) -> Array:
        """Resize each plane, and only then convert colour, on far fewer pixels."""
        # The last chroma sample of an odd side covers one pixel, not two, and would skew the rest.
        sources = self._full_planes() if self.width % 2 or self.height % 2 else self._planes
        encoding = self._encoding(self.pixel_format)
        if floating := round_once and encoding.color == "yuv444":  # keep 8 bits of fraction
            sources = tuple(np.left_shift(plane, 8, dtype=np.uint16) for plane in sources)
        pixels = planes.interleave([resize(plane) for plane in sources])
        if floating:
            pixels = np.multiply(pixels, 1 / 256, dtype=np.float32)
        pixels = color.convert(pixels, encoding, target)
        return color.rounded(pixels) if floating else pixels

    def _full_planes(self) -> planes.Planes:
        if self.pixel_format not in planes.SUBSAMPLED:
            return self._planes
        luma, *chroma = self._planes
        return luma, *(planes.doubled(plane)[: self.height, : self.width] for plane in chroma)

    def _encoding(self, pixel_format: str) -> Encoding:
        if pixel_format in ("rgb", "bgr", "gray"):
            return Encoding(pixel_format)
        return Encoding("yuv444", self.color_space, self.color_range)

    def _with(self, data: Sequence[Array], pixel_format: str) -> "Frame":
        return Frame(
            data, pixel_format, self.color_space, self.color_range, index=self.index, time=self.time
        )
