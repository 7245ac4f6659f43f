"""Resizing with Pillow's antialiasing filters, computed as matrix products.

Like Pillow, this resizes across and then down, and rounds after each, so the two differ by at most
a level or two in a few pixels. But BLAS does the sums, and only for the part that is kept.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import cv2
import numpy as np

from evo._util.tensors import Array
from evo.frames.color import round_to_uint8
from evo.frames.geometry import Extent

_BAND = 8  # output pixels per matrix product; with more, most weights would be zero


def _triangle(x: Array) -> Array:
    """Return the linear filter's weight at each distance."""
    return np.where(x < 1, 1 - x, 0)


def _cubic(x: Array) -> Array:
    """Return the weight of Keys' cubic kernel, with a = -0.5, at each distance."""
    near, far = (1.5 * x - 2.5) * x * x + 1, ((-0.5 * x + 2.5) * x - 4) * x + 2
    return np.where(x < 1, near, np.where(x < 2, far, 0))


FILTERS: dict[str, tuple[Callable[[Array], Array], int]] = {
    "linear-antialias": (_triangle, 1),
    "cubic-antialias": (_cubic, 2),
}
"""Each filter's kernel, which gives a weight for a distance, and its support in pixels."""


class _AxisWeights(NamedTuple):
    """The banded matrix that resizes one axis."""

    source: slice  # the source pixels that are read
    size: int  # the number of output pixels
    bands: list[tuple[slice, slice, Array]]  # output pixels, their part of `source`, and weights


def resize(
    plane: Array,
    size: tuple[int, int],
    columns: range,
    rows: range,
    name: str,
    extents: tuple[Extent, Extent] | None = None,
) -> Array:
    """Resize `plane`, or its `extents` in x and y, to `size`; return these columns and rows."""
    height, width = plane.shape[:2]
    extents = extents or (Extent(0, width), Extent(0, height))
    across = _axis_weights(width, extents[0], size[0], columns, name)
    down = _axis_weights(height, extents[1], size[1], rows, name)
    narrow = _resize_rows(cv2.transpose(plane[down.source, across.source]), across)
    return _resize_rows(cv2.transpose(narrow), down)


def _resize_rows(pixels: Array, axis: _AxisWeights) -> Array:
    """Resize an array along its first axis."""
    flat = pixels.reshape(len(pixels), -1)
    result = np.empty((axis.size, flat.shape[1]), np.float32)
    for written, read, weights in axis.bands:
        np.matmul(weights, flat[read].astype(np.float32), out=result[written])
    return round_to_uint8(result).reshape(axis.size, *pixels.shape[1:])


@functools.lru_cache(maxsize=64)
def _axis_weights(
    source_size: int, extent: Extent, full_size: int, kept: range, name: str
) -> _AxisWeights:
    """Compute the weights for the `kept` pixels of an axis that is resized to `full_size`."""
    kernel, support = FILTERS[name]
    step = extent.length / full_size
    width = max(step, 1)
    # Whole bands, so that all the weights come from one array; the surplus is cut off below.
    positions = kept.start + np.arange(math.ceil(len(kept) / _BAND) * _BAND)
    centres = extent.start + (np.minimum(positions, kept[-1]).reshape(-1, _BAND, 1) + 0.5) * step
    starts = np.maximum(centres[:, 0, 0] - support * width, 0).astype(int)
    ends = np.minimum(np.ceil(centres[:, -1, 0] + support * width), source_size).astype(int)
    sources = starts[:, None, None] + np.arange((ends - starts).max())
    weights = kernel(abs(sources + 0.5 - centres).astype(np.float32) / width) * (
        sources < source_size
    )
    weights /= weights.sum(axis=2, keepdims=True)
    origin, bands = int(starts[0]), []
    for number, (first, end) in enumerate(zip(starts.tolist(), ends.tolist(), strict=True)):
        written = slice(number * _BAND, min((number + 1) * _BAND, len(kept)))
        band = weights[number, : written.stop - written.start, : end - first]
        bands.append((written, slice(first - origin, end - origin), band))
    return _AxisWeights(slice(origin, int(ends[-1])), len(kept), bands)
