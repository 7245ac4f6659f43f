"""The built-in decoders: each detector family's recipe, and how to read its outputs.

A decoder thresholds first and decodes only the few rows that remain. It also checks what it can:
the wrong decoder for a model has to be an error, not an empty list.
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

Shapes = Sequence[Sequence[int | str | None]]


class Candidates(NamedTuple):
    """The boxes that pass the score threshold, before non-maximum suppression."""

    boxes: Array  # x1, y1, x2, y2 in the input's pixels
    scores: Array
    class_ids: Array
    after_nms: bool = False  # the model has suppressed overlaps itself
    # Which of the model's boxes these are. The yolov8 decoder sets it, for Segment and Pose.
    indices: Array | None = None


_NO_CANDIDATES = Candidates(np.empty((0, 4)), np.empty(0), np.empty(0, int))
_SAMPLED_ROWS = 256  # enough to tell one family's boxes from another's


@dataclass(frozen=True)
class Decoder:
    """How to read one detector family's outputs, with its recipe and default thresholds."""

    decode: Callable[[Sequence[Array], Size, float], Candidates]
    count_classes: Callable[[Shapes], int | None]  # None if they do not say; 0 if they do not fit
    expected_outputs: str  # in words, for error messages
    recipe: Preprocess
    score: float
    iou: float
    per_class_nms: bool  # whether a box suppresses only its own class
    labels: tuple[str, ...] = COCO  # where the number of classes matches


def _decode_yolox(outputs: Sequence[Array], size: Size, threshold: float) -> Candidates:
    """Decode rows of grid offsets, log sizes, objectness and class scores."""
    rows = outputs[0][0]
    grid = _grid(size, (8, 16, 32))
    if len(rows) != len(grid):
        grid = _grid(size, (8, 16, 32, 64))
    if len(rows) != len(grid):
        raise _wrong_decoder(
            "yolox", f"{len(rows):,} rows are not its grids for {size[0]}x{size[1]}"
        )
    kept, scores, class_ids = _threshold_with_objectness(rows, threshold)
    if not len(kept):
        return _NO_CANDIDATES
    offsets, cells = rows[kept, :4].astype(np.float64), grid.take(kept, axis=0)
    if offsets[:, 2:].max() > 10:
        raise _wrong_decoder(
            "yolox", "its boxes are decoded already; export without decode_in_inference"
        )
    strides = cells[:, 2:]
    boxes = _corners((offsets[:, :2] + cells[:, :2]) * strides, np.exp(offsets[:, 2:]) * strides)
    return Candidates(boxes, scores, class_ids)


def _decode_yolov5(outputs: Sequence[Array], size: Size, threshold: float) -> Candidates:
    """Decode rows of centre, size, objectness and class scores."""
    rows = outputs[0][0]
    kept, scores, class_ids = _threshold_with_objectness(rows, threshold)
    boxes = rows[kept, :4]
    # A sample of the other rows shows the wrong decoder even in a frame with nothing in it.
    sample = rows[:: len(rows) // _SAMPLED_ROWS + 1, 2:4]
    if sample.min(initial=0) < 0 or boxes[:, 2:].min(initial=0) < 0:
        raise _wrong_decoder("yolov5", "some sizes are negative, as in YOLOX's raw output")
    return Candidates(_corners(boxes[:, :2], boxes[:, 2:]), scores, class_ids)


def _decode_yolov8(outputs: Sequence[Array], size: Size, threshold: float) -> Candidates:
    """Decode columns of centre, size and class scores, or an end-to-end export's final rows."""
    table = outputs[0][0]
    if _is_end_to_end(table.shape):
        [kept] = (_check_probabilities(table[:, 4]) > threshold).nonzero()
        rows = table[kept]
        if (rows[:, 5] % 1).any():
            raise _wrong_decoder("yolov8", "the last column is not a class number, so try 'yolov5'")
        return Candidates(
            rows[:, :4], rows[:, 4], rows[:, 5].astype(int), after_nms=True, indices=kept
        )
    kept, scores = _threshold(table[4:].max(axis=0), threshold)
    if not len(kept):
        return _NO_CANDIDATES
    rows = table.take(kept, axis=1).T
    boxes = _corners(rows[:, :2], rows[:, 2:4])
    return Candidates(boxes, scores, rows[:, 4:].argmax(axis=1), indices=kept)


def _decode_ultraface(outputs: Sequence[Array], size: Size, threshold: float) -> Candidates:
    """Decode face scores, and corners that are fractions of the input's size."""
    scores, boxes = sorted(outputs, key=lambda output: output.shape[2])
    kept, faces = _threshold(scores[0, :, 1], threshold)
    if not len(kept):
        return _NO_CANDIDATES
    boxes = boxes[0].take(kept, axis=0)
    if (boxes[:, 2:] < boxes[:, :2]).any():
        raise _wrong_decoder(
            "ultraface", "the boxes are raw offsets; export it with its postprocessing"
        )
    return Candidates(boxes * (size * 2), faces, np.ones(len(kept), int))


def _threshold_with_objectness(rows: Array, threshold: float) -> tuple[Array, Array, Array]:
    """Return the indices, scores and classes of rows whose objectness times class score passes."""
    likely, objectness = _threshold(rows[:, 4], threshold)
    if not len(likely):
        return likely, objectness, likely
    classes = rows[likely, 5:]
    scores = objectness * _check_probabilities(classes.max(axis=1)).astype(np.float32, copy=False)
    [passed] = (scores > threshold).nonzero()
    return likely[passed], scores[passed], classes.argmax(axis=1)[passed]


def _threshold(scores: Array, threshold: float) -> tuple[Array, Array]:
    """Return the indices and values of the scores above `threshold`."""
    # Written this way, NaN passes too, and is then refused without a second pass over the scores.
    [indices] = (~(scores <= threshold)).nonzero()
    passed = scores[indices]
    return indices, _check_probabilities(passed) if len(indices) else passed


def _check_probabilities(scores: Array) -> Array:
    """Return the scores, or raise FrameError if they cannot be probabilities."""
    highest = float(scores.max(initial=0))
    if not math.isfinite(highest):
        raise FrameError("The model's scores hold NaN or infinity, so they locate nothing.")
    if highest > 1.05:
        raise FrameError(f"A score of {highest:.3g} is no probability: is the decoder right?")
    return scores


def _corners(centres: Array, sizes: Array) -> Array:
    """Convert centres and sizes to rows of x1, y1, x2, y2."""
    halves = np.multiply(sizes, 0.5, dtype=np.float64)
    return np.concatenate([centres - halves, centres + halves], axis=1)


@functools.lru_cache(maxsize=32)
def _grid(size: Size, strides: tuple[int, ...]) -> Array:
    """Return a row of x, y and stride for each grid cell, with x varying fastest."""
    width, height = size
    cells = []
    for stride in strides:
        cells += [(x, y, stride) for y in range(height // stride) for x in range(width // stride)]
    return np.array(cells)


def _wrong_decoder(name: str, why: str) -> FrameError:
    return FrameError(f"The {name} decoder does not fit this model: {why}.")


def _is_end_to_end(shape: Sequence[int | str | None]) -> bool:
    """Return whether an output holds final rows of x1, y1, x2, y2, score and class."""
    return shape[-1] == 6


def _count_classes_on_axis(axis: int, other_columns: int, shapes: Shapes) -> int | None:
    """Return the size of a single output's `axis`, less the columns that are not classes."""
    if len(shapes) != 1 or len(shapes[0]) != 3:
        return 0
    size = shapes[0][axis]
    return max(size - other_columns, 0) if isinstance(size, int) else None


def _count_yolov8_classes(shapes: Shapes) -> int | None:
    if len(shapes) == 1 and len(shapes[0]) == 3 and _is_end_to_end(shapes[0]):
        return None
    return _count_classes_on_axis(1, 4, shapes)


def _count_ultraface_classes(shapes: Shapes) -> int:
    columns = {shape[2] for shape in shapes if len(shape) == 3}
    return 2 if len(shapes) == 2 and columns == {2, 4} else 0


_ULTRALYTICS_RECIPE = Preprocess(
    fit="letterbox", anchor="center", pad=114, color="rgb", scale=1 / 255
)

DECODERS = {
    "yolox": Decoder(
        _decode_yolox,
        functools.partial(_count_classes_on_axis, 2, 5),
        "one output of shape (1, boxes, 5 + classes)",
        Preprocess(fit="letterbox", anchor="top-left", pad=114, color="bgr", scale=1),
        score=0.3,
        iou=0.45,
        per_class_nms=False,
    ),
    "yolov8": Decoder(
        _decode_yolov8,
        _count_yolov8_classes,
        "one output of shape (1, 4 + classes, boxes) or (1, boxes, 6)",
        _ULTRALYTICS_RECIPE,
        score=0.25,
        iou=0.7,
        per_class_nms=True,
    ),
    "yolov5": Decoder(
        _decode_yolov5,
        functools.partial(_count_classes_on_axis, 2, 5),
        "one output of shape (1, boxes, 5 + classes)",
        _ULTRALYTICS_RECIPE,
        score=0.25,
        iou=0.45,
        per_class_nms=True,
    ),
    "ultraface": Decoder(
        _decode_ultraface,
        _count_ultraface_classes,
        "scores of shape (1, boxes, 2) and boxes of shape (1, boxes, 4)",
        Preprocess(fit="stretch", color="rgb", scale=1, mean=127, std=128),
        score=0.7,
        iou=0.3,
        per_class_nms=False,
        labels=("background", "face"),
    ),
}
