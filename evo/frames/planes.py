"""The memory layout of each pixel format.

A picture is held as a tuple of planes, which are views of the caller's memory:

    rgb, bgr   one (h, w, 3), or three (h, w)
    yuv444     the same
    gray       one (h, w)
    nv12       Y (h, w) and UV (ch, cw, 2)
    i420       Y (h, w), U and V (ch, cw)        ch and cw are half of h and w, rounded up
"""

from collections.abc import Sequence

import cv2
import numpy as np

from evo._util.tensors import Array
from evo.errors import FrameError

Planes = tuple[Array, ...]

SUBSAMPLED = ("nv12", "i420")
_SHAPES = {
    "rgb": "(h, w, 3), or three planes of (h, w)",
    "bgr": "(h, w, 3), or three planes of (h, w)",
    "gray": "(h, w) or (h, w, 1)",
    "yuv444": "(h, w, 3), or three planes of (h, w)",
    "nv12": "(h * 3/2, w), or the planes Y (h, w) and UV (h/2, w) or (h/2, w/2, 2)",
    "i420": "(h * 3/2, w), or the planes Y (h, w), U and V (h/2, w/2)",
}
PIXEL_FORMATS = tuple(_SHAPES)


def half(size: int) -> int:
    """Return half of a side, rounded up, which is that side of a 4:2:0 chroma plane."""
    return (size + 1) // 2


def packed_bytes(width: int, height: int) -> int:
    """Return the size in bytes of one 4:2:0 picture without padding."""
    return width * height + 2 * half(width) * half(height)


def split(data: Array | Sequence[Array], pixel_format: str) -> Planes:
    """Return the planes of `data`, or raise FrameError if they do not fit the pixel format."""
    given = tuple(data) if isinstance(data, tuple | list) else (data,)
    for plane in given:
        if not isinstance(plane, np.ndarray) or plane.dtype != np.uint8:
            found = plane.dtype if isinstance(plane, np.ndarray) else type(plane).__name__
            raise FrameError(
                f"Pixels must be numpy arrays of uint8 (0 to 255), not {found}. "
                "To pass a ready tensor, put it in a dict under the input's name."
            )
    if given and all(plane.ndim >= 2 and plane.size for plane in given):
        arrange = _as_subsampled_planes if pixel_format in SUBSAMPLED else _as_full_size_planes
        if planes := arrange(given, pixel_format):
            return planes
    shapes = " and ".join(str(plane.shape) for plane in given) or "nothing"
    raise FrameError(f"A {pixel_format} frame has shape {_SHAPES[pixel_format]}; got {shapes}.")


def unpack(buffer: Array, pixel_format: str, width: int, height: int) -> Planes:
    """Return the planes of a flat 4:2:0 buffer."""
    luma, chroma = buffer[: width * height].reshape(height, width), buffer[width * height :]
    if pixel_format == "nv12":
        return luma, chroma.reshape(half(height), half(width), 2)
    return luma, *chroma.reshape(2, half(height), half(width))


def pack(yuv: Array, pixel_format: str) -> Array:
    """Subsample interleaved YUV pixels into one (h * 3/2, w) array."""
    height, width = yuv.shape[:2]
    if height % 2 or width % 2:
        raise FrameError(
            f"One {pixel_format} array cannot hold {width}x{height} pixels; "
            "crop to even sizes, or use 'yuv444'."
        )
    chroma = cv2.resize(yuv, (width // 2, height // 2), interpolation=cv2.INTER_AREA)[..., 1:]
    if pixel_format == "i420":
        chroma = chroma.transpose(2, 0, 1)
    return np.concatenate([yuv[..., 0], chroma.reshape(-1, width)])


def crop(planes: Planes, pixel_format: str, x1: int, y1: int, x2: int, y2: int) -> Planes:
    """Crop each plane. 4:2:0 chroma is upsampled if the box starts on an odd row or column."""
    luma = planes[0][y1:y2, x1:x2]
    if pixel_format not in SUBSAMPLED:
        return luma, *(plane[y1:y2, x1:x2] for plane in planes[1:])
    chroma = [plane[y1 // 2 : half(y2), x1 // 2 : half(x2)] for plane in planes[1:]]
    if x1 % 2 or y1 % 2:
        rows, columns = slice(y1 % 2, y1 % 2 + y2 - y1), slice(x1 % 2, x1 % 2 + x2 - x1)
        return luma, *(upsample(plane)[rows, columns] for plane in _split_channels(chroma))
    return luma, *chroma


def upsample(chroma: Array) -> Array:
    """Double a chroma plane's width and height by repeating its samples."""
    return cv2.resize(chroma, None, fx=2, fy=2, interpolation=cv2.INTER_NEAREST)


def interleave(planes: Sequence[Array]) -> Array:
    """Merge planes of equal size into one array of pixels."""
    return planes[0] if len(planes) == 1 else cv2.merge(_split_channels(planes))


def _split_channels(planes: Sequence[Array]) -> list[Array]:
    """Split any interleaved planes, so that each array has one channel."""
    channels: list[Array] = []
    for plane in planes:
        channels += cv2.split(plane) if plane.ndim > 2 else [plane]
    return channels


def _as_full_size_planes(planes: Planes, pixel_format: str) -> Planes | None:
    """Return the planes of a format without subsampling, or None if the shapes do not fit."""
    first = planes[0]
    if pixel_format == "gray":
        fits = len(planes) == 1 and first.shape[2:] in ((), (1,))
        return (first if first.ndim == 2 else first[..., 0],) if fits else None
    shapes = [plane.shape for plane in planes]
    return planes if shapes in ([(*first.shape[:2], 3)], [first.shape[:2]] * 3) else None


def _as_subsampled_planes(planes: Planes, pixel_format: str) -> Planes | None:
    """Return the planes of an nv12 or i420 picture, or None if the shapes do not fit."""
    luma, *chroma = planes
    if luma.ndim != 2:
        return None
    height, width = luma.shape
    if not chroma:
        if height % 3 or width % 2:
            return None
        height = height // 3 * 2
        if pixel_format == "i420":
            return luma[:height], *luma[height:].reshape(2, height // 2, width // 2)
        luma, chroma = luma[:height], [luma[height:]]
    size = half(height), half(width)
    shapes = [plane.shape for plane in chroma]
    if pixel_format == "i420":
        return planes if shapes == [size, size] else None
    if shapes in ([(*size, 2)], [(size[0], size[1] * 2)]):
        return luma, chroma[0].reshape(*size, 2)
    return None
