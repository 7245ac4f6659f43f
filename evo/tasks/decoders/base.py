"""What all decoders share: their types, and the checks on scores, boxes and grids.

A decoder thresholds first and decodes only the few rows that remain. It also checks a sample of
the other rows, so that another family's outputs are an error even in a frame with nothing in it.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from evo._util.tensors import Array
from evo.errors import FrameError
from evo.frames.geometry import Size
from evo.frames.recipe import Preprocess
from evo.tasks.coco import COCO

Shape = tuple[int | str | None, ...]

_SAMPLED_ROWS = 64  # enough to tell one family's rows from another's
_ROUNDING = 0.05  # how far an 8-bit model's probabilities may lie outside 0 to 1
_MAX_FRACTION = 1.5  # a box in fractions of the input may reach a little past its edge
_MAX_UNCLIPPED_FRACTION = 4  # YOLO's unlikely boxes reach further
_MIN_SIDE = 32  # in a smaller input, pixels can look like fractions
# The usual three heads, then with a P6 head, a P2 head, or both; then the two of the tiny models.
_STRIDES = (8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32), (4, 8, 16, 32, 64), (16, 32)


class WrongOutputsError(FrameError):
    """The outputs' values cannot be this decoder's. The message is a clause that says why."""


class Candidates(NamedTuple):
    """The boxes that pass the score threshold, before non-maximum suppression."""

    boxes: Array  # x1, y1, x2, y2 in the input's pixels
    scores: Array
    class_ids: Array
    after_nms: bool = False  # the model has suppressed overlaps itself
    # Which of the model's boxes these are. The yolov8 decoder sets it, for ExtendedDetect.
    indices: Array | None = None
    unit: Size | None = None  # the input's size, if the model gave fractions of it
    landmarks: Array | None = None  # for each face, rows of x, y in the input's pixels

    def times(self, unit: Size | None) -> "Candidates":
        """Return these with their boxes in pixels, given what `find_unit` found."""
        return self._replace(boxes=self.boxes * (unit * 2), unit=unit) if unit else self


NO_CANDIDATES = Candidates(np.empty((0, 4)), np.empty(0), np.empty(0, int))


class Signature(NamedTuple):
    """What is known of a model without looking at its values."""

    outputs: tuple[tuple[str, Shape], ...]  # names and shapes
    input_size: Size | None
    label_count: int | None

    def of_rank(self, rank: int) -> dict[str, Shape]:
        """Return the shapes of the outputs with this many dimensions, by name."""
        return {name: shape for name, shape in self.outputs if len(shape) == rank}


@dataclass(frozen=True)
class Layout:
    """Which of a model's outputs hold its boxes, and how to read them."""

    names: tuple[str, ...]  # the outputs that `decode` takes, in order
    decode: Callable[[Sequence[Array], Size, float], Candidates]
    class_count: int | None  # None if the shapes do not say
    labels: tuple[str, ...] = COCO  # used if there are none, and the number of classes matches
    recipe: Preprocess | None = None  # for decoders whose families differ in it
    dynamic_size: Preprocess | None = None  # the size to use if the model's input has none
    needs_labels: str = ""  # why the outputs cannot be read without labels, if so


@dataclass(frozen=True)
class Decoder:
    """One detector family: how to recognise its outputs, its recipe and its default thresholds."""

    find_layout: Callable[[Signature], Layout | None]  # None if the shapes do not fit
    expected_outputs: str  # in words, for error messages
    recipe: Preprocess | None
    score: float
    iou: float
    per_class_nms: bool  # whether a box suppresses only its own class
    has_landmarks: bool = False  # whether its models may give them


def find_table(model: Signature) -> tuple[str, Shape] | None:
    """Return the name and shape of the one output that holds both boxes and scores, if any.

    Other outputs, such as raw heads and hidden states, are ignored. Separate boxes and mask
    prototypes are not, because they show that the table is something else.
    """
    tables = model.of_rank(3)
    if not tables or (len(model.outputs) > 1 and any(shape[2] == 4 for shape in tables.values())):
        return None

    def likelihood(name: str) -> tuple[bool, bool]:
        on_grid = any(is_grid(size, model.input_size) for size in tables[name][1:])
        return name in ("output", "output0"), on_grid

    name = max(tables, key=likelihood)
    if has_mask_prototypes(model):
        counts = {count_classes(size, other) for size in tables[name][1:] for other in (4, 5)}
        if model.label_count is None or model.label_count not in counts:
            return None
    return name, tables[name]


def has_mask_prototypes(model: Signature) -> bool:
    """Return whether an output looks like the 32 mask prototypes of a YOLO segmentation model."""
    return any(shape[1] == 32 for shape in model.of_rank(4).values())


def count_classes(columns: int | str | None, other_columns: int) -> int | None:
    """Return the number of columns that are classes, or None for a dynamic dimension."""
    return max(columns - other_columns, 0) if isinstance(columns, int) else None


def grid_strides(cells: int | str | None, size: Size) -> tuple[int, ...] | None:
    """Return the strides whose grids over an input of this size have this many cells, if any."""
    width, height = size
    for strides in _STRIDES:
        if cells == sum((width // stride) * (height // stride) for stride in strides):
            return strides
    return None


def is_grid(rows: int | str | None, size: Size | None) -> bool:
    """Return whether there is a row for each cell of the input's grids, or three for anchors."""
    if size is None or not isinstance(rows, int):
        return False
    return bool(grid_strides(rows, size) or (rows % 3 == 0 and grid_strides(rows // 3, size)))


@functools.lru_cache(maxsize=32)
def grid(size: Size, strides: tuple[int, ...]) -> Array:
    """Return a row of x, y and stride for each grid cell, with x varying fastest."""
    width, height = size
    cells = []
    for stride in strides:
        cells += [(x, y, stride) for y in range(height // stride) for x in range(width // stride)]
    return np.array(cells)


def sample_rows(rows: Array) -> Array:
    """Return a view of a few evenly spaced rows."""
    return rows[:: len(rows) // _SAMPLED_ROWS + 1]


def above(scores: Array, threshold: float) -> tuple[Array, Array]:
    """Return the indices and values of the scores above `threshold`."""
    # Written this way, NaN passes too, and is then refused without a second pass over the scores.
    [indices] = (~(scores <= threshold)).nonzero()
    passed = scores[indices]
    return indices, check_probabilities(passed) if len(indices) else passed


def check_probabilities(scores: Array) -> Array:
    """Return the scores, or raise FrameError if one is not finite or is above 1."""
    highest = float(scores.max(initial=0))
    if not math.isfinite(highest):
        raise FrameError("The model's scores hold NaN or infinity, so they locate nothing.")
    if highest > 1 + _ROUNDING:
        raise WrongOutputsError(f"a score of {highest:.3g} is no probability")
    return scores


def check_not_logits(scores: Array) -> None:
    """Raise WrongOutputsError if a score is negative, other than the -1 that pads some exports."""
    if scores.min(initial=0) < -_ROUNDING:
        negative = scores[(scores < -_ROUNDING) & (scores != -1)]
        if negative.size:
            raise WrongOutputsError(f"a score of {negative.min():.3g} is no probability")


def find_unit(boxes: Array, size: Size, may_be_fractions: bool | np.bool_) -> Size | None:
    """Return the input's size if rows of four coordinates are fractions of it, or None for pixels.

    Exports for TensorFlow Lite give fractions, so that 8 bits can hold boxes and scores alike.
    """
    most = _MAX_UNCLIPPED_FRACTION if may_be_fractions else _MAX_FRACTION
    if sample_rows(boxes).max(initial=0) > most or min(size) < _MIN_SIDE:
        return None
    if not 0 < boxes.max(initial=0) <= most:
        return None
    if not may_be_fractions:
        raise WrongOutputsError("its boxes are fractions or offsets, not pixels")
    return size


def check_fractions(boxes: Array) -> None:
    """Raise WrongOutputsError unless rows of centre and size are fractions of the input."""
    if boxes.max(initial=0) > _MAX_FRACTION or boxes.min(initial=0) < 1 - _MAX_FRACTION:
        raise WrongOutputsError("its boxes are not fractions of the input's size")


def check_corners(boxes: Array) -> None:
    """Raise WrongOutputsError if so many boxes are inverted that they cannot be x1, y1, x2, y2."""
    sample = sample_rows(boxes)
    # A real model inverts a few of the boxes that it gives no score to.
    if np.count_nonzero(sample[:, 2:] < sample[:, :2]) > max(len(sample) // 2, 8):
        raise WrongOutputsError("its boxes are not pairs of corners")


def corners(centres: Array, sizes: Array) -> Array:
    """Convert centres and sizes to rows of x1, y1, x2, y2."""
    halves = np.multiply(sizes, 0.5, dtype=np.float64)
    return np.concatenate([centres - halves, centres + halves], axis=1)


def grid_corners(offsets: Array, cells: Array) -> Array:
    """Convert offsets from grid cells and log sizes, both in strides, to x1, y1, x2, y2."""
    offsets, strides = offsets.astype(np.float64), cells[:, 2:]
    return corners((offsets[:, :2] + cells[:, :2]) * strides, np.exp(offsets[:, 2:]) * strides)
