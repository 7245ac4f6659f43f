"""Decides which known object each of a frame's detections shows.

The method is ByteTrack's (Zhang et al., 2022): objects are matched first to the confident
detections, and then to the doubtful ones.
"""

from collections.abc import Sequence

import cv2
import numpy as np

from evo._util.tensors import Array
from evo.cameras.tracking.assignment import pair_boxes
from evo.cameras.tracking.kalman import BoxFilters
from evo.cameras.tracking.known_object import KnownObject
from evo.tasks.nms import non_max_suppression
from evo.tasks.rotated_nms import rotated_suppression

_CONFIDENT_WITHIN = 0.1  # of the sure score
_SAME_OBJECT_IOU = 0.7  # between two boxes of one frame; a rider and a bicycle overlap less
_MIN_IOU = 0.2  # for a confident detection
_MIN_IOU_DOUBTFUL = 0.4
_MAX_GROWTH = 0.5  # of a box's size, on each side, when its position is uncertain
_GROWTH_PER_STEP = 0.25  # of the distance that it was predicted to move


def match_detections(
    objects: Sequence[KnownObject],
    filters: BoxFilters,
    boxes: Array,
    scores: list[float],
    corners: Array | None,
    sure_score: float,
    overdue_before: float,
    seconds: float,
) -> tuple[dict[int, int], list[int]]:
    """Return each matched detection's object, by their indices, and the detections of new objects.

    `corners` are those of oriented boxes, if the detections are such.
    The filters have been moved on by `seconds`. An object last seen before `overdue_before` has
    outlived its patience only because of a gap in the frames. If it is found where it was, its
    filter restarts there.
    """
    pairs, taken = dict[int, int](), set[int]()

    def match(
        ours: Array, rows: list[int], columns: list[int], min_iou: float, grow: bool = False
    ) -> list[int]:
        if len(pairs) == min(len(objects), len(scores)):
            return []
        rows = [row for row in rows if row not in taken]
        columns = [column for column in columns if column not in pairs]
        if not rows or not columns:
            return []
        ours, theirs = ours[rows], boxes[columns]
        if grow:
            growth = np.minimum(filters.uncertainty()[rows], _MAX_GROWTH)
            slack = _GROWTH_PER_STEP * seconds * filters.speeds()[rows]
            ours = _grown(ours, growth[:, None], np.minimum(slack, ours[:, 2:] - ours[:, :2]))
            theirs = _grown(theirs, growth.max())
        found = {columns[c]: rows[r] for r, c in pair_boxes(ours, theirs, min_iou)}
        pairs.update(found)
        taken.update(found.values())
        return list(found.values())

    distinct, repeated = _split_repeats(boxes, scores, corners)
    confident = [column for column in distinct if scores[column] >= sure_score - _CONFIDENT_WITHIN]
    doubtful = [column for column in distinct if scores[column] < sure_score - _CONFIDENT_WITHIN]
    overdue = [row for row, known in enumerate(objects) if known.seen_at < overdue_before]
    confirmed, tentative, unsure = list[int](), list[int](), list[int]()
    for row, known in enumerate(objects):
        if known.id is None:
            (tentative if known.was_sure(sure_score) else unsure).append(row)
        elif not known.misses or known.seen_at >= overdue_before:
            confirmed.append(row)
    just_seen = [row for row in confirmed if not objects[row].misses]

    predicted = filters.boxes()
    match(predicted, confirmed, confident, _MIN_IOU)
    match(predicted, tentative, confident, _MIN_IOU)
    match(predicted, confirmed, doubtful, _MIN_IOU_DOUBTFUL)
    match(predicted, tentative, doubtful, _MIN_IOU_DOUBTFUL)
    if overdue:
        last = np.array([known.box for known in objects])
        stayed = match(last, overdue, distinct, _MIN_IOU)
        filters.restart(stayed, last[stayed])
    # At a low frame rate, a quick object may have left its predicted box altogether.
    match(predicted, just_seen + tentative, confident, _MIN_IOU, grow=True)
    match(predicted, unsure, distinct, _MIN_IOU_DOUBTFUL)
    match(predicted, just_seen + tentative, doubtful, _MIN_IOU, grow=True)
    # A weak box that hardly fits a sure one would give it a wrong velocity.
    weak = [column for column in distinct if scores[column] < sure_score]
    match(predicted, [row for row in unsure if not objects[row].misses], weak, _MIN_IOU, grow=True)
    # Two boxes on one spot are two objects only if both came there with ids of their own.
    match(predicted, just_seen, repeated, _SAME_OBJECT_IOU)
    return pairs, [column for column in distinct if column not in pairs]


def _split_repeats(
    boxes: Array, scores: list[float], corners: Array | None
) -> tuple[list[int], list[int]]:
    """Return the distinct detections, and those that repeat a better one's box, in any class."""
    order = sorted(range(len(scores)), key=scores.__getitem__, reverse=True)
    if corners is None:
        rows = non_max_suppression(boxes[order].tolist(), _SAME_OBJECT_IOU)
    else:  # ships side by side can have nearly the same upright box
        rectangles = map(cv2.minAreaRect, corners[order].astype(np.float32))
        turned = np.array([(*at, *sides, np.radians(angle)) for at, sides, angle in rectangles])
        rows = rotated_suppression(turned, _SAME_OBJECT_IOU, np.zeros(len(order))).tolist()
    kept = {order[row] for row in rows}
    return sorted(kept), [column for column in range(len(scores)) if column not in kept]


def _grown(boxes: Array, share: Array | float, pixels: Array | float = 0.0) -> Array:
    """Return boxes that are larger on each side by a share of their size, and by some pixels."""
    margins = (boxes[:, 2:] - boxes[:, :2]) * share + pixels
    return np.concatenate([boxes[:, :2] - margins, boxes[:, 2:] + margins], axis=1)
