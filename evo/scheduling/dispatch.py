"""Which device takes the next frame. Pure functions over the devices in their listed order."""

import math
from collections.abc import Sequence
from typing import NamedTuple

POLICIES = ("round-robin", "priority", "earliest-finish")


class Outlook(NamedTuple):
    """A device's seconds for a frame, and when each of its streams is free."""

    service: float
    free_at: Sequence[float]


def next_free(free: Sequence[int], start: int) -> int | None:
    """The first device from `start` on, wrapping round, that has a free stream.

    Round-robin starts after its last choice; priority always starts at 0.
    """
    for index in range(start, start + len(free)):
        if free[index % len(free)]:
            return index % len(free)
    return None


def earliest_finish(
    outlooks: Sequence[Outlook | None], queued: int, now: float = 0.0
) -> tuple[int, int] | None:
    """The first queued frame that does best to start now, and its device.

    The fastest free device gets a frame only from so far back in the queue that no busy stream
    would finish it sooner.
    """
    known = [(device, each) for device, each in enumerate(outlooks) if each and each.free_at]
    free = ((each.service, device) for device, each in known if min(each.free_at) <= now)
    if (best := min(free, default=None)) is None:
        return None
    service, device = best
    sooner = sum(
        max(0, math.ceil((now + service - at) / each.service) - 1)
        for _, each in known
        if each.service < service
        for at in each.free_at
    )
    return (sooner, device) if sooner < queued else None
