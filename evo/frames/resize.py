"""Resizing one plane of a picture with any of the recipe's filters."""

import cv2
import numpy as np

from evo._util.tensors import Array
from evo.frames import antialias
from evo.frames.geometry import Extent, Placement, Size

_OPENCV_FILTERS = {
    "nearest": cv2.INTER_NEAREST,
    "linear": cv2.INTER_LINEAR,
    "cubic": cv2.INTER_CUBIC,
    "area": cv2.INTER_AREA,
}
SLOW = ("area", *antialias.FILTERS)
"""The filters that read every source pixel, and so cost more than copying the picture."""


def resize(
    plane: Array,
    placement: Placement,
    target: Size,
    interpolation: str,
    extents: tuple[Extent, Extent] | None = None,
) -> Array:
    """Resize to the placement's size, and return the part that falls inside the target.

    `extents` are for a picture that does not fill its plane, and need an antialiasing filter.
    """
    size = placement.width, placement.height
    left, top = max(0, -placement.x), max(0, -placement.y)
    if plane.shape[1::-1] != size:
        columns = range(placement.width)[left : left + target[0]]
        rows = range(placement.height)[top : top + target[1]]
        if interpolation == "nearest-exact":
            plane = plane[_nearest_pixels(plane.shape[0], placement.height, rows)]
            return plane.take(_nearest_pixels(plane.shape[1], placement.width, columns), axis=1)
        if interpolation in antialias.FILTERS:
            return antialias.resize(plane, size, columns, rows, interpolation, extents)
        plane = cv2.resize(plane, size, interpolation=_OPENCV_FILTERS[interpolation])
    return plane[top : top + target[1], left : left + target[0]]


def _nearest_pixels(source_size: int, size: int, kept: range) -> Array:
    """Return the source pixel under the centre of each kept pixel of a resized axis."""
    # Pillow adds up its steps, and their rounding errors decide which way a tie falls.
    steps = np.full(kept.stop, source_size / size)
    steps[0] /= 2
    return steps.cumsum()[kept.start :].astype(np.intp)
