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

_BATCH = 128
_MOST_WITHOUT_TREE = 768
# OpenCV takes any two boxes whose areas add up to less than epsilon for the same box.
_LEAST_AREA, _MOST_AREA = sys.float_info.epsilon, sys.float_info.max / 2


def non_max_suppression(
    boxes: Sequence[Sequence[float]], iou: float, class_ids: Sequence[int] | None = None
) -> list[int]:
    """The indices, in order, of the boxes that no earlier kept box overlaps by more than `iou`.

    `boxes` are x1, y1, x2, y2, best first. With `class_ids`, a box suppresses only its own class.
    A box that is empty, inverted or not finite overlaps nothing. IoUs are compared in single
    precision.
    """
    kept: list[int] = []
    groups: defaultdict[int, list[int]] = defaultdict(list)
    rectangles = [(x1, y1, x2 - x1, y2 - y1) for x1, y1, x2, y2 in boxes]
    for index, (_, _, width, height) in enumerate(rectangles):
        if width > 0 and _LEAST_AREA < width * height < _MOST_AREA:
            groups[class_ids[index] if class_ids else 0].append(index)
        else:
            kept.append(index)
    limit = float(_rounded(iou))
    for group in groups.values():
        if len(group) == 1 or limit >= 1:
            kept += group
            continue
        suppress = _with_opencv if len(group) <= _MOST_WITHOUT_TREE else _with_tree
        kept += [group[place] for place in suppress([rectangles[n] for n in group], limit)]
    return sorted(kept)


def _with_opencv(rectangles: Sequence[Sequence[float]], limit: float) -> list[int]:
    """The indices to keep of rows of x, y, width and height, which are best first."""
    ranks = list(range(len(rectangles), 0, -1))
    kept: list[int] = np.asarray(cv2.dnn.NMSBoxes(rectangles, ranks, 0, limit)).tolist()
    return kept


def _with_tree(rectangles: Sequence[Sequence[float]], limit: float) -> list[int]:
    """The same as `_with_opencv`, without comparing boxes that lie apart or differ in size."""
    boxes = np.array(rectangles, np.float64)
    boxes[:, 2:] += boxes[:, :2]
    tree, undecided = BoxTree(boxes), np.ones(len(boxes), bool)
    kept: list[int] = []
    while (batch := undecided.nonzero()[0][:_BATCH]).size:
        undecided[batch] = False
        winners = batch[_with_opencv([rectangles[n] for n in batch.tolist()], limit)]
        kept += winners.tolist()
        # The search is a little wider than the limit, so that rounding loses no pair.
        neighbours, ious = tree.overlapping(winners, undecided, max(limit - 1e-6, 0))
        undecided[neighbours[_rounded(ious) > limit]] = False
    return kept


def _rounded(iou: float | Array) -> np.float32 | Array:
    """An IoU as OpenCV rounds it. The limit is rounded alike, so that an equal IoU is not above."""
    return 1 - np.float32(1 - iou)
