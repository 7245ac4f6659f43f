"""Conversion between RGB, BGR, grey and YUV pixels."""

import functools
from typing import NamedTuple

import cv2
import numpy as np

from evo._util.tensors import Array

# The weights of red and of blue in each colour space's luma.
LUMA_WEIGHTS = {"bt601": (0.299, 0.114), "bt709": (0.2126, 0.0722), "bt2020": (0.2627, 0.0593)}
RANGES = {"limited": (16, 219, 224), "full": (0, 255, 255)}  # black, luma span, chroma span


class Encoding(NamedTuple):
    """What a pixel's channels mean. The space and range matter for yuv444 alone."""

    color: str
    space: str = "bt601"
    range: str = "limited"


_OPENCV_CONVERSIONS = {
    ("rgb", "bgr"): cv2.COLOR_RGB2BGR,
    ("bgr", "rgb"): cv2.COLOR_BGR2RGB,
    ("rgb", "gray"): cv2.COLOR_RGB2GRAY,
    ("bgr", "gray"): cv2.COLOR_BGR2GRAY,
    ("gray", "rgb"): cv2.COLOR_GRAY2RGB,
    ("gray", "bgr"): cv2.COLOR_GRAY2BGR,
}


def convert(pixels: Array, source: Encoding, target: Encoding) -> Array:
    """Convert interleaved pixels to another encoding, or return them as they are if it is equal."""
    if source == target:
        return pixels
    if (source.color, target.color) in _OPENCV_CONVERSIONS:
        return cv2.cvtColor(pixels, _OPENCV_CONVERSIONS[source.color, target.color])
    if "gray" in (source.color, target.color):
        rgb = Encoding("rgb")
        return convert(convert(pixels, source, rgb), rgb, target)
    # OpenCV's own YUV conversions are BT.601 only.
    return cv2.transform(pixels, _conversion_matrix(source, target))


def round_to_uint8(pixels: Array) -> Array:
    """Round floats to uint8, clipping them to 0 and 255."""
    return cv2.convertScaleAbs(cv2.threshold(pixels, 0, 0, cv2.THRESH_TOZERO)[1])


@functools.cache
def _conversion_matrix(source: Encoding, target: Encoding) -> Array:
    """Return the 3x4 affine matrix from one three-channel encoding to another."""
    matrix: Array = _matrix_from_rgb(target) @ np.linalg.inv(_matrix_from_rgb(source))
    return matrix[:3]


def _matrix_from_rgb(encoding: Encoding) -> Array:
    """Return the affine matrix from (r, g, b, 1) to the encoding's three channels and 1."""
    if encoding.color != "yuv444":
        return np.eye(4)[[0, 1, 2, 3] if encoding.color == "rgb" else [2, 1, 0, 3]]
    red, blue = LUMA_WEIGHTS[encoding.space]
    black, luma_span, chroma_span = RANGES[encoding.range]
    y = np.array([red, 1 - red - blue, blue])
    u = (np.array([0, 0, 1]) - y) / (2 * (1 - blue))
    v = (np.array([1, 0, 0]) - y) / (2 * (1 - red))
    return np.array(
        [
            [*y * luma_span / 255, black],
            [*u * chroma_span / 255, 128],
            [*v * chroma_span / 255, 128],
            [0, 0, 0, 1],
        ]
    )
