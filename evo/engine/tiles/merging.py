"""Makes one list of objects from what was found in a whole picture and in its tiles.

A box that reaches a tile's inner edge is a *fragment*, since the object may go on beyond it. A
whole box takes the place of its repeats in other passes, and of its fragments. The fragments left
over are joined where they agree on the strip that their tiles share. Two boxes of one pass are
never made one, for the task has already judged them.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np

from evo._util.tensors import Array
from evo.engine.tiles.cutting import Area
from evo.engine.tiles.records import checked_records, in_picture
from evo.tasks.box_tree import BoxTree

_EDGE = 0.015  # of a tile's side, within which a box has reached its edge
_SAME_CLASS_IOU, _OTHER_CLASS_IOU = 0.45, 0.7  # from which two passes' boxes are one object
_INSIDE = 0.8  # the share of a fragment that lies in a whole box, from which it is a part of it


class _Link(NamedTuple):
    """What another pass's box is to one box. Links sort from the strongest."""

    is_other_class: bool
    distance: float  # 1 less their IoU, where both passes could see
    row: int
    is_same_object: bool
    is_inside: bool  # whether it is a fragment of the same class that lies inside


class _Found:
    """Every pass's records, with their places in the whole picture. Each has a row."""

    def __init__(self, values: Sequence[Any], areas: Sequence[Area]) -> None:
        lists = [checked_records(value) for value in values]
        self.records = [record for records in lists for record in records]
        self.passes = np.repeat(np.arange(len(lists)), [len(records) for records in lists])
        self.tiles = np.array(areas, float)[self.passes]
        own_boxes = np.array([record.box for record in self.records], float).reshape(-1, 4)
        self.boxes = own_boxes + np.tile(self.tiles[:, :2], 2)
        self.scores = [float(record.score) for record in self.records]
        self.class_ids = np.array([record.class_id for record in self.records])
        margins = _EDGE * np.tile(self.tiles[:, 2:] - self.tiles[:, :2], 2)
        gaps = (self.boxes - self.tiles) * (1, 1, -1, -1)
        self.is_fragment = ((gaps < margins) & (self.tiles != areas[0])).any(axis=1)


def merge_passes(values: Sequence[Any], areas: Sequence[Area]) -> list[Any]:
    """Return the objects, best first, from each pass's value. The first is the whole picture's."""
    found, merged, taken = _Found(values, areas), [], set[int]()
    links = _find_links(found)
    for row in np.lexsort((np.negative(found.scores), found.is_fragment)).tolist():
        if row in taken:
            continue
        rows = _take_object(row, found, links, taken)
        same_class = (each for each in rows if found.class_ids[each] == found.class_ids[row])
        score = max(found.scores[each] for each in same_class)
        shown = rows if found.is_fragment[row] else [row]
        boxes = found.boxes[shown]
        box = *boxes[:, :2].min(axis=0).tolist(), *boxes[:, 2:].max(axis=0).tolist()
        parts = [(found.records[each], areas[found.passes[each]]) for each in shown]
        merged.append(in_picture(parts, box, score, areas[0][2:]))
    return sorted(merged, key=lambda record: -record.score)


def _take_object(
    row: int, found: _Found, links: dict[int, list[_Link]], taken: set[int]
) -> list[int]:
    """Return a row and those of other passes that show its object, and add them to `taken`.

    A whole box also takes the weaker fragments that lie inside it, such as a leg.
    """
    rows, passes, score = [row], {found.passes[row]}, found.scores[row]
    taken.add(row)
    for member in rows if found.is_fragment[row] else [row]:  # fragments link up in a chain
        for link in links[member]:
            if link.row in taken:
                continue
            if link.is_same_object and found.passes[link.row] not in passes:
                rows.append(link.row)
                passes.add(found.passes[link.row])
                score = max(score, found.scores[link.row])
                taken.add(link.row)
            elif link.is_inside and not found.is_fragment[row] and found.scores[link.row] <= score:
                taken.add(link.row)
    return rows


def _find_links(found: _Found) -> dict[int, list[_Link]]:
    """Return each box's links, by its row."""
    ours, theirs = _overlapping_pairs(found.boxes, found.passes)
    is_oriented = bool(found.records) and hasattr(found.records[0], "corners")
    measure = _oriented_areas if is_oriented else _upright_areas
    shared, our_area, their_area, in_view = measure(found, ours, theirs)
    are_whole = ~found.is_fragment[ours] & ~found.is_fragment[theirs]
    ious = shared / np.maximum(np.where(are_whole, our_area + their_area, in_view) - shared, 1e-9)
    is_other_class = found.class_ids[ours] != found.class_ids[theirs]
    is_same = ious > np.where(is_other_class, _OTHER_CLASS_IOU, _SAME_CLASS_IOU)
    is_inside = found.is_fragment[theirs] & ~is_other_class & (shared > _INSIDE * their_area)
    columns = ours, is_other_class, 1 - ious, theirs, is_same, is_inside
    pairs = zip(*(column[is_same | is_inside].tolist() for column in columns), strict=True)
    links = defaultdict[int, list[_Link]](list)
    for row, *link in sorted(pairs):
        links[row].append(_Link(*link))
    return links


def _upright_areas(found: _Found, ours: Array, theirs: Array) -> Sequence[Array]:
    """Return the area that each pair shares, each one's own, and theirs in the other's tile."""
    a, b = found.boxes[ours], found.boxes[theirs]
    seen = _intersection(a, found.tiles[theirs]), _intersection(b, found.tiles[ours])
    return _area(_intersection(a, b)), _area(a), _area(b), _area(seen[0]) + _area(seen[1])


def _oriented_areas(found: _Found, ours: Array, theirs: Array) -> Sequence[Array]:
    """Do as `_upright_areas` does. Ships side by side can have nearly the same upright box."""
    corners = np.array([record.corners for record in found.records]) + found.tiles[:, None, :2]
    tiles = found.tiles[:, [[0, 1], [2, 1], [2, 3], [0, 3]]].astype(np.float32)
    shapes = [_overlap(*pair)[1] for pair in zip(corners.astype(np.float32), tiles, strict=True)]
    areas = np.array([cv2.contourArea(shape) if len(shape) else 0 for shape in shapes])
    pairs = list(zip(ours.tolist(), theirs.tolist(), strict=True))
    shared = [_overlap(shapes[a], shapes[b])[0] for a, b in pairs]
    seen = [_overlap(shapes[a], tiles[b])[0] + _overlap(shapes[b], tiles[a])[0] for a, b in pairs]
    return np.array(shared), areas[ours], areas[theirs], np.array(seen)


def _overlap(a: Array, b: Array) -> tuple[float, Array]:
    """Return the area and the corners of what two convex polygons share."""
    area, corners = cv2.intersectConvexConvex(a, b) if min(len(a), len(b)) > 2 else (0, None)
    return max(area, 0), np.empty((0, 2), np.float32) if corners is None else corners


def _overlapping_pairs(boxes: Array, passes: Array) -> tuple[Array, Array]:
    """Return the rows of every two boxes of different passes that overlap, in both orders."""
    [rows] = (_area(boxes) > 0).nonzero()
    if not len(rows):
        return rows, rows
    everything = np.ones(len(rows), bool)
    ours, theirs, ious = BoxTree(boxes[rows]).pairs(np.arange(len(rows)), everything, 0)
    wanted = (ious > 0) & (passes[rows[ours]] != passes[rows[theirs]])
    return rows[ours[wanted]], rows[theirs[wanted]]


def _intersection(a: Array, b: Array) -> Array:
    return np.concatenate([np.maximum(a[:, :2], b[:, :2]), np.minimum(a[:, 2:], b[:, 2:])], axis=1)


def _area(boxes: Array) -> Array:
    areas: Array = (boxes[:, 2:] - boxes[:, :2]).clip(min=0).prod(axis=1)
    return areas
