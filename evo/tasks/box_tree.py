"""A spatial index that finds the boxes which may overlap others by more than some IoU.

It is a k-d tree over x1, y1, x2 and y2, so a node's boxes are alike in both place and size. It is
built and searched a level at a time, in a few numpy calls for each level.
"""

import numpy as np

from evo._util.tensors import Array

_SPLITS_PER_LEVEL = 2
_FANOUT = 2**_SPLITS_PER_LEVEL


class BoxTree:
    """A k-d tree of boxes, given as rows of x1, y1, x2, y2 with finite areas above zero."""

    def __init__(self, boxes: Array) -> None:
        self._leaves = _kd_order(boxes)
        # A node has the bounding box, the largest width and height, and the smallest area of its
        # boxes. Level 0 is the boxes themselves.
        self._bounds = _bounds(boxes)
        self._levels = [self._bounds[:, self._leaves]]
        while self._levels[-1].shape[1] > _FANOUT:
            children = self._levels[-1].reshape(len(self._bounds), -1, _FANOUT)
            parents = children.max(axis=2)
            parents[[0, 1, 6]] = children[[0, 1, 6]].min(axis=2)
            self._levels.append(parents)

    def overlapping(self, queries: Array, searchable: Array, iou: float) -> tuple[Array, Array]:
        """Return the index and IoU of each box that may overlap a query by more than `iou`.

        `queries` are the indices of some of the tree's boxes, and `searchable` masks the boxes to
        search. A box is listed once for each query near it, and no pair above `iou` is left out.
        """
        return self.pairs(queries, searchable, iou)[1:]

    def pairs(self, queries: Array, searchable: Array, iou: float) -> tuple[Array, Array, Array]:
        """Return what `overlapping` does, after the query of each. A pair may be listed twice."""
        top = self._levels[-1].shape[1]
        nodes = np.tile(np.arange(top), len(queries))
        queries = queries.repeat(top)
        for level in self._levels[:0:-1]:
            near = _iou_upper_bound(self._bounds.take(queries, 1), level.take(nodes, 1)) > iou
            queries = queries[near].repeat(_FANOUT)
            nodes = (nodes[near, None] * _FANOUT + np.arange(_FANOUT)).ravel()
        found = self._leaves[nodes]
        wanted = searchable[found]
        queries, found = queries[wanted], found[wanted]
        ious = _iou_upper_bound(self._bounds.take(queries, 1), self._bounds.take(found, 1))
        return queries, found, ious


def _kd_order(boxes: Array) -> Array:
    """Return the boxes' indices in leaf order. Some repeat, to make up a power of two."""
    depth = (len(boxes) - 1).bit_length()
    order = np.resize(np.arange(len(boxes)), 2**depth)
    columns = np.ascontiguousarray(boxes.T)
    for level in range(depth - _SPLITS_PER_LEVEL):
        nodes = order.reshape(2**level, -1)
        edges = columns.take(nodes, axis=1)
        widest = np.ptp(edges, axis=2).argmax(axis=0)
        halves = edges[widest, np.arange(len(nodes))].argpartition(nodes.shape[1] // 2, axis=1)
        order = np.take_along_axis(nodes, halves, axis=1).ravel()
    return order


def _bounds(boxes: Array) -> Array:
    """Return seven rows, with a column per box: x1, y1, x2, y2, width, height and area."""
    width, height = (boxes[:, 2:] - boxes[:, :2]).T
    return np.array([*boxes.T, width, height, width * height])


def _iou_upper_bound(boxes: Array, nodes: Array) -> Array:
    """Return the highest IoU that each box can have with a box in its node (exact for a leaf)."""
    sides = np.minimum(boxes[2:4], nodes[2:4]) - np.maximum(boxes[:2], nodes[:2])
    width, height = np.maximum(np.minimum(sides, nodes[4:6]), 0)
    shared = width * height
    highest: Array = shared / (boxes[6] + np.maximum(nodes[6] - shared, 0))
    return highest
