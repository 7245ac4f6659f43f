"""An object's mask, computed on demand from a model's prototypes, and only inside its box."""

import math
from typing import Any, NamedTuple

import cv2
import numpy as np

from evo._util.tensors import Array
from evo.frames.geometry import Size
from evo.tasks.context import Box
from evo.tasks.run_length import encode_mask

_STRIP_ROWS = 128  # enlarged at a time, which bounds the memory for floats


class MaskGrid(NamedTuple):
    """Where a frame lies on the prototypes' cells: `cell = pixel * scale + offset`, in x and y.

    Whole numbers are the centres of pixels and of cells.
    """

    frame_size: Size
    scale: tuple[float, float]
    offset: tuple[float, float]


class LazyMask:
    """A mask that is stored as the few numbers it follows from. Any thread may read it."""

    def __init__(self, weights: Array, prototypes: Array, grid: MaskGrid, box: Box) -> None:
        self.grid = grid
        self.box = box
        # The weights and prototypes, and once these have been combined, the logits alone.
        self._source: tuple[Array, Array] | Array = (weights, prototypes)

    def __getstate__(self) -> dict[str, Any]:
        self._combine_prototypes()  # they take megabytes, and the box's logits kilobytes
        return vars(self)

    @property
    def bounds(self) -> tuple[int, int, int, int]:
        """The box in whole pixels: the first column and row inside it, and the first beyond it."""
        x1, y1, x2, y2 = map(math.ceil, self.box)
        return x1, y1, x2, y2

    def compute_crop(self) -> Array:
        """Return the boolean mask within `bounds`."""
        x1, y1, x2, y2 = self.bounds
        crop = np.zeros((y2 - y1, x2 - x1), bool)
        if not crop.size:
            return crop
        logits = self._combine_prototypes()
        (scale_x, scale_y), (offset_x, offset_y) = self.grid.scale, self.grid.offset
        left = x1 * scale_x + offset_x - self._first_cell(0)
        for row in range(0, len(crop), _STRIP_ROWS):
            strip = crop[row : row + _STRIP_ROWS]
            top = (y1 + row) * scale_y + offset_y - self._first_cell(1)
            enlarged = cv2.warpAffine(
                logits,
                np.array([[scale_x, 0, left], [0, scale_y, top]]),
                (strip.shape[1], strip.shape[0]),
                flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
                borderMode=cv2.BORDER_REPLICATE,
            )
            np.greater(enlarged, 0, out=strip)
        return crop

    def compute_array(self) -> Array:
        """Return the boolean mask at the frame's size."""
        width, height = self.grid.frame_size
        x1, y1, x2, y2 = self.bounds
        mask = np.zeros((height, width), bool)
        mask[y1:y2, x1:x2] = self.compute_crop()
        return mask

    def encode(self) -> dict[str, Any]:
        """Return COCO's run-length form."""
        return encode_mask(self.compute_crop(), self.bounds[:2], self.grid.frame_size)

    def _first_cell(self, axis: int) -> int:
        """Return the first cell that the box needs, in x (0) or y (1)."""
        position = self.bounds[axis] * self.grid.scale[axis] + self.grid.offset[axis]
        return max(math.floor(position), 0)

    def _combine_prototypes(self) -> Array:
        """Return the logits of the cells under the box, and let go of the prototypes."""
        source = self._source
        if not isinstance(source, tuple):
            return source
        weights, prototypes = source
        spans = []
        for axis, cells in enumerate([prototypes.shape[2], prototypes.shape[1]]):
            last = self.bounds[axis + 2] * self.grid.scale[axis] + self.grid.offset[axis]
            first = min(self._first_cell(axis), cells - 1)
            spans.append(slice(first, max(math.ceil(last), first) + 1))
        window = prototypes[:, spans[1], spans[0]].astype(np.float32, copy=False)
        logits: Array = np.einsum("c,chw->hw", weights.astype(np.float32), window, order="C")
        self._source = logits
        return logits


def mask_iou(a: LazyMask, b: LazyMask) -> float:
    """Return the intersection over union of two masks of one frame. Two empty masks give 1."""
    crops = a.compute_crop(), b.compute_crop()
    left, top = np.maximum(a.bounds[:2], b.bounds[:2])
    right, bottom = np.minimum(a.bounds[2:], b.bounds[2:])
    intersection = 0
    if left < right and top < bottom:
        first, second = (
            crop[top - y : bottom - y, left - x : right - x]
            for crop, (x, y, _, _) in zip(crops, (a.bounds, b.bounds), strict=True)
        )
        intersection = int(np.count_nonzero(first & second))
    union = sum(int(np.count_nonzero(crop)) for crop in crops) - intersection
    return intersection / union if union else 1.0
