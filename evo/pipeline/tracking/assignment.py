"""Pairs two sets of boxes so that their total overlap is greatest."""

import numpy as np
from scipy.optimize import linear_sum_assignment

from evo._util.tensors import Array

_MAX_DENSE_PAIRS = 2500  # past which it pays to look only at boxes that are near each other


def pair_boxes(first: Array, second: Array, min_iou: float) -> list[tuple[int, int]]:
    """Return pairs of row numbers. Each box is in one pair at most, with an IoU above `min_iou`."""
    if len(first) * len(second) <= _MAX_DENSE_PAIRS:
        overlaps = _iou(first[:, None], second[None])
        return _solve(np.where(overlaps > min_iou, overlaps, 0))

    rows, columns = _side_by_side(first, second)
    overlaps = _iou(first[rows], second[columns])
    close = overlaps > min_iou
    rows, columns, overlaps = rows[close], columns[close], overlaps[close]
    # Most boxes have one candidate, which has no other. Only the rest need the solver.
    alone = (np.bincount(rows)[rows] == 1) & (np.bincount(columns)[columns] == 1)
    pairs = list(zip(rows[alone].tolist(), columns[alone].tolist(), strict=True))
    row_numbers, rows = np.unique(rows[~alone], return_inverse=True)
    column_numbers, columns = np.unique(columns[~alone], return_inverse=True)
    table = np.zeros((len(row_numbers), len(column_numbers)))
    table[rows, columns] = overlaps[~alone]
    return pairs + [(int(row_numbers[r]), int(column_numbers[c])) for r, c in _solve(table)]


def _solve(overlaps: Array) -> list[tuple[int, int]]:
    rows, columns = linear_sum_assignment(overlaps, maximize=True)
    real = overlaps[rows, columns] > 0
    return list(zip(rows[real].tolist(), columns[real].tolist(), strict=True))


def _side_by_side(first: Array, second: Array) -> tuple[Array, Array]:
    """Return the row numbers of the pairs that may overlap, going by x alone."""
    order = np.argsort(second[:, 0])
    lefts, furthest_rights = second[order, 0], np.maximum.accumulate(second[order, 2])
    starts = np.searchsorted(furthest_rights, first[:, 0], side="right")
    counts = np.maximum(np.searchsorted(lefts, first[:, 2]) - starts, 0)
    rows = np.repeat(np.arange(len(first)), counts)
    offsets = np.repeat(starts - (np.cumsum(counts) - counts), counts)
    columns = order[np.arange(len(rows)) + offsets]
    level = (first[rows, 1] < second[columns, 3]) & (second[columns, 1] < first[rows, 3])
    return rows[level], columns[level]


def _iou(a: Array, b: Array) -> Array:
    sides = np.maximum(np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2]), 0)
    sides_a, sides_b = a[..., 2:] - a[..., :2], b[..., 2:] - b[..., :2]
    shared = sides[..., 0] * sides[..., 1]
    union = sides_a[..., 0] * sides_a[..., 1] + sides_b[..., 0] * sides_b[..., 1] - shared
    overlaps: Array = shared / np.maximum(union, 1e-12)
    return overlaps
