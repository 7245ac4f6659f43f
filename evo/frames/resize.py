"""Resizing one plane of a picture with any of the recipe's filters."""

import cv2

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
        if interpolation in antialias.FILTERS:
            columns = range(placement.width)[left : left + target[0]]
            rows = range(placement.height)[top : top + target[1]]
            return antialias.resize(plane, size, columns, rows, interpolation, extents)
        plane = cv2.resize(plane, size, interpolation=_OPENCV_FILTERS[interpolation])
    return plane[top : top + target[1], left : left + target[0]]
