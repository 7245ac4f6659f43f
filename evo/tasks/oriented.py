"""Oriented detection: boxes that turn with their objects, as in aerial pictures."""

import dataclasses
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import cv2
import numpy as np

from evo._util.tensors import Array
from evo.errors import FrameError
from evo.tasks import drawing
from evo.tasks.context import Context
from evo.tasks.decoders import Candidates, base
from evo.tasks.detect import Detection
from evo.tasks.extended_detect import END_TO_END_COLUMNS, ExtendedDetect, ExtendedDetection, Shape
from evo.tasks.rotated_nms import rotated_suppression

if TYPE_CHECKING:
    import pyarrow as pa

_UNIT_CORNERS = np.array([(-0.5, -0.5), (0.5, -0.5), (0.5, 0.5), (-0.5, 0.5)])


@dataclasses.dataclass(frozen=True, eq=False)
class OrientedDetection(ExtendedDetection):
    """One object. `box` is the upright box around it, clipped to the frame.

    corners: four rows of x, y, clockwise, with a long side first. They may lie outside the frame.
    angle: of that side, in radians clockwise from the x axis, from -pi/2 up to pi/2.
    """

    corners: Array
    angle: float

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, OrientedDetection):
            return NotImplemented
        return self._asdict() == other._asdict()

    def __hash__(self) -> int:
        return hash(self.to_detection())

    def _asdict(self) -> dict[str, Any]:
        """Return the fields as a named tuple would, with the corners as lists."""
        turned = {"corners": self.corners.tolist(), "angle": self.angle}
        return self.to_detection()._asdict() | turned

    def draw(self, canvas: drawing.Canvas) -> None:
        """Outline the turned box, with its label and score."""
        caption = drawing.caption(self.label, self.score)
        canvas.draw_line(self.corners, caption, self.class_id, closed=True)


class DetectOriented(ExtendedDetect):
    """Returns the objects that an Ultralytics OBB model finds, best first.

    Each record has `box`, `score`, `class_id` and `label`, the four `corners` of its turned box in
    the frame's pixels, and that box's `angle` in radians. The arguments are those of Detect, and
    `iou` is compared with the turned boxes' ProbIoU.
    """

    _task_name = "obb"
    _record_type = OrientedDetection
    _output_ranks = (3,)
    agreement_measure = "matched oriented boxes"
    _expected_outputs = "one output of shape (1, 4 + classes + 1, boxes) or (1, boxes, 7)"

    def _count_extras(self, shapes: Sequence[Shape]) -> int:
        return int([len(shape) for shape in shapes] == [3])

    def _candidates(
        self, boxes: Array, extras: Array, context: Context
    ) -> tuple[Candidates, Array]:
        """Suppress turned boxes, and return the upright boxes around the rest, and themselves."""
        if boxes.shape[2] == END_TO_END_COLUMNS:  # which here begin with a centre and a size
            rows = boxes[0]
            boxes = np.hstack([base.corners(rows[:, :2], rows[:, 2:4]), rows[:, 4:]])[None]
        found, angles = super()._candidates(boxes, extras, context)
        starts, ends = found.boxes[:, :2], found.boxes[:, 2:]
        turned = np.hstack([(starts + ends) / 2, ends - starts, angles])
        if not np.isfinite(turned).all():
            raise FrameError("The model's boxes hold NaN or infinity.")
        kept = np.argsort(-found.scores, kind="stable")
        if not found.after_nms:
            kept = kept[rotated_suppression(turned[kept], self.iou, found.class_ids[kept])]
        corners = _corners(turned[kept])
        upright = np.hstack([corners.min(axis=1), corners.max(axis=1)])
        survivors = Candidates(upright, found.scores[kept], found.class_ids[kept], after_nms=True)
        return survivors, corners

    def _make_records(
        self, detections: list[Detection], extras: Array, tensors: list[Array], context: Context
    ) -> list[OrientedDetection]:
        return [
            OrientedDetection(*detection, *_long_side_first(corners))
            for detection, corners in zip(detections, context.map_points(extras), strict=True)
        ]

    def _extra_arrow_fields(self) -> dict[str, "pa.DataType"]:
        import pyarrow as pa

        return {"corners": pa.list_(pa.list_(pa.float64())), "angle": pa.float64()}

    def _similarity(self, found: OrientedDetection, wanted: OrientedDetection) -> float:
        """Return the IoU of the two turned boxes."""
        if np.array_equal(found.corners, wanted.corners):
            return 1.0
        first, second = ((each.corners - wanted.corners[0]).astype("f") for each in (found, wanted))
        shared, _ = cv2.intersectConvexConvex(first, second)
        union = cv2.contourArea(first) + cv2.contourArea(second) - shared
        return min(shared / union, 1.0) if shared > 0 else 0.0


def _corners(boxes: Array) -> Array:
    """Return four corners, clockwise, for each row of centre x, y, width, height and angle."""
    x, y = (_UNIT_CORNERS * boxes[:, None, 2:4]).transpose(2, 0, 1)
    cos, sin = np.cos(boxes[:, 4:]), np.sin(boxes[:, 4:])
    corners: Array = boxes[:, None, :2] + np.stack([x * cos - y * sin, x * sin + y * cos], axis=2)
    return corners


def _long_side_first(corners: Array) -> tuple[Array, float]:
    """Start a box's corners at the long side that runs to the right, and return its angle too.

    One box has four spellings, and families of models differ in which they give.
    """
    points = corners.tolist()
    start = int(math.dist(points[0], points[1]) < math.dist(points[1], points[2]))
    (x1, y1), (x2, y2) = points[start : start + 2]
    angle = math.atan2(y2 - y1, x2 - x1)
    if not -math.pi / 2 <= angle < math.pi / 2:
        start, angle = start + 2, angle - math.copysign(math.pi, angle)
    return np.array(points[start:] + points[:start]), angle
