"""Conversion of PyAV's frames to Evo's, without a copy where Evo supports the pixel format."""

from typing import NamedTuple

import av
import numpy as np
from av.sidedata.sidedata import Type

from evo._util.tensors import Array
from evo.frames import bit_depth, photo_formats
from evo.frames.frame import Frame
from evo.frames.images import check_size
from evo.frames.sources import hdr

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
_SQUARE_TOLERANCE = 0.01  # encoders state ratios like 1280:1281 after rounding a size


class Orientation(NamedTuple):
    """How to show a picture: its pixels' shape, and the transposition and flips to turn it upright.

    A step of -1 is a flip. `pixel_aspect` is a stored pixel's width over its height, and
    `codec_aspect` is the codec's value for it, which a container may override.
    """

    transposed: bool = False
    x_step: int = 1
    y_step: int = 1
    pixel_aspect: float = 1.0
    codec_aspect: float = 1.0

    def apply(self, plane: Array) -> Array:
        if not self.transposed and self.x_step == self.y_step == 1:
            return plane
        turned = plane.swapaxes(0, 1) if self.transposed else plane
        return np.ascontiguousarray(turned[:: self.y_step, :: self.x_step])


def refusal_reason(container: av.container.InputContainer) -> str | None:
    """Return why a container's pictures are not the real thing, such as cover art."""
    streams = container.streams.video
    if not streams:
        return "it holds no video"
    if all(stream.disposition & av.stream.Disposition.attached_pic for stream in streams):
        return "it holds no video, only a cover picture"
    if _major_brand(container) == "crx":
        return "it is a camera's raw photo; export it as JPEG, PNG or TIFF"
    return None


def is_photo(container: av.container.InputContainer) -> bool:
    """Return whether this is a photo of which FFmpeg may give only a tile or a preview."""
    has_tiles = len(container.streams.video) > 1
    is_tiled = has_tiles and _major_brand(container) in photo_formats.STILL_BRANDS
    return is_tiled or container.format.name == "tiff_pipe" or _is_tiff_file(container)


def _major_brand(container: av.container.InputContainer) -> str:
    return container.metadata.get("major_brand", "").strip()


def _is_tiff_file(container: av.container.InputContainer) -> bool:
    codec = container.streams.video[0].codec_context
    return container.format.name == "image2" and codec is not None and codec.name == "tiff"


def read_orientation(
    picture: av.VideoFrame, stream: av.VideoStream, previous: Orientation | None
) -> Orientation:
    """Return how to show a stream's newest picture. `previous` is None for the first one."""
    codec_aspect = float(stream.codec_context.sample_aspect_ratio or 1)
    if previous is None:
        pixel_aspect = float(stream.sample_aspect_ratio or codec_aspect)
        return _read_rotation(picture)._replace(
            pixel_aspect=pixel_aspect, codec_aspect=codec_aspect
        )
    if codec_aspect != previous.codec_aspect:  # the camera or the broadcast changed its mode
        return previous._replace(pixel_aspect=codec_aspect, codec_aspect=codec_aspect)
    return previous


def _read_rotation(picture: av.VideoFrame) -> Orientation:
    """Read the orientation from the display matrix, which covers mirroring as well as rotation."""
    matrix = picture.side_data.get(Type.DISPLAYMATRIX)
    if matrix is None:
        return Orientation()
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    transposed = abs(b) > abs(a)
    x, y = (c, b) if transposed else (a, d)
    return Orientation(transposed, -1 if x < 0 else 1, -1 if y < 0 else 1)


def to_frame(
    picture: av.VideoFrame,
    orientation: Orientation,
    space: str | None,
    range: str | None,
    name: str = "The video",
) -> Frame:
    """Convert a decoded picture to an upright Frame with square pixels and ordinary colours.

    `space` and `range` override its tags. Untagged video is BT.601, as FFmpeg takes it.
    """
    full = picture.color_range == _FULL_RANGE or picture.format.name.startswith("yuvj")
    range = range or ("full" if full else "limited")
    is_hdr = hdr.is_hdr(picture)
    space = space or _COLOR_SPACES.get(picture.colorspace, "bt2020" if is_hdr else "bt601")
    width = _displayed_width(picture.width, orientation.pixel_aspect)
    check_size(width, picture.height, name)
    if is_hdr:
        picture, space, range = hdr.to_sdr(picture, space, range), "bt709", "limited"
    if picture.format.name not in _PIXEL_FORMATS:
        if picture.format.components[0].bits == 16:
            bit_depth.warn_if_dark(_peak(picture), name)
        picture = picture.reformat(format=_nearest_supported_format(picture.format))
    if width != picture.width:
        picture = picture.reformat(width=width, interpolation="BICUBIC")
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
    return Frame(planes, pixel_format, space, range)


def _displayed_width(width: int, pixel_aspect: float) -> int:
    """Return the width at which the pixels are square. A new one is even, as encoders need."""
    if abs(pixel_aspect - 1) < _SQUARE_TOLERANCE:
        return width
    return 2 * max(1, round(width * pixel_aspect / 2))


def _peak(picture: av.VideoFrame) -> int:
    """Return the largest sample in the first plane of a 16-bit picture, apart from alpha."""
    plane, format = picture.planes[0], picture.format
    packed = [component for component in format.components if component.plane == 0]
    samples = np.frombuffer(plane, ">u2" if format.is_big_endian else "<u2")  # type: ignore[call-overload]
    rows = samples.reshape(plane.height, -1)[:, : plane.width * len(packed)]
    colours = 3 if format.is_rgb else 1
    return int(rows.reshape(plane.height, plane.width, -1)[..., :colours].max())


def _nearest_supported_format(format: av.VideoFormat) -> str:
    """Choose the format to convert to. YUV stays YUV, so its matrix and range are untouched."""
    if format.is_rgb or format.has_palette or len(format.components) < 3:
        return "rgb24"
    family = "yuvj" if format.name.startswith("yuvj") else "yuv"
    return f"{family}420p" if "420" in format.name else f"{family}444p"
