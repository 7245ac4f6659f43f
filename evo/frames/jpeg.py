"""What a JPEG's header says: its size, and how its EXIF orientation turns it."""

import functools
import struct
from collections.abc import Iterator
from typing import NamedTuple

import cv2
import numpy as np

from evo.frames.geometry import Size

_START = b"\xff\xd8"
_SEGMENT = struct.Struct(">HH")  # a marker, and the length of all that follows it
_FRAME_HEADER = struct.Struct(">BHH")  # bits a sample, height and width
_FRAMES = (0xFFC0, 0xFFC1, 0xFFC2)  # baseline, extended and progressive
_PREAMBLE = {0xFFC4, 0xFFDB, 0xFFDD, 0xFFFE, *range(0xFFE0, 0xFFF0)}  # tables and metadata
_APP1, _SCAN = 0xFFE1, 0xFFDA


class Orientation(NamedTuple):
    """Whether the upright picture's sides are swapped, and which of its axes run backwards."""

    transposed: bool = False
    flipped_x: bool = False
    flipped_y: bool = False


def stored_size(data: bytes) -> Size | None:
    """Of an ordinary JPEG. Pillow reads any other; it would add a tenth to a small one's time."""
    for marker, start, _ in _segments(data):
        if marker in _FRAMES and start + _SEGMENT.size + _FRAME_HEADER.size <= len(data):
            bits, height, width = _FRAME_HEADER.unpack_from(data, start + _SEGMENT.size)
            return (width, height) if bits == 8 and width and height else None
    return None


def orientation(data: bytes) -> Orientation | None:
    """How OpenCV will turn the picture, or None if the header is too unusual to tell.

    EXIF readers disagree about damaged and repeated tags. So this asks OpenCV itself, by having it
    decode a tiny picture with the same metadata.
    """
    segments = list(_segments(data))
    if not segments or segments[-1][0] != _SCAN:
        return None
    metadata = b"".join(data[start:end] for marker, start, end in segments if marker == _APP1)
    if not metadata:
        return Orientation()
    probe = _START + metadata + _probe().removeprefix(_START)
    pixels = cv2.imdecode(np.frombuffer(probe, np.uint8), cv2.IMREAD_GRAYSCALE)
    if pixels is None:
        return None
    y, x = divmod(int(pixels.argmax()), pixels.shape[1])
    return Orientation(pixels.shape[0] > pixels.shape[1], x > 0, y > 0)


def _segments(data: bytes) -> Iterator[tuple[int, int, int]]:
    """Each segment's marker, start and end, as far as the first that is not part of a header."""
    start = len(_START) if data.startswith(_START) else len(data)
    while start + _SEGMENT.size <= len(data):
        marker, length = _SEGMENT.unpack_from(data, start)
        end = start + 2 + length
        yield marker, start, end
        if length < 2 or not (marker in _PREAMBLE or marker in _FRAMES):
            return
        start = end


@functools.cache
def _probe() -> bytes:
    """A wide, black JPEG with a white pixel at its top left."""
    return cv2.imencode(".jpg", np.array([[255, 0, 0], [0, 0, 0]], np.uint8))[1].tobytes()
