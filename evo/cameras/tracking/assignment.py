"""Pairs two sets of boxes so that their total overlap is greatest."""

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.sparse import csr_array
from scipy.sparse.csgraph import min_weight_full_bipartite_matching

from evo._util.tensors import Array
from evo.tasks.box_tree import BoxTree

_MAX_DENSE_PAIRS = 20_000  # past which it pays to look only at boxes that are near each other
_QUERIES = 512  # searched for at once, so that the search stays in the CPU's cache
_IOU_STEPS = 10_000  # the sparse solver can take very long over costs that are nearly equal


def pair_boxes(first: Array, second: Array, min_iou: float) -> list[tuple[int, int]]:
    """Return pairs of row numbers. Each box is in one pair at most, with an IoU above `min_iou`."""
    if len(first) * len(second) <= _MAX_DENSE_PAIRS:
        overlaps = _iou(first[:, None], second[None])
        rows, columns = linear_sum_assignment(overlaps * (overlaps > min_iou), maximize=True)
        real = overlaps[rows, columns] > min_iou
    else:
        rows, columns = _solve_sparse(*_overlaps(first, second, min_iou), len(first), len(second))
        real = (rows < len(first)) & (columns < len(second))
    return list(zip(rows[real].tolist(), columns[real].tolist(), strict=True))


def _overlaps(first: Array, second: Array, min_iou: float) -> tuple[Array, Array, Array]:
    """Return the two row numbers and the IoU of each pair that overlaps by more than `min_iou`."""
    boxes = np.concatenate([first, second])
    boxes[:, 2:] = np.maximum(boxes[:, 2:], boxes[:, :2] + 1e-6)  # the tree takes no empty box
    tree, is_second = BoxTree(boxes), np.arange(len(boxes)) >= len(first)
    batches = np.array_split(np.arange(len(first)), -(-len(first) // _QUERIES))
    found = [tree.pairs(batch, is_second, min_iou) for batch in batches]
    rows, columns, overlaps = map(np.concatenate, zip(*found, strict=True))
    [close] = (overlaps > min_iou).nonzero()
    close = close[np.unique((rows * len(boxes) + columns)[close], return_index=True)[1]]
    return rows[close], columns[close] - len(first), overlaps[close]


def _solve_sparse(
    rows: Array, columns: Array, overlaps: Array, height: int, width: int
) -> tuple[Array, Array]:
    """Return the best pairs' rows and columns, among others that lie past the height or the width.

    The solver pairs everything, and is quick only on a square table. So each box gets a stand-in
    on the other side, to pair with if it stays single, and a pair's stand-ins may pair up too.
    """
    each_row, each_column = np.arange(height), np.arange(width)
    all_rows = np.concatenate([rows, each_row, height + each_column, height + columns])
    all_columns = np.concatenate([columns, width + each_row, each_column, width + rows])
    costs = np.full(len(all_rows), _IOU_STEPS + 1.0)
    costs[: len(rows)] -= np.round(overlaps * _IOU_STEPS)
    table = csr_array((costs, (all_rows.astype(np.int32), all_columns.astype(np.int32))))
    solution: tuple[Array, Array] = min_weight_full_bipartite_matching(table)
    return solution


def _iou(a: Array, b: Array) -> Array:
    sides = np.maximum(np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2]), 0)
    sides_a, sides_b = a[..., 2:] - a[..., :2], b[..., 2:] - b[..., :2]
    shared = sides[..., 0] * sides[..., 1]
    union = sides_a[..., 0] * sides_a[..., 1] + sides_b[..., 0] * sides_b[..., 1] - shared
    overlaps: Array = shared / np.maximum(union, 1e-12)
    return overlaps
