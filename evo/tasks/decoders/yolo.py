"""The YOLO families, whose boxes and scores share one table."""

import functools
from collections.abc import Sequence

import numpy as np

from evo._util.tensors import Array
from evo.frames.geometry import Size
from evo.frames.recipe import Preprocess
from evo.tasks.coco import COCO
from evo.tasks.decoders import base
from evo.tasks.decoders.base import (
    NO_CANDIDATES,
    Candidates,
    Decoder,
    Layout,
    Signature,
    WrongOutputsError,
)

_MAX_LOG_SIZE = 10  # YOLOX's sizes are logarithms, in strides
_MIN_TELLING_GRID = 300  # a smaller number of cells could as well be a number of classes
_MAX_END_TO_END_ROWS = 1000  # up to here, such an export may have a row for each cell


def _find_yolox(model: Signature) -> Layout | None:
    table = base.find_table(model)
    if table is None:
        return None
    name, (_, rows, columns) = table
    strides = None
    if model.input_size and isinstance(rows, int):
        strides = base.grid_strides(rows, model.input_size)
        if strides is None:
            return None
    class_count = base.count_classes(columns, 5)
    decode = functools.partial(_decode_yolox, strides=strides or ())
    return None if class_count == 0 else Layout((name,), decode, class_count)


def _decode_yolox(
    outputs: Sequence[Array], size: Size, threshold: float, strides: tuple[int, ...]
) -> Candidates:
    """Decode rows of grid offsets, log sizes, objectness and class scores."""
    rows = outputs[0][0]
    sample = base.sample_rows(rows)
    base.check_not_logits(sample[:, 4])
    kept, scores, class_ids = _threshold_with_objectness(rows, threshold)
    offsets = rows[kept, :4]
    if max(sample[:, 2:4].max(initial=0), offsets[:, 2:].max(initial=0)) > _MAX_LOG_SIZE:
        raise WrongOutputsError("its boxes are decoded already")
    if not len(kept):
        return NO_CANDIDATES
    cells = base.grid(size, strides).take(kept, axis=0)
    return Candidates(base.grid_corners(offsets, cells), scores, class_ids)


def _find_yolov5(model: Signature) -> Layout | None:
    table = base.find_table(model)
    if table is None:
        return None
    name, (_, rows, columns) = table
    class_count = base.count_classes(columns, 5)
    if class_count == 0 or _is_only_grid(columns, rows, model):
        return None
    if _is_transposed_yolov8(rows, columns, model):
        return None
    return Layout((name,), _decode_yolov5, class_count)


def _decode_yolov5(outputs: Sequence[Array], size: Size, threshold: float) -> Candidates:
    """Decode rows of centre, size, objectness and class scores."""
    rows = outputs[0][0]
    sample = base.sample_rows(rows)
    kept, scores, class_ids = _threshold_with_objectness(rows, threshold)
    boxes = rows[kept, :4]
    if sample[:, 2:4].min(initial=0) < 0 or boxes[:, 2:].min(initial=0) < 0:
        raise WrongOutputsError("some sizes are negative")
    # YOLOX's raw offsets are small too, but it has one row for a cell and not three anchors.
    has_anchors = base.is_grid(len(rows), size) and not base.grid_strides(len(rows), size)
    unit = base.find_unit(rows[:, :4], size, may_be_fractions=has_anchors)
    base.check_not_logits(sample[:, 4])
    if rows.shape[1] == 6 and not base.is_grid(len(rows), size):
        # A model of one class may score it 1 throughout, but gives no other whole number.
        last = rows[rows[:, 4] > 0, 5]
        if (last != 1).any() and not (last % 1).any():
            raise WrongOutputsError("its last column is a class number")
    return Candidates(base.corners(boxes[:, :2], boxes[:, 2:]), scores, class_ids).times(unit)


def _find_yolov8(model: Signature) -> Layout | None:
    table = base.find_table(model)
    if table is None:
        return None
    name, (_, first, second) = table
    if _is_transposed_yolov8(first, second, model):
        return Layout((name,), _decode_transposed_yolov8, base.count_classes(second, 4))
    # A dynamic export may leave its last axis unnamed, and then only its 300 rows show its kind.
    if second == 6 or (first == 300 and not isinstance(second, int)):
        is_long = isinstance(first, int) and first > _MAX_END_TO_END_ROWS
        if is_long and base.is_grid(first, model.input_size):
            return None
        return Layout((name,), _decode_end_to_end, None)
    class_count = base.count_classes(first, 4)
    if class_count == 0 or _is_only_grid(first, second, model):
        return None
    return Layout((name,), _decode_yolov8, class_count)


def _decode_yolov8(outputs: Sequence[Array], size: Size, threshold: float) -> Candidates:
    """Decode columns of centre, size and class scores."""
    table = outputs[0][0]
    kept, scores = base.above(table[4:].max(axis=0), threshold)
    unit = base.find_unit(table[:4].T, size, may_be_fractions=base.is_grid(table.shape[1], size))
    base.check_not_logits(table[4])
    if not len(kept):
        return NO_CANDIDATES
    rows = table.take(kept, axis=1).T
    boxes = base.corners(rows[:, :2], rows[:, 2:4])
    return Candidates(boxes, scores, rows[:, 4:].argmax(axis=1), indices=kept).times(unit)


def _decode_transposed_yolov8(outputs: Sequence[Array], size: Size, threshold: float) -> Candidates:
    """Decode rows of centre, size and class scores."""
    if base.sample_rows(outputs[0][0])[:, 2:4].min(initial=0) < 0:
        raise WrongOutputsError("some sizes are negative")
    return _decode_yolov8([outputs[0].transpose(0, 2, 1)], size, threshold)


def _decode_end_to_end(outputs: Sequence[Array], size: Size, threshold: float) -> Candidates:
    """Decode the final rows of x1, y1, x2, y2, score and class that an end-to-end export gives."""
    table = outputs[0][0]
    kept, scores = base.above(table[:, 4], threshold)
    if (table[:, 5] != np.rint(table[:, 5])).any():
        raise WrongOutputsError("its last column is not a class number")
    rows = table[kept]
    # RT-DETR's table has this shape too, and holds fractions, but of centres and sizes.
    unit = base.find_unit(table[:, :4], size, may_be_fractions=(rows[:, 2:4] >= rows[:, :2]).all())
    base.check_corners(table[:, :4])
    found = Candidates(rows[:, :4], scores, rows[:, 5].astype(int), after_nms=True, indices=kept)
    return found.times(unit)


def _is_only_grid(length: int | str | None, other: int | str | None, model: Signature) -> bool:
    """Return whether an axis of this length, and not the other axis, runs over the grid's cells."""
    return (
        isinstance(length, int)
        and length >= _MIN_TELLING_GRID
        and isinstance(other, int)
        and base.is_grid(length, model.input_size)
        and not base.is_grid(other, model.input_size)
    )


def _is_transposed_yolov8(
    rows: int | str | None, columns: int | str | None, model: Signature
) -> bool:
    """Return whether a table has a row for each cell, and no column left for objectness."""
    return (
        _is_only_grid(rows, columns, model)
        and model.input_size is not None
        and base.grid_strides(rows, model.input_size) is not None
        and columns != 6  # which could as well be an end-to-end export
        and columns == 4 + (model.label_count or len(COCO))
    )


def _threshold_with_objectness(rows: Array, threshold: float) -> tuple[Array, Array, Array]:
    """Return the indices, scores and classes of rows whose objectness times class score passes."""
    likely, objectness = base.above(rows[:, 4], threshold)
    if not len(likely):
        return likely, objectness, likely
    classes = rows[likely, 5:]
    best = base.check_probabilities(classes.max(axis=1))
    scores = objectness * best.astype(np.float32, copy=False)
    [passed] = (scores > threshold).nonzero()
    return likely[passed], scores[passed], classes.argmax(axis=1)[passed]


YOLOX_RECIPE = Preprocess(fit="letterbox", anchor="top-left", pad=114, color="bgr", scale=1)
ULTRALYTICS_RECIPE = Preprocess(
    fit="letterbox", anchor="center", pad=114, color="rgb", scale=1 / 255
)

YOLOX = Decoder(
    _find_yolox,
    "an output of shape (1, boxes, 5 + classes), with a box for each cell of the input's grids",
    YOLOX_RECIPE,
    score=0.3,
    iou=0.45,
    per_class_nms=False,
)
YOLOV5 = Decoder(
    _find_yolov5,
    "an output of shape (1, boxes, 5 + classes)",
    ULTRALYTICS_RECIPE,
    score=0.25,
    iou=0.45,
    per_class_nms=True,
)
YOLOV8 = Decoder(
    _find_yolov8,
    "an output of shape (1, 4 + classes, boxes), or the best boxes as (1, boxes, 6)",
    ULTRALYTICS_RECIPE,
    score=0.25,
    iou=0.7,
    per_class_nms=True,
)
