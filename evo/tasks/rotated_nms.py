"""Non-maximum suppression of rotated boxes, given as rows of centre x, y, width, height and angle.

The overlap is ProbIoU (Llerena and others, 2021), which takes each box as a Gaussian. Oriented
detectors are trained and tuned with it, so their usual thresholds mean nothing for another measure.
"""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from evo._util.tensors import Array

_MAX_BOXES_WITHOUT_TREE = 256
_MAX_DISTANCE = 16  # at which ProbIoU is 0 in single precision


def rotated_suppression(boxes: Array, iou: float, class_ids: Array) -> Array:
    """Return the indices of the boxes that no earlier box of their class overlaps by over `iou`.

    As in Fast NMS, a box suppresses others even if it is itself suppressed. An empty box overlaps
    nothing.
    """
    # ProbIoU is 1 - sqrt(1 - exp(-distance)), so it is above `iou` below this distance.
    limit = -math.log(max(1 - (1 - iou) ** 2, math.exp(-_MAX_DISTANCE)))
    is_kept = np.ones(len(boxes), bool)
    solid = np.flatnonzero((boxes[:, 2:4] > 0).all(axis=1))
    boxes, class_ids = boxes[solid], class_ids[solid]
    for first, second in _nearby_pairs(boxes, limit):
        rivals = (first != second) & (class_ids[first] == class_ids[second])
        first, second = first[rivals], second[rivals]
        overlaps = _bhattacharyya_distance(boxes[first], boxes[second]).clip(0) < limit
        is_kept[solid[np.maximum(first, second)[overlaps]]] = False
    return is_kept.nonzero()[0]


def _nearby_pairs(boxes: Array, limit: float) -> Iterator[tuple[Array, Array]]:
    """Yield pairs of indices, a batch at a time, that include all those closer than `limit`."""
    if len(boxes) <= _MAX_BOXES_WITHOUT_TREE:
        first, second = np.triu_indices(len(boxes), 1)
        yield first, second
        return
    from scipy.spatial import KDTree  # here, because it loads slowly

    # The distance is at least the centres' squared distance over 8 times the larger variance.
    radii = boxes[:, 2:4].max(axis=1) * math.sqrt(8 * limit / 12)
    tree = KDTree(boxes[:, :2])
    for batch in np.array_split(np.arange(len(boxes)), len(boxes) // _MAX_BOXES_WITHOUT_TREE):
        found = tree.query_ball_point(boxes[batch, :2], radii[batch], return_sorted=False)
        neighbours = np.fromiter(itertools.chain.from_iterable(found), np.intp)
        yield batch.repeat([len(indices) for indices in found]), neighbours


def _bhattacharyya_distance(first: Array, second: Array) -> Array:
    """Return the distance between the Gaussians of each pair of boxes."""
    xx, yy, xy = (_covariance(first) + _covariance(second)) / 2
    dx, dy = (first[:, :2] - second[:, :2]).T
    determinant = xx * yy - xy * xy
    apart = (yy * dx * dx - 2 * xy * dx * dy + xx * dy * dy) / (8 * determinant)
    own_determinants = first[:, 2:4].prod(axis=1) * second[:, 2:4].prod(axis=1) / 144
    distance: Array = apart + np.log(determinant / own_determinants) / 2
    return distance


def _covariance(boxes: Array) -> Array:
    """Return the xx, yy and xy of points that are spread evenly over each box."""
    along, across = np.square(boxes[:, 2:4]).T / 12
    mean, excess, turn = (along + across) / 2, (along - across) / 2, 2 * boxes[:, 4]
    tilt = excess * np.cos(turn)
    return np.array([mean + tilt, mean - tilt, excess * np.sin(turn)])
