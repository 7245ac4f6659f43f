"""Reading a JPEG's size and EXIF orientation from its header."""

import functools
import struct
from collections.abc import Iterator
from typing import NamedTuple

import cv2
import numpy as np

from evo.frames.geometry import Size

_START_OF_IMAGE = b"\xff\xd8"
_SEGMENT_HEADER = struct.Struct(">HH")  # a marker, and the length of all that follows it
_FRAME_HEADER = struct.Struct(">BHH")  # bits a sample, height and width
_START_OF_FRAME = (0xFFC0, 0xFFC1, 0xFFC2)  # baseline, extended and progressive
_TABLES_AND_METADATA = {0xFFC4, 0xFFDB, 0xFFDD, 0xFFFE, *range(0xFFE0, 0xFFF0)}
_APP1, _START_OF_SCAN = 0xFFE1, 0xFFDA


class Orientation(NamedTuple):
    """Whether the upright picture's sides are swapped, and which of its axes run backwards."""

    transposed: bool = False
    flipped_x: bool = False
    flipped_y: bool = False


def stored_size(data: bytes) -> Size | None:
    """Return an ordinary 8-bit JPEG's size before EXIF rotation, or None for any other data.

    Reading this header with Pillow would add a tenth to the time of decoding a small JPEG.
    """
    for marker, start, _ in _segments(data):
        if marker in _START_OF_FRAME and start + _SEGMENT_HEADER.size + _FRAME_HEADER.size <= len(
            data
        ):
            bits, height, width = _FRAME_HEADER.unpack_from(data, start + _SEGMENT_HEADER.size)
            return (width, height) if bits == 8 and width and height else None
    return None


def orientation(data: bytes) -> Orientation | None:
    """Return how OpenCV will turn the picture, or None if the header is too unusual to tell.

    EXIF readers disagree about damaged and repeated tags. So this asks OpenCV itself, by having it
    decode a tiny picture with the same metadata.
    """
    segments = list(_segments(data))
    if not segments or segments[-1][0] != _START_OF_SCAN:
        return None
    metadata = b"".join(data[start:end] for marker, start, end in segments if marker == _APP1)
    if not metadata:
        return Orientation()
    probe = _START_OF_IMAGE + metadata + _probe_image().removeprefix(_START_OF_IMAGE)
    pixels = cv2.imdecode(np.frombuffer(probe, np.uint8), cv2.IMREAD_GRAYSCALE)
    if pixels is None:
        return None
    y, x = divmod(int(pixels.argmax()), pixels.shape[1])
    return Orientation(pixels.shape[0] > pixels.shape[1], x > 0, y > 0)


def _segments(data: bytes) -> Iterator[tuple[int, int, int]]:
    """Yield each segment's marker, start and end, up to the first that is not in the header."""
    start = len(_START_OF_IMAGE) if data.startswith(_START_OF_IMAGE) else len(data)
    while start + _SEGMENT_HEADER.size <= len(data):
        marker, length = _SEGMENT_HEADER.unpack_from(data, start)
        end = start + 2 + length
        yield marker, start, end
        if length < 2 or not (marker in _TABLES_AND_METADATA or marker in _START_OF_FRAME):
            return
        start = end


@functools.cache
def _probe_image() -> bytes:
    """Return a wide, black JPEG with a white pixel at its top left."""
    return cv2.imencode(".jpg", np.array([[255, 0, 0], [0, 0, 0]], np.uint8))[1].tobytes()
