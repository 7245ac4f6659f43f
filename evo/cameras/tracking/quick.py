"""Finds objects that move so far between frames that their boxes do not overlap.

Two such boxes could be any two objects. Three of one size, evenly spaced along a line, are one
object if nothing else is near, and four are even in company.
"""

from collections.abc import Sequence

import numpy as np
from scipy.spatial import KDTree

from evo._util.tensors import Array

_MAX_STEP = 10.0  # between two frames, in lengths of the box's longer side
_NEIGHBOURS = 12  # of each box, that are tried as its last position
_MAX_SIZE_RATIO = 1.6  # between a side of a box and the same side a frame later
_TOLERANCE_OF_SIZE, _TOLERANCE_OF_STEP = 0.3, 0.15


def straight_paths(
    frames: Sequence[Array], times: Sequence[float], links: Sequence[int]
) -> list[list[int]]:
    """Return the paths that end in the last of three or four frames' boxes. None shares a box.

    Frames come newest first, and so does a path, which is an object's row in each. `links` has, for
    each newest box, its row in the frame before if that is already known, or else -1.
    """
    centres = [(boxes[:, :2] + boxes[:, 2:]) / 2 for boxes in frames]
    sides = [boxes[:, 2:] - boxes[:, :2] for boxes in frames]
    count = min(_NEIGHBOURS, len(frames[1]))
    steps, nearest = map(np.ravel, KDTree(centres[1]).query(centres[0], count))
    rows = [np.arange(len(frames[0])).repeat(count), nearest]
    lengths = sides[0].max(axis=1)[rows[0]]
    fits = (steps <= _MAX_STEP * lengths) & _alike(sides[0][rows[0]], sides[1][rows[1]])
    link = np.array(links)[rows[0]]
    fits &= (link < 0) | (link == rows[1])
    is_alone = np.bincount(rows[0][fits], minlength=len(frames[0]))[rows[0]] == 1
    # In a queue of like objects, a path may also leap from one to the next. The shorter is right.
    costs, depths = _TOLERANCE_OF_STEP * steps, np.zeros(len(steps), int)
    for back in range(2, len(frames)):
        newer, last = centres[back - 2][rows[-2]], centres[back - 1][rows[-1]]
        ratio = (times[back - 1] - times[back]) / (times[back - 2] - times[back - 1])
        step = (last - newer) * ratio
        errors, nearest = KDTree(centres[back]).query(last + step)
        fits &= errors <= _TOLERANCE_OF_SIZE * lengths + _TOLERANCE_OF_STEP * np.hypot(*step.T)
        fits &= _alike(sides[back - 1][rows[-1]], sides[back][nearest])
        rows.append(nearest)
        costs += errors * fits
        depths[fits & (is_alone | (back > 2))] = back + 1

    paths, used = [], set[tuple[int, int]]()
    [found] = depths.nonzero()
    for index in found[np.argsort(costs[found])]:
        path = [int(frame_rows[index]) for frame_rows in rows[: depths[index]]]
        if used.isdisjoint(enumerate(path)):
            used.update(enumerate(path))
            paths.append(path)
    return paths


def _alike(sides: Array, others: Array) -> Array:
    close = np.maximum(sides, others) <= _MAX_SIZE_RATIO * np.minimum(sides, others)
    alike: Array = close[:, 0] & close[:, 1]
    return alike
