"""Resizing one plane."""

import cv2
import numpy as np
from PIL import Image

from evo.frames.geometry import Placement, Size
from evo.tensors import Array

_OPENCV = {
    "nearest": cv2.INTER_NEAREST,
    "linear": cv2.INTER_LINEAR,
    "cubic": cv2.INTER_CUBIC,
    "area": cv2.INTER_AREA,
}
_PILLOW = {
    "linear-antialias": Image.Resampling.BILINEAR,
    "cubic-antialias": Image.Resampling.BICUBIC,
}
SLOW = ("area", *_PILLOW)
"""The filters that read every source pixel, and so cost more than copying the picture."""


def resize(plane: Array, at: Placement, target: Size, interpolation: str) -> Array:
    """Resize to the placement's size, and return the part that falls inside the target."""
    size = at.width, at.height
    if plane.shape[1::-1] == size:
        resized = plane
    elif interpolation in _OPENCV:
        resized = cv2.resize(plane, size, interpolation=_OPENCV[interpolation])
    elif plane.shape[2:] == (2,):  # Pillow would take the second channel for alpha
        return cv2.merge([resize(each, at, target, interpolation) for each in cv2.split(plane)])
    else:
        resized = np.asarray(Image.fromarray(plane).resize(size, _PILLOW[interpolation]))
    left, top = max(0, -at.x), max(0, -at.y)
    return resized[top : top + target[1], left : left + target[0]]
