"""Pose estimation: boxes, each with its keypoints in the frame's pixels."""

import copy
import dataclasses
import itertools
import math
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from evo._util.tensors import Array
from evo._util.text import listing
from evo.errors import ConfigError, FrameError
from evo.tasks import drawing
from evo.tasks.context import Context
from evo.tasks.decoders import Candidates
from evo.tasks.detect import Detection
from evo.tasks.extended_detect import ExtendedDetect, ExtendedDetection, Shape
from evo.tasks.task import ModelInfo

if TYPE_CHECKING:
    import pyarrow as pa

_MIN_CONFIDENCE = 0.5  # below which a keypoint is neither drawn nor compared
_MAX_FRACTION = 4  # of the input's size, at which a keypoint may lie
_TOLERANCE = 0.1  # of a keypoint's place, as a share of the root of its box's area

_COCO_KEYPOINT_SHAPE = (17, 3)
# COCO's keypoints are the nose, and then the left and the right eye, ear, shoulder, elbow, wrist,
# hip, knee and ankle. These are the lines through them.
_COCO_SKELETON = (
    (3, 1, 0, 2, 4),  # the face
    (9, 7, 5, 6, 8, 10),  # the arms and shoulders
    (15, 13, 11, 12, 14, 16),  # the legs and hips
    (5, 11),
    (6, 12),
)


@dataclasses.dataclass(frozen=True, eq=False)
class PosedDetection(ExtendedDetection):
    """One object and its keypoints, which are rows of x, y and confidence."""

    keypoints: Array

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, PosedDetection):
            return NotImplemented
        same_box = self.to_detection() == other.to_detection()
        return same_box and np.array_equal(self.keypoints, other.keypoints)

    def __hash__(self) -> int:
        return hash(self.to_detection())

    def _asdict(self) -> dict[str, Any]:
        """Return the fields as a named tuple would, with the keypoints as lists."""
        return self.to_detection()._asdict() | {"keypoints": self.keypoints.tolist()}

    def draw(self, canvas: drawing.Canvas) -> None:
        """Draw the box and the confident keypoints, joined as a skeleton if they are COCO's 17."""
        self.to_detection().draw(canvas)
        points, is_confident = self.keypoints[:, :2], self.keypoints[:, 2] >= _MIN_CONFIDENCE
        if len(points) == _COCO_KEYPOINT_SHAPE[0]:
            for part, line in enumerate(_COCO_SKELETON):
                for start, end in itertools.pairwise(line):
                    if is_confident[start] and is_confident[end]:
                        canvas.draw_line(points[[start, end]], color=self.class_id + 1 + part)
        canvas.draw_points(points[is_confident], color=self.class_id)


class Pose(ExtendedDetect):
    """Returns the objects that an Ultralytics pose model finds, best first.

    Each record has `box`, `score`, `class_id`, `label` and `keypoints`: an array with a row of x, y
    and confidence for each keypoint, in the frame's pixels. The arguments are those of Detect.
    """

    _task_name = "pose"
    _record_type = PosedDetection
    _output_ranks = (3,)
    agreement_measure = "matched poses"
    _expected_outputs = (
        "one output of shape (1, 4 + classes + n, boxes) or (1, boxes, 6 + n), where n is the "
        "number of keypoint values"
    )
    _keypoint_shape = _COCO_KEYPOINT_SHAPE  # keypoints, and values for each; `bind` sets it
    _is_shape_assumed = False  # from the output's size, as the metadata does not state it

    def bind(self, model: ModelInfo) -> Self:
        """Check that the model fits, and return a copy with its keypoints, labels and recipe."""
        self._check_stated_task(model.metadata)
        task: Self = copy.copy(self)
        if "kpt_shape" in model.metadata:
            task._keypoint_shape = _parse_keypoint_shape(model.metadata["kpt_shape"])
        elif _has_coco_layout(model):
            task._is_shape_assumed = True
        else:
            raise ConfigError(
                f"This model gives {listing(model.outputs, 'and')}, which is not COCO's person "
                "with 17 keypoints, and its metadata has no kpt_shape. If it is a pose model, "
                "export it again with Ultralytics, or add metadata such as kpt_shape = '[21, 3]'."
            )
        return super(Pose, task).bind(model)

    def _count_extras(self, shapes: Sequence[Shape]) -> int:
        keypoints, values = self._keypoint_shape
        return keypoints * values if [len(shape) for shape in shapes] == [3] else 0

    def _candidates(
        self, boxes: Array, extras: Array, context: Context
    ) -> tuple[Candidates, Array]:
        """Bring keypoints to pixels too, if the model gives them as fractions like its boxes."""
        found, extras = super()._candidates(boxes, extras, context)
        # Without metadata, small values could be a detector's scores.
        if found.unit and not self._is_shape_assumed:
            extras = extras.reshape(len(extras), *self._keypoint_shape).astype(np.float64)
            if extras[..., :2].max(initial=0) < _MAX_FRACTION:  # early exports left them in pixels
                extras[..., :2] *= found.unit
        return found, extras

    def _make_records(
        self, detections: list[Detection], extras: Array, tensors: list[Array], context: Context
    ) -> list[PosedDetection]:
        values = extras.reshape(len(detections), *self._keypoint_shape)
        if self._is_shape_assumed and values.max() <= 1:
            raise FrameError(
                "The values after each box look like class scores or fractions, and not like "
                "keypoints in pixels. If this model is a detector, use Detect."
            )
        keypoints = np.ones((*values.shape[:2], 3))
        keypoints[..., :2] = context.map_points(values[..., :2])
        if values.shape[2] == 3:
            keypoints[..., 2] = values[..., 2]
            if not -0.05 <= keypoints[..., 2].min() <= keypoints[..., 2].max() <= 1.05:
                raise FrameError(
                    "The keypoints' confidences are not probabilities, so this model's kpt_shape "
                    f"is not {list(self._keypoint_shape)}. Export it again with Ultralytics."
                )
        frame = context.frame
        size = (frame.width, frame.height) if frame else context.input_size
        keypoints[..., :2] = keypoints[..., :2].clip(0, size)
        return [
            PosedDetection(*detection, rows)
            for detection, rows in zip(detections, keypoints, strict=True)
        ]

    def _extra_arrow_fields(self) -> dict[str, "pa.DataType"]:
        import pyarrow as pa

        return {"keypoints": pa.list_(pa.list_(pa.float64()))}

    def _similarity(self, found: PosedDetection, wanted: PosedDetection) -> float:
        """Return COCO's object keypoint similarity, with one tolerance for every keypoint."""
        is_confident = wanted.keypoints[:, 2] >= _MIN_CONFIDENCE
        if found.keypoints.shape != wanted.keypoints.shape:
            return 0.0
        if not is_confident.any():
            return 1.0
        x1, y1, x2, y2 = wanted.box
        offsets = (found.keypoints - wanted.keypoints)[is_confident, :2]
        variance = _TOLERANCE**2 * (x2 - x1) * (y2 - y1)
        return float(np.exp(-np.square(offsets).sum(axis=1) / (2 * variance)).mean())


def _parse_keypoint_shape(text: str) -> tuple[int, int]:
    """Return the number of keypoints and of values for each, from text such as "[17, 3]"."""
    found = re.fullmatch(r"\s*[\[(]\s*([1-9]\d{0,5})\s*,\s*([23])\s*[\])]\s*", text)
    if not found:
        raise ConfigError(
            f"This model's kpt_shape is {text!r}. It must be the number of keypoints and then 2 "
            "or 3, such as '[17, 3]'."
        )
    return int(found[1]), int(found[2])


def _has_coco_layout(model: ModelInfo) -> bool:
    """Return whether the output has exactly the size for one class and 17 keypoints of 3 values."""
    shapes = [spec.shape or () for spec in model.outputs]
    if [len(shape) for shape in shapes] != [3]:
        return False
    _, rows, columns = shapes[0]
    values = math.prod(_COCO_KEYPOINT_SHAPE)
    return rows == 4 + 1 + values or columns == 6 + values
