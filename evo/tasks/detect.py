"""A detector's outputs to labelled boxes in source pixels."""

import copy
import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from evo._util import checks
from evo._util.tensors import Tensors, TensorSpec
from evo._util.text import listing, unknown
from evo.errors import ConfigError, FrameError
from evo.frames.recipe import Preprocess
from evo.tasks.context import Box, Context
from evo.tasks.decoders import DECODERS, Candidates, Decoder
from evo.tasks.labels import Labels, count_mismatch, embedded_labels, label_of, read_labels
from evo.tasks.nms import non_max_suppression
from evo.tasks.task import Task

OwnDecoder = Callable[[Tensors, Context], tuple[ArrayLike, ArrayLike, ArrayLike]]


class Detection(NamedTuple):
    box: Box
    score: float
    class_id: int
    label: str


class Detect(Task):
    """Gives Detections, best first, whose boxes are x1, y1, x2, y2 in source pixels.

    decoder: yolox, yolov8 (and later Ultralytics exports), yolov5 or ultraface, each of which
        brings its recipe and thresholds. Or a callable of (outputs, context) that returns boxes
        in the input's pixels, their scores and their class numbers.
    score: keep boxes that score above this.
    iou: suppress a box that overlaps a better one by more than this.
    classes: keep only these, by label or by number.
    labels: a list, or a text file with one a line. By default the model's, or else COCO's.
    """

    def __init__(
        self,
        decoder: str | OwnDecoder,
        score: float | None = None,
        iou: float | None = None,
        classes: Iterable[str | int] | None = None,
        labels: Labels | None = None,
    ) -> None:
        self.decoder = decoder
        self._known = known = (
            None if callable(decoder) else DECODERS[checks.choice("decoder", decoder, DECODERS)]
        )
        default_score, default_iou = (known.score, known.iou) if known else (0.25, 0.45)
        self.score = default_score if score is None else checks.number("score", score, 0, 1)
        self.iou = default_iou if iou is None else checks.number("iou", iou, 0, 1)
        if isinstance(classes, str) or not isinstance(classes, Iterable | None):
            classes = [classes]
        self.classes = None if classes is None else tuple(classes)
        self.labels = read_labels(labels)
        self._recipe = known.recipe if known else None
        self._reads_pixels = known is None
        self._wanted: list[int] | None = None
        self._bound = False

    def __repr__(self) -> str:
        return f"Detect({self.decoder!r}, score={self.score}, iou={self.iou})"

    def __call__(self, outputs: Tensors, context: Context) -> list[Detection]:
        if not self._bound:  # called from a user's own postprocess
            specs = [TensorSpec(name, each.shape, each.dtype) for name, each in outputs.items()]
            return self._bind(specs, {})(outputs, context)
        found = self._candidates(outputs, context)
        if not len(found.scores):
            return []
        # Few pass the threshold, and on so few, plain lists are several times faster than numpy.
        boxes, scores, ids = found.boxes.tolist(), found.scores.tolist(), found.class_ids.tolist()
        if not math.isfinite(sum(map(sum, boxes))):
            raise FrameError("The model's boxes hold NaN or infinity.")
        if self.labels and ids and not 0 <= min(ids) <= max(ids) < len(self.labels):
            raise FrameError(f"The model gave a class beyond its {len(self.labels)} labels.")
        kept = sorted(
            range(len(ids)), key=scores.__getitem__, reverse=True
        )  # ties keep their order
        if self._wanted is not None:
            kept = [n for n in kept if ids[n] in self._wanted]
        if not found.final:
            by_class = self._known is None or self._known.by_class
            groups = [ids[n] for n in kept] if by_class else None
            places = non_max_suppression([boxes[n] for n in kept], self.iou, groups)
            kept = [kept[place] for place in places]
        return [
            Detection(box, scores[n], ids[n], label_of(ids[n], self.labels))
            for n, box in zip(kept, context._map_few([boxes[n] for n in kept]), strict=True)
            if box[0] < box[2] and box[1] < box[3]  # or else it lies wholly in the padding
        ]

    def _identity(self) -> object:
        name = getattr(self.decoder, "__qualname__", None) or str(self.decoder)
        return [name, self.score, self.iou, self._wanted]

    def _candidates(self, outputs: Tensors, context: Context) -> Candidates:
        if callable(self.decoder):
            return _own_candidates(self.decoder(outputs, context), self.score)
        assert self._known
        tensors = list(outputs.values())
        if self._known.classes([each.shape for each in tensors]) == 0 or len(tensors[0]) != 1:
            shapes = listing((each.shape for each in tensors), "and")
            raise FrameError(f"{self.decoder} expects {self._known.outputs}, not {shapes}.")
        if context.input_size is None:
            raise FrameError("Detect needs the input's size; give the engine preprocess=.")
        return self._known.decode(tensors, context.input_size, self.score)

    def _bind(self, outputs: Sequence[TensorSpec], metadata: Mapping[str, str]) -> "Detect":
        bound = copy.copy(self)
        bound._bound = True
        bound.labels = embedded_labels(metadata) if self.labels is None else self.labels
        count = None
        if self._known:
            count = _class_count(str(self.decoder), self._known, outputs, metadata)
            if bound.labels is None and count == len(self._known.labels):
                bound.labels = self._known.labels
            if count and (problem := count_mismatch(bound.labels, count)):
                raise ConfigError(f"{problem} Or is {self.decoder!r} the wrong decoder?")
            bound._recipe = self._known.recipe | _exported_size(metadata)
        if self.classes is not None:
            bound._wanted = [n for each in self.classes for n in _ids(each, bound.labels, count)]
        return bound


def _class_count(
    name: str, decoder: Decoder, outputs: Sequence[TensorSpec], metadata: Mapping[str, str]
) -> int | None:
    if name == "yolov8" and metadata.get("task", "detect") != "detect":
        raise ConfigError(f"This model's task is {metadata['task']!r}; Detect reads only boxes.")
    if any(spec.shape is None for spec in outputs):
        return None
    count = decoder.classes([spec.shape or () for spec in outputs])
    if count == 0:
        raise ConfigError(
            f"The {name} decoder expects {decoder.outputs}; this model gives "
            f"{listing(outputs, 'and')}."
        )
    return count


def _exported_size(metadata: Mapping[str, str]) -> Preprocess | None:
    """Ultralytics notes the size of an export, which a dynamic one's shape does not show."""
    try:
        height, width = json.loads(metadata["imgsz"])
        return Preprocess(width=width, height=height)
    except (KeyError, TypeError, ValueError, ConfigError):
        return None


def _ids(wanted: object, labels: tuple[str, ...] | None, count: int | None) -> list[int]:
    if not isinstance(wanted, str):
        count = len(labels) if labels else count
        return [checks.whole("a class number", wanted, 0, count - 1 if count else 2**31)]
    if labels is None:
        raise ConfigError(f"classes names {wanted!r}, but the model has no labels; give labels=.")
    if wanted not in labels:
        raise ConfigError(unknown("class", wanted, labels))
    return [index for index, label in enumerate(labels) if label == wanted]


def _own_candidates(
    returned: tuple[ArrayLike, ArrayLike, ArrayLike], threshold: float
) -> Candidates:
    try:
        boxes, scores, class_ids = (np.asarray(each, np.float64) for each in returned)
        boxes, class_ids = boxes.reshape(scores.size, 4), class_ids.reshape(scores.size)
    except (TypeError, ValueError):
        raise FrameError(
            "A decoder returns (boxes, scores, class_ids), of shapes (n, 4), (n,) and (n,)."
        ) from None
    if np.isnan(scores).any():
        raise FrameError("The decoder's scores hold NaN.")
    kept = scores.ravel() > threshold
    return Candidates(boxes[kept], scores.ravel()[kept], class_ids[kept].astype(int))
