"""Object detection: from a detector's outputs to labelled boxes in the frame's pixels."""

import copy
import math
import re
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from evo._util import checks
from evo._util.tensors import Array, Tensors
from evo.errors import ConfigError, FrameError
from evo.frames.recipe import Preprocess
from evo.tasks import drawing
from evo.tasks.coco import infer_coco_labels
from evo.tasks.context import Box, Context, map_box_list
from evo.tasks.decoders import DECODERS, Candidates, Decoder, fitting
from evo.tasks.labels import (
    Labels,
    check_label_count,
    embedded_labels,
    find_class_ids,
    fit_labels,
    label_of,
    read_labels,
)
from evo.tasks.nms import non_max_suppression
from evo.tasks.outputs import specs_of
from evo.tasks.task import Matches, ModelInfo, Task, is_list_of, records_arguments

if TYPE_CHECKING:
    import pyarrow as pa

CustomDecoder = Callable[[Tensors, Context], tuple[ArrayLike, ArrayLike, ArrayLike]]

_MATCH_MIN_IOU = 0.5  # at which two models' boxes count as the same object
_LOST_BOX_ERROR = 0.1  # also the most that a changed score adds to the error


class Detection(NamedTuple):
    """One object. Its box is x1, y1, x2, y2 in the frame's pixels."""

    box: Box
    score: float
    class_id: int
    label: str

    def draw(self, canvas: drawing.Canvas) -> None:
        """Outline the box on the picture, with its label and score."""
        canvas.draw_box(self.box, drawing.caption(self.label, self.score), self.class_id)


class Face(Detection):
    """A Detection, of the same four fields, that also has five landmarks in `keypoints`.

    They are rows of x, y and a confidence of 1: the eyes, the nose and the corners of the mouth,
    with the picture's left one first. They are not clipped, so that a face can be aligned by them.
    """

    keypoints: Array

    @classmethod
    def of(cls, detection: Detection, keypoints: Array) -> "Face":
        """Return a detection with these keypoints."""
        face = cls(*detection)
        face.keypoints = keypoints
        return face

    def _asdict(self) -> dict[str, Any]:
        return super()._asdict() | {"keypoints": self.keypoints.tolist()}

    def _replace(self, **fields: Any) -> "Face":
        keypoints = fields.pop("keypoints", self.keypoints)
        return self.of(super()._replace(**fields), keypoints)

    def draw(self, canvas: drawing.Canvas) -> None:
        """Outline the box with its label and score, and put a dot on each landmark."""
        super().draw(canvas)
        canvas.draw_points(self.keypoints[:, :2], self.class_id)


class Detect(Task):
    """Returns Detections, best first, whose boxes are x1, y1, x2, y2 in the frame's pixels.

    decoder: yolox, yolov8 (also named yolo11 and yolo26), yolov5, detr, ultraface, yunet or scrfd,
        each of which brings its recipe and thresholds. The last two give faces with `keypoints`.
        Or a callable of (outputs, context) that returns boxes in the input's pixels, their scores
        and their class numbers.
    score: keep boxes that score above this.
    iou: suppress a box that overlaps a better one by more than this.
    classes: keep only these, by label or by number.
    labels: a list, or a text, CSV, JSON or YAML file. By default the model's, or else COCO's if the
        model has as many classes.
    """

    reads_pixels = False
    agreement_measure = "matched boxes"
    _labels_assumed = False  # they are COCO's, because of the shapes that a custom decoder reads

    @records_arguments
    def __init__(
        self,
        decoder: str | CustomDecoder,
        score: float | None = None,
        iou: float | None = None,
        classes: Iterable[str | int] | None = None,
        labels: Labels | None = None,
    ) -> None:
        self.decoder = decoder
        self._built_in: Decoder | None = None
        if callable(decoder):
            self.reads_pixels = True
            default_score, default_iou = 0.25, 0.45
        else:
            self._built_in = DECODERS[checks.choice("decoder", decoder, DECODERS)]
            default_score, default_iou = self._built_in.score, self._built_in.iou
        self.score = default_score if score is None else checks.number("score", score, 0, 1)
        self.iou = default_iou if iou is None else checks.number("iou", iou, 0, 1)
        if isinstance(classes, str) or not isinstance(classes, Iterable | None):
            classes = [classes]
        self.classes = None if classes is None else tuple(classes)
        self.labels = read_labels(labels)
        # `bind` sets these two.
        self._is_bound = False
        self._class_ids: frozenset[int] | None = None  # `classes`, as numbers

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.decoder!r}, score={self.score}, iou={self.iou})"

    def __call__(self, outputs: Tensors, context: Context) -> list[Detection]:
        if not self._is_bound:  # called from a user's own postprocess
            # Named by class, because a subclass's `__call__` is already running.
            return Detect.__call__(self.bind(ModelInfo(specs_of(outputs))), outputs, context)
        found = self._decode(outputs, context)
        selected = self._select(found, context)
        if found.landmarks is None:
            return [detection for _, detection in selected]
        points = context.map_points(found.landmarks[[row for row, _ in selected]])
        if not np.isfinite(points).all():
            raise FrameError("The model's landmarks hold NaN or infinity.")
        keypoints = np.dstack([points, np.ones(points.shape[:2])])
        return [Face.of(face, rows) for (_, face), rows in zip(selected, keypoints, strict=True)]

    def _select(self, found: Candidates, context: Context) -> list[tuple[int, Detection]]:
        """Filter, suppress and map the candidates. Return each survivor with its index in them."""
        if not len(found.scores):
            return []
        # Few pass the threshold, and on so few, plain lists are several times faster than numpy.
        boxes, scores, ids = found.boxes.tolist(), found.scores.tolist(), found.class_ids.tolist()
        if not math.isfinite(sum(map(sum, boxes))):
            raise FrameError("The model's boxes hold NaN or infinity.")
        labels = self.labels
        if labels and not 0 <= min(ids) <= max(ids) < len(labels):
            if not self._labels_assumed:
                raise FrameError(f"The model gave a class beyond its {len(labels)} labels.")
            labels = None
        # The sort is stable, so boxes of equal score keep their order.
        kept = sorted(range(len(ids)), key=scores.__getitem__, reverse=True)
        if self._class_ids is not None:
            kept = [row for row in kept if ids[row] in self._class_ids]
        if not found.after_nms:
            per_class = self._built_in is None or self._built_in.per_class_nms
            groups = [ids[row] for row in kept] if per_class else None
            survivors = non_max_suppression([boxes[row] for row in kept], self.iou, groups)
            kept = [kept[index] for index in survivors]
        mapped = map_box_list(context, [boxes[row] for row in kept])
        return [
            (row, Detection(box, scores[row], ids[row], label_of(ids[row], labels)))
            for row, box in zip(kept, mapped, strict=True)
            if box[0] < box[2] and box[1] < box[3]  # or else it lies wholly in the padding
        ]

    def bind(self, model: ModelInfo) -> Self:
        """Check that the decoder fits the model, and return a copy with its labels and recipe."""
        bound: Self = copy.copy(self)
        bound._is_bound = True
        if bound.labels is None:
            bound.labels = embedded_labels(model.metadata)
        class_count = None
        if self._built_in:
            bound.labels, recipe, class_count = _fit_built_in(
                str(self.decoder), model, bound.labels
            )
            bound.recipe = recipe | self.recipe if recipe else self.recipe
        elif bound.labels is None:
            bound.labels = _labels_for_custom_decoder(model, self.classes)
            bound._labels_assumed = bound.labels is not None
        else:
            bound.labels = fit_labels(bound.labels, None)
        if self.classes is not None:
            bound._class_ids = find_class_ids(self.classes, bound.labels, class_count)
        return bound

    def arrow_type(self) -> "pa.DataType | None":
        import pyarrow as pa

        fields = {
            "box": pa.list_(pa.float64()),
            "score": pa.float64(),
            "class_id": pa.int64(),
            "label": pa.string(),
        }
        if self._built_in and self._built_in.has_landmarks:
            fields["keypoints"] = pa.list_(pa.list_(pa.float64()))
        return pa.list_(pa.struct(fields))

    def match(self, value: Any, reference: Any) -> Matches | None:
        """Count the boxes that both models found, in the same class."""
        if not (is_list_of(value, Detection) and is_list_of(reference, Detection)):
            return None  # a subclass returns something else
        pairs = match_boxes(value, reference)
        # A detector's raw output is nearly all background, whose error says little about its boxes.
        error = sum(
            min(abs(found.score - wanted.score), _LOST_BOX_ERROR) for found, wanted in pairs
        )
        error += _LOST_BOX_ERROR * (len(reference) - len(pairs))
        return Matches(len(pairs), len(value), len(reference), error)

    def cache_key(self) -> Any:
        if type(self) is not Detect:
            return super().cache_key()
        name = getattr(self.decoder, "__qualname__", None) or str(self.decoder)
        class_ids = None if self._class_ids is None else sorted(self._class_ids)
        return [name, self.score, self.iou, class_ids]

    def _decode(self, outputs: Tensors, context: Context) -> Candidates:
        """Return the boxes that pass the score threshold, in the input's pixels."""
        if callable(self.decoder):
            return _custom_candidates(self.decoder(outputs, context), self.score)
        if context.input_size is None:
            raise FrameError("Detect needs the input's size; give the engine a recipe.")
        label_count = len(self.labels) if self.labels else None
        return fitting.decode(self.decoder, outputs, context.input_size, self.score, label_count)


def match_boxes(
    tested: Sequence[Detection], reference: Sequence[Detection]
) -> list[tuple[Detection, Detection]]:
    """Pair each reference box, in order, with the free box of its class that overlaps it most."""
    unmatched, pairs = list(tested), []
    for wanted in reference:
        same_class = [found for found in unmatched if found.class_id == wanted.class_id]
        if not same_class:
            continue
        overlap, best = max((_iou(found.box, wanted.box), found) for found in same_class)
        if overlap >= _MATCH_MIN_IOU:
            unmatched.remove(best)
            pairs.append((best, wanted))
    return pairs


def _iou(a: Box, b: Box) -> float:
    width = min(a[2], b[2]) - max(a[0], b[0])
    height = min(a[3], b[3]) - max(a[1], b[1])
    intersection = max(width, 0) * max(height, 0)
    areas = sum((x2 - x1) * (y2 - y1) for x1, y1, x2, y2 in (a, b))
    return intersection / (areas - intersection) if intersection else 0.0


def _fit_built_in(
    name: str, model: ModelInfo, labels: tuple[str, ...] | None
) -> tuple[tuple[str, ...] | None, Preprocess | None, int | None]:
    """Return the labels, recipe and number of classes of a model that a built-in decoder reads.

    Raise ConfigError if the decoder or the labels do not fit the model.
    """
    fitting.check_task(name, model.metadata)
    recipe, label_count = DECODERS[name].recipe, None if labels is None else len(labels)
    layout = fitting.declared_layout(name, model, label_count)
    if layout is None:
        return fit_labels(labels, None), fitting.adapt_recipe(recipe, model), None
    labels = fit_labels(labels, layout.class_count)
    if labels is None and layout.class_count == len(layout.labels):
        labels = layout.labels
    if layout.class_count:
        other = fitting.suggest_decoder(name, fitting.signature_of(model, label_count))
        hint = f" Or is {name!r} the wrong decoder?{other}"
        check_label_count(labels, layout.class_count, ConfigError, hint)
    recipe = fitting.adapt_recipe(layout.recipe or recipe, model, layout.dynamic_size)
    return labels, recipe, layout.class_count


def _labels_for_custom_decoder(
    model: ModelInfo, classes: Sequence[str | int] | None
) -> tuple[str, ...] | None:
    """Return COCO's labels if the model's shapes suggest them and `classes` does not deny it."""
    labels = infer_coco_labels(model.outputs)
    numbers = [int(wanted) for wanted in classes or () if re.fullmatch(r"\d{1,10}", str(wanted))]
    return labels if labels and max(numbers, default=0) < len(labels) else None


def _custom_candidates(
    returned: tuple[ArrayLike, ArrayLike, ArrayLike], threshold: float
) -> Candidates:
    """Check what a user's decoder returned, and keep the boxes that score above `threshold`."""
    try:
        boxes, scores, class_ids = (np.asarray(column, np.float64) for column in returned)
        boxes, class_ids = boxes.reshape(scores.size, 4), class_ids.reshape(scores.size)
    except (TypeError, ValueError):
        raise FrameError(
            "A decoder returns (boxes, scores, class_ids), of shapes (n, 4), (n,) and (n,)."
        ) from None
    if np.isnan(scores).any():
        raise FrameError("The decoder's scores hold NaN.")
    kept = scores.ravel() > threshold
    return Candidates(boxes[kept], scores.ravel()[kept], class_ids[kept].astype(int))
