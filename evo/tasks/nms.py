"""Greedy non-maximum suppression (NMS), for a handful of boxes or for tens of thousands.

OpenCV compares each box with every box that it has kept. That is the fastest way for a few hundred,
and quadratic beyond. So it gets the best boxes a batch at a time, and those that it keeps remove
their neighbours from the rest, which a spatial index finds.
"""

import sys
from collections import defaultdict
from collections.abc import Sequence

import cv2
import numpy as np

from evo._util.tensors import Array
from evo.tasks.box_tree import BoxTree

_BATCH_SIZE = 128
_MAX_BOXES_WITHOUT_TREE = 768
# OpenCV takes any two boxes whose areas add up to less than epsilon for the same box.
_MIN_AREA, _MAX_AREA = sys.float_info.epsilon, sys.float_info.max / 2


def non_max_suppression(
    boxes: Sequence[Sequence[float]], iou: float, class_ids: Sequence[int] | None = None
) -> list[int]:
    """Return the indices of the boxes that no earlier kept box overlaps by more than `iou`.

    `boxes` are x1, y1, x2, y2, best first. With `class_ids`, a box suppresses only its own class.
    A box that is empty, inverted or not finite overlaps nothing. IoUs are compared in single
    precision.
    """
    kept: list[int] = []
    groups: defaultdict[int, list[int]] = defaultdict(list)
    rectangles = [(x1, y1, x2 - x1, y2 - y1) for x1, y1, x2, y2 in boxes]
    for index, (_, _, width, height) in enumerate(rectangles):
        if width > 0 and _MIN_AREA < width * height < _MAX_AREA:
            groups[class_ids[index] if class_ids else 0].append(index)
        else:
            kept.append(index)
    limit = float(_round_like_opencv(iou))
    for group in groups.values():
        if len(group) == 1 or limit >= 1:
            kept += group
            continue
        suppress = (
            _suppress_with_opencv if len(group) <= _MAX_BOXES_WITHOUT_TREE else _suppress_with_tree
        )
        survivors = suppress([rectangles[index] for index in group], limit)
        kept += [group[position] for position in survivors]
    return sorted(kept)


def _suppress_with_opencv(rectangles: Sequence[Sequence[float]], limit: float) -> list[int]:
    """Return the indices to keep among rows of x, y, width and height, sorted best first."""
    ranks = list(range(len(rectangles), 0, -1))
    kept: list[int] = np.asarray(cv2.dnn.NMSBoxes(rectangles, ranks, 0, limit)).tolist()
    return kept


def _suppress_with_tree(rectangles: Sequence[Sequence[float]], limit: float) -> list[int]:
    """Do what `_suppress_with_opencv` does, but compare only boxes of similar place and size."""
    boxes = np.array(rectangles, np.float64)
    boxes[:, 2:] += boxes[:, :2]
    tree, undecided = BoxTree(boxes), np.ones(len(boxes), bool)
    kept: list[int] = []
    while (batch := undecided.nonzero()[0][:_BATCH_SIZE]).size:
        undecided[batch] = False
        winners = batch[
            _suppress_with_opencv([rectangles[index] for index in batch.tolist()], limit)
        ]
        kept += winners.tolist()
        # The search is a little wider than the limit, so that rounding loses no pair.
        neighbours, ious = tree.overlapping(winners, undecided, max(limit - 1e-6, 0))
        undecided[neighbours[_round_like_opencv(ious) > limit]] = False
    return kept


def _round_like_opencv(iou: float | Array) -> np.float32 | Array:
    """Round an IoU as OpenCV does. The limit is rounded too, so an equal IoU is not above it."""
    return 1 - np.float32(1 - iou)
