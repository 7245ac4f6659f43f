"""Pillow's antialiasing filters, as matrix products.

Like Pillow, this resizes across and then down, and rounds after each, so the two differ by at most
a level or two in a few pixels. But BLAS does the sums, and only for the part that is kept.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import cv2
import numpy as np

from evo._util.tensors import Array
from evo.frames.color import rounded
from evo.frames.geometry import Extent

_BAND = 8  # output pixels to a product: more would mostly multiply zeros


def _triangle(x: Array) -> Array:
    return np.where(x < 1, 1 - x, 0)


def _cubic(x: Array) -> Array:
    """Keys' kernel, with a = -0.5."""
    near, far = (1.5 * x - 2.5) * x * x + 1, ((-0.5 * x + 2.5) * x - 4) * x + 2
    return np.where(x < 1, near, np.where(x < 2, far, 0))


FILTERS: dict[str, tuple[Callable[[Array], Array], int]] = {
    "linear-antialias": (_triangle, 1),
    "cubic-antialias": (_cubic, 2),
}
"""Each one's weight by distance, and its reach."""


class _Axis(NamedTuple):
    read: slice  # of the source
    size: int  # of the result
    bands: list[tuple[slice, slice, Array]]  # of the result, of what is read, and the weights


def resize(
    plane: Array,
    size: tuple[int, int],
    columns: range,
    rows: range,
    name: str,
    extents: tuple[Extent, Extent] | None = None,
) -> Array:
    """Those columns and rows of `plane`, or of its `extents` across and down, resized to `size`."""
    height, width = plane.shape[:2]
    extents = extents or (Extent(0, width), Extent(0, height))
    across = _axis(width, extents[0], size[0], columns, name)
    down = _axis(height, extents[1], size[1], rows, name)
    narrow = _shrink_rows(cv2.transpose(plane[down.read, across.read]), across)
    return _shrink_rows(cv2.transpose(narrow), down)


def _shrink_rows(pixels: Array, axis: _Axis) -> Array:
    flat = pixels.reshape(len(pixels), -1)
    result = np.empty((axis.size, flat.shape[1]), np.float32)
    for made, read, weights in axis.bands:
        np.matmul(weights, flat[read].astype(np.float32), out=result[made])
    return rounded(result).reshape(axis.size, *pixels.shape[1:])


@functools.lru_cache(maxsize=64)
def _axis(before: int, extent: Extent, after: int, kept: range, name: str) -> _Axis:
    kernel, reach = FILTERS[name]
    step = extent.length / after
    width = max(step, 1)
    # Whole bands, so that all the weights come from one array; the surplus is cut off below.
    places = kept.start + np.arange(-(-len(kept) // _BAND) * _BAND)
    centres = extent.start + (np.minimum(places, kept[-1]).reshape(-1, _BAND, 1) + 0.5) * step
    firsts = np.maximum(centres[:, 0, 0] - reach * width, 0).astype(int)
    ends = np.minimum(np.ceil(centres[:, -1, 0] + reach * width), before).astype(int)
    sources = firsts[:, None, None] + np.arange((ends - firsts).max())
    weights = kernel(abs(sources + 0.5 - centres).astype(np.float32) / width) * (sources < before)
    weights /= weights.sum(axis=2, keepdims=True)
    origin, bands = int(firsts[0]), []
    for number, (first, end) in enumerate(zip(firsts.tolist(), ends.tolist(), strict=True)):
        made = slice(number * _BAND, min((number + 1) * _BAND, len(kept)))
        band = weights[number, : made.stop - made.start, : end - first]
        bands.append((made, slice(first - origin, end - origin), band))
    return _Axis(slice(origin, int(ends[-1])), len(kept), bands)
