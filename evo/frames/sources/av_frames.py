"""Conversion of PyAV's frames to Evo's, without a copy where Evo supports the pixel format."""

from typing import NamedTuple

import av
import numpy as np
from av.sidedata.sidedata import Type

from evo._util.tensors import Array
from evo.frames.frame import Frame

_PIXEL_FORMATS = {
    "yuv420p": "i420",
    "yuvj420p": "i420",
    "nv12": "nv12",
    "yuv444p": "yuv444",
    "yuvj444p": "yuv444",
    "gray": "gray",
    "rgb24": "rgb",
    "bgr24": "bgr",
}
_COLOR_SPACES = {1: "bt709", 7: "bt709", 9: "bt2020", 10: "bt2020"}  # by FFmpeg's numbers
_FULL_RANGE = 2


class Orientation(NamedTuple):
    """The transposition and flips that turn a picture upright. A step of -1 is a flip."""

    transposed: bool = False
    x_step: int = 1
    y_step: int = 1

    def apply(self, plane: Array) -> Array:
        if self == _UPRIGHT:
            return plane
        turned = plane.swapaxes(0, 1) if self.transposed else plane
        return np.ascontiguousarray(turned[:: self.y_step, :: self.x_step])


_UPRIGHT = Orientation()


def read_orientation(picture: av.VideoFrame) -> Orientation:
    """Read the orientation from the display matrix, which covers mirroring as well as rotation."""
    matrix = picture.side_data.get(Type.DISPLAYMATRIX)
    if matrix is None:
        return _UPRIGHT
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    transposed = abs(b) > abs(a)
    x, y = (c, b) if transposed else (a, d)
    return Orientation(transposed, -1 if x < 0 else 1, -1 if y < 0 else 1)


def to_frame(
    picture: av.VideoFrame, orientation: Orientation, space: str | None, range: str | None
) -> Frame:
    """Convert a decoded picture to an upright Frame.

    `space` and `range` override its tags. Untagged video is BT.601, as FFmpeg takes it.
    """
    full = picture.color_range == _FULL_RANGE or picture.format.name.startswith("yuvj")
    space = space or _COLOR_SPACES.get(picture.colorspace, "bt601")
    if picture.format.name not in _PIXEL_FORMATS:
        picture = picture.reformat(format=_nearest_supported_format(picture.format))
    pixel_format = _PIXEL_FORMATS[picture.format.name]
    planes = []
    for number, plane in enumerate(picture.planes):
        if pixel_format in ("rgb", "bgr"):
            channels = 3
        elif pixel_format == "nv12" and number == 1:  # interleaved U and V
            channels = 2
        else:
            channels = 1
        rows = np.frombuffer(plane, np.uint8).reshape(plane.height, -1)  # type: ignore[call-overload]
        pixels = rows[:: -1 if plane.line_size < 0 else 1, : plane.width * channels]
        pixels = pixels.reshape(plane.height, plane.width, channels) if channels > 1 else pixels
        planes.append(orientation.apply(pixels))
    return Frame(planes, pixel_format, space, range or ("full" if full else "limited"))


def _nearest_supported_format(format: av.VideoFormat) -> str:
    """Choose the format to convert to. YUV stays YUV, so its matrix and range are untouched."""
    if format.is_rgb or format.has_palette or len(format.components) < 3:
        return "rgb24"
    family = "yuvj" if format.name.startswith("yuvj") else "yuv"
    return f"{family}420p" if "420" in format.name else f"{family}444p"
