"""The DETR families, which give one box for each query and need no suppression."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from evo._util.tensors import Array
from evo.errors import FrameError
from evo.frames.geometry import Size
from evo.frames.recipe import Preprocess
from evo.tasks.coco import COCO, COCO_BY_CATEGORY_ID
from evo.tasks.decoders import base
from evo.tasks.decoders.base import Candidates, Decoder, Layout, Shape, Signature, WrongOutputsError

_MAX_QUERIES = 1000  # in outputs that have no telling names
_UNIT_RECIPE = Preprocess(fit="stretch", color="rgb", scale=1 / 255)
_IMAGENET_RECIPE = _UNIT_RECIPE | Preprocess(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))
_DETR_SIZE = Preprocess(
    fit="short-side", short_side=800, long_side=1333, interpolation="linear-antialias"
)
_RT_DETR_SIZE = Preprocess(width=640, height=640)


def _find_detr(model: Signature) -> Layout | None:
    return _find_final_boxes(model) or _find_logits(model) or _find_table(model)


def _find_final_boxes(model: Signature) -> Layout | None:
    """Recognise the exports of RT-DETR and D-FINE that include their postprocessing."""
    if "boxes" not in model.of_rank(3) or not model.of_rank(2).keys() >= {"labels", "scores"}:
        return None
    names = "boxes", "scores", "labels"
    return Layout(names, _decode_final, None, recipe=_UNIT_RECIPE, dynamic_size=_RT_DETR_SIZE)


def _decode_final(outputs: Sequence[Array], size: Size, threshold: float) -> Candidates:
    """Decode corners in the input's pixels, their scores and their class numbers."""
    boxes, all_scores, class_ids = (output[0] for output in outputs)
    kept, scores = base.above(all_scores, threshold)
    base.check_not_logits(all_scores)
    base.find_unit(boxes, size, may_be_fractions=False)
    base.check_corners(boxes)
    return Candidates(boxes[kept], scores, class_ids[kept].astype(int))


def _find_logits(model: Signature) -> Layout | None:
    """Recognise separate logits and boxes, and decide between softmax and sigmoid."""
    tables = model.of_rank(3)
    names = _find_logits_and_boxes(tables)
    if names is None:
        return None
    columns = base.count_classes(tables[names[0]][2], 0)
    labels = COCO if columns == len(COCO) else COCO_BY_CATEGORY_ID
    if names == ("labels", "dets"):  # RF-DETR's own export
        return Layout(names, _decode_sigmoid, columns, labels, _IMAGENET_RECIPE)
    if columns is None:
        return Layout(names, _decode_sigmoid, None)  # decided when the shapes are known
    # Softmax has a column more than there are classes, for "no object".
    counts = columns - 1, columns
    class_count = model.label_count if model.label_count in counts else len(labels)
    if class_count == columns - 1:
        return Layout(names, _decode_softmax, class_count, labels, _IMAGENET_RECIPE, _DETR_SIZE)
    needs_labels = ""
    if class_count not in counts and columns > 1:
        needs_labels = (
            f"Give labels for this model: {columns - 1:,} if the last of its {columns:,} logits "
            f'means "no object" (DETR, YOLOS), or else {columns:,} (RT-DETR, D-FINE).'
        )
    # These families differ in their recipes, and nothing in the outputs tells them apart.
    return Layout(names, _decode_sigmoid, columns, labels, needs_labels=needs_labels)


def _find_logits_and_boxes(tables: Mapping[str, Shape]) -> tuple[str, str] | None:
    """Return the names of the two outputs: their usual ones, or else those of the only pair."""

    def first_of(names: Iterable[str]) -> str | None:
        return next((name for name in names if name in tables), None)

    logits = first_of(["logits", "pred_logits", "labels"])
    boxes = first_of(["pred_boxes", "dets", "boxes"])
    if logits and boxes:
        columns = tables[boxes][2]
        return (logits, boxes) if columns == 4 or not isinstance(columns, int) else None
    if len(tables) != 2:
        return None
    logits, boxes = sorted(tables, key=lambda name: tables[name][2] == 4)
    _, queries, columns = tables[logits]
    is_pair = columns != 4 and tables[boxes][1:] == (queries, 4)
    if is_pair and isinstance(queries, int) and queries <= _MAX_QUERIES:
        return logits, boxes
    return None


def _decode_softmax(outputs: Sequence[Array], size: Size, threshold: float) -> Candidates:
    """Decode each query's best class, where the last logit means "no object"."""
    logits, boxes = _check_logits_and_boxes(outputs)
    highest = logits.max(axis=1, keepdims=True)
    if _is_mostly((highest[:, 0] < 0) & (logits[:, -1] < highest[:, 0])):
        raise WrongOutputsError(
            f'its last logit does not mean "no object", so it needs {logits.shape[1]:,} labels'
        )
    weights = np.exp(logits - highest)
    classes = weights[:, :-1]
    kept, scores = base.above(classes.max(axis=1) / weights.sum(axis=1), threshold)
    return Candidates(_to_pixels(boxes[kept], size), scores, classes[kept].argmax(axis=1))


def _decode_sigmoid(outputs: Sequence[Array], size: Size, threshold: float) -> Candidates:
    """Decode the best pairs of query and class, as many at most as there are queries."""
    logits, boxes = _check_logits_and_boxes(outputs)
    if logits.shape[1] > 1 and _is_mostly(logits[:, -1] > 0):
        raise WrongOutputsError(
            f'its last logit means "no object", so it needs {logits.shape[1] - 1:,} labels'
        )
    # This form of the sigmoid cannot overflow.
    kept, scores = base.above(0.5 + 0.5 * np.tanh(0.5 * logits.ravel()), threshold)
    best = np.argsort(-scores, kind="stable")[: len(logits)]
    queries, class_ids = np.divmod(kept[best], logits.shape[1])
    return Candidates(_to_pixels(boxes[queries], size), scores[best], class_ids)


def _check_logits_and_boxes(outputs: Sequence[Array]) -> tuple[Array, Array]:
    """Return one frame's logits and boxes, or raise FrameError if they are something else."""
    logits, boxes = outputs[0][0].astype(np.float32, copy=False), outputs[1][0]
    lowest, highest = logits.min(initial=0), logits.max(initial=0)
    if not np.isfinite(highest):
        raise FrameError("The model's scores hold NaN or infinity, so they locate nothing.")
    if lowest >= 0 and 0 < highest <= 1:
        raise WrongOutputsError("its scores are probabilities, not logits")
    base.check_fractions(boxes)
    return logits, boxes


def _is_mostly(is_true: Array) -> bool:
    """Return whether something holds for three queries in four, and for more than a handful."""
    return bool(np.count_nonzero(is_true) > max(0.75 * len(is_true), 16))


def _find_table(model: Signature) -> Layout | None:
    """Recognise the single output of Ultralytics' RT-DETR."""
    table = base.find_table(model)
    if table is None:
        return None
    name, (_, rows, columns) = table
    class_count = base.count_classes(columns, 4)
    if class_count == 0 or (isinstance(rows, int) and rows > _MAX_QUERIES):
        return None
    if rows != 300 and any(base.is_grid(size, model.input_size) for size in (rows, columns)):
        return None
    return Layout((name,), _decode_table, None if columns == 6 else class_count, COCO, _UNIT_RECIPE)


def _decode_table(outputs: Sequence[Array], size: Size, threshold: float) -> Candidates:
    """Decode rows of centre and size, then either class scores, or one score and its class."""
    rows = outputs[0][0]
    base.check_fractions(rows[:, :4])
    base.check_not_logits(rows[:, 4])
    if rows.shape[1] == 6 and not (rows[:, 5] % 1).any():
        kept, scores = base.above(rows[:, 4], threshold)
        class_ids = rows[kept, 5].astype(int)
    else:
        kept, scores = base.above(rows[:, 4:].max(axis=1), threshold)
        class_ids = rows[kept, 4:].argmax(axis=1)
    return Candidates(_to_pixels(rows[kept, :4], size), scores, class_ids)


def _to_pixels(boxes: Array, size: Size) -> Array:
    """Convert centres and sizes in fractions of the input to corners in its pixels."""
    pixels: Array = base.corners(boxes[:, :2], boxes[:, 2:]) * (size * 2)
    return pixels


DETR = Decoder(
    _find_detr,
    "logits and pred_boxes; or labels, boxes and scores; or (1, queries, 4 + classes)",
    recipe=None,
    score=0.5,
    iou=1.0,
    per_class_nms=True,
)
