"""Which device takes the next frame. Pure functions over the devices in their listed order."""

import heapq
from collections.abc import Sequence
from typing import NamedTuple

POLICIES = ("round-robin", "priority", "earliest-finish")


class Outlook(NamedTuple):
    """A device's seconds for a frame, and the seconds until each of its streams is free."""

    service: float
    free_in: Sequence[float]


def next_free(free: Sequence[int], start: int) -> int | None:
    """The first device from `start` on, wrapping round, that has a free stream.

    Round-robin starts after its last choice; priority always starts at 0.
    """
    for index in range(start, start + len(free)):
        if free[index % len(free)]:
            return index % len(free)
    return None


def earliest_finish(outlooks: Sequence[Outlook | None], queued: int) -> tuple[int, int] | None:
    """The first queued frame that does best to start now, and its device.

    Each frame in turn is pencilled in where it would finish first. So a slow device gets a frame
    only from so far back in the queue that no fast one would reach it sooner.
    """
    streams = [
        (wait + outlook.service, wait, device, outlook.service)
        for device, outlook in enumerate(outlooks)
        if outlook
        for wait in outlook.free_in
    ]
    heapq.heapify(streams)
    for position in range(queued if streams else 0):
        finish, wait, device, service = streams[0]
        if wait == 0:
            return position, device
        heapq.heapreplace(streams, (finish + service, finish, device, service))
    return None
