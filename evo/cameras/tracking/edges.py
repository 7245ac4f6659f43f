"""Follows an object over the picture's edge, where a detector cannot see it.

A detector finds an object only once a good part of it is in view, and loses it as early. A line
near the edge is crossed in between. So the path of an object that appears or vanishes at the edge
is drawn on, straight and at the same speed, until it is outside the picture.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from evo.cameras.tracking.events import Sighting
from evo.cameras.tracking.track import Size

MAX_SIGHTINGS = 64  # that are kept of an object
_MIN_MOVE = 0.3  # of the object's size, which is more than its box wobbles
_MAX_WAIT_S = 1.0  # for it to move so far
_HEADING_S = 0.6  # over which its velocity is measured
_NEAR_EDGE = 0.1  # of the object's size
_OVERSHOOT = 0.4  # of its size, past the edge, so that it is clear of a line on the edge itself
_MAX_UNSEEN_S = 1.5  # between the edge and the object's first or last sighting


def has_heading(path: Sequence[Sighting]) -> bool:
    """Return whether a path shows how its object moves at the start, or that it hardly does."""
    has_waited = abs(path[-1].time - path[0].time) >= _MAX_WAIT_S or len(path) == MAX_SIGHTINGS
    return has_waited or _has_moved(path[0], path[-1], _MIN_MOVE)


def beyond_edge(path: Sequence[Sighting], size: Size | None, until: float) -> Sighting:
    """Return where an object is outside the picture, or else the path's first sighting.

    `path` leads from the object's first sighting on, or from its last one back. `until` is the time
    of the source's frame at that end, beyond which nothing is assumed. Without the picture's
    `size`, only its top and left edges are known.
    """
    end = path[0]
    other = next((seen for seen in path if abs(seen.time - end.time) >= _HEADING_S), path[-1])
    seconds = abs(end.time - other.time)
    if not seconds or not _has_moved(end, other, _MIN_MOVE / 2):
        return end
    step = min(abs(path[1].time - end.time), _MAX_UNSEEN_S)
    velocity, times_to_edge = [], []
    for axis, limit in enumerate(size or (math.inf, math.inf)):
        low, high = ((end.box[side] - other.box[side]) / seconds for side in (axis, axis + 2))
        near = _NEAR_EDGE * end.size
        start, stop = end.box[axis], end.box[axis + 2]
        # A box that the edge cuts off moves only at its other side.
        if high < 0 and start + min(low, 0) * step <= near and stop < limit - near:
            velocity.append(high)
            times_to_edge.append(end.point[axis] / -high)
        elif low > 0 and stop + max(high, 0) * step >= limit - near and start > near:
            velocity.append(low)
            times_to_edge.append((limit - end.point[axis]) / low)
        else:  # a box that only shrinks or grows along this axis does not move along it
            velocity.append(min(low, high, key=abs) if low * high > 0 else 0.0)
    to_edge = max(min(times_to_edge, default=math.inf), 0)
    if to_edge > _MAX_UNSEEN_S:
        return end
    unseen = min(to_edge + _OVERSHOOT * end.size / math.hypot(*velocity), abs(until - end.time))
    point = end.point[0] + velocity[0] * unseen, end.point[1] + velocity[1] * unseen
    return replace(end, point=point, time=end.time + math.copysign(unseen, end.time - other.time))


def _has_moved(first: Sighting, second: Sighting, share: float) -> bool:
    distance = max(abs(a - b) for a, b in zip(first.box, second.box, strict=True))
    return distance > share * first.size
