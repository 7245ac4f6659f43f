"""Frame: a picture together with its pixel format."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from evo._util import checks
from evo._util.tensors import Array
from evo.errors import FrameError
from evo.frames import color, planes
from evo.frames.color import Encoding


class Frame:
    """A picture in rgb, bgr, gray, yuv444, nv12 or i420, given as an array or a tuple of planes.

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
        self.planes = planes.split(data, pixel_format)

    def __repr__(self) -> str:
        return f"<Frame {self.width}x{self.height} {self.pixel_format} index={self.index}>"

    @property
    def width(self) -> int:
        return int(self.planes[0].shape[1])

    @property
    def height(self) -> int:
        return int(self.planes[0].shape[0])

    def copy(self) -> "Frame":
        """Return the same picture in memory of its own."""
        return self._with_pixels(tuple(plane.copy() for plane in self.planes), self.pixel_format)

    def crop(self, box: Sequence[float]) -> "Frame":
        """Return the part inside x1, y1, x2, y2, rounded outward and clipped to the frame."""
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
        part = planes.crop(self.planes, self.pixel_format, x1, y1, x2, y2)
        upsampled = self.pixel_format in planes.SUBSAMPLED and (x1 % 2 or y1 % 2)
        return self._with_pixels(part, "yuv444" if upsampled else self.pixel_format)

    def to_array(self, pixel_format: str) -> Array:
        """Return the pixels as a new array. YUV keeps the frame's color_space and color_range."""
        checks.choice("pixel format", pixel_format, planes.PIXEL_FORMATS, FrameError)
        pixels = color.convert(
            planes.interleave(_full_size_planes(self)),
            _encoding(self, self.pixel_format),
            _encoding(self, pixel_format),
        )
        if pixel_format in planes.SUBSAMPLED:
            return planes.pack(pixels, pixel_format)
        return pixels.copy() if pixels is self.planes[0] else pixels

    def _with_pixels(self, data: Sequence[Array], pixel_format: str) -> "Frame":
        """Return a Frame of other pixels, with this one's colour space, index and time."""
        return Frame(
            data, pixel_format, self.color_space, self.color_range, index=self.index, time=self.time
        )


def resize_and_convert(
    frame: Frame, resize: Callable[[Array], Array], target: Encoding, round_once: bool
) -> Array:
    """Resize each of a frame's planes, then convert the far fewer pixels to `target`.

    With `round_once`, YUV is resized in 16 bits and rounded only after the conversion.
    """
    # The last chroma sample of an odd side covers one pixel, not two, and would skew the rest.
    sources = _full_size_planes(frame) if frame.width % 2 or frame.height % 2 else frame.planes
    encoding = _encoding(frame, frame.pixel_format)
    keeps_fraction = round_once and encoding.color == "yuv444"
    if keeps_fraction:
        sources = tuple(np.left_shift(plane, 8, dtype=np.uint16) for plane in sources)
    pixels = planes.interleave([resize(plane) for plane in sources])
    if not keeps_fraction:
        return color.convert(pixels, encoding, target)
    pixels = np.multiply(pixels, 1 / 256, dtype=np.float32)
    return color.round_to_uint8(color.convert(pixels, encoding, target))


def _full_size_planes(frame: Frame) -> planes.Planes:
    """Return a frame's planes, with any 4:2:0 chroma upsampled to the frame's size."""
    if frame.pixel_format not in planes.SUBSAMPLED:
        return frame.planes
    luma, *chroma = frame.planes
    return luma, *(planes.upsample(plane)[: frame.height, : frame.width] for plane in chroma)


def _encoding(frame: Frame, pixel_format: str) -> Encoding:
    """Return the encoding that a frame's pixels have, or would have, in `pixel_format`."""
    if pixel_format in ("rgb", "bgr", "gray"):
        return Encoding(pixel_format)
    return Encoding("yuv444", frame.color_space, frame.color_range)
