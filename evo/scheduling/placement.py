"""Choosing, for one client, a frame and the lane to start it on. The scheduler's lock is held."""

import math
from collections.abc import Collection, MutableMapping
from time import perf_counter

from evo.scheduling import dispatch
from evo.scheduling.state import Client, Device, Job, Lane

Cursors = MutableMapping[tuple[Device, ...], int]


def take(
    client: Client, reserved: set[Device], cursors: Cursors, waiting: Collection[Client]
) -> tuple[Job, Lane, int] | None:
    """Remove from the client's queues a job that can start now; give its lane and width.

    If a frame has to wait for a device, that device is added to `reserved`. Clients later in
    turn keep off it, or their narrow streams would for ever starve a wide one.
    """
    lanes = client.lanes
    widths = [0 if lane.device in reserved else lane.vacancy() for lane in lanes]
    vacant = [each for each in zip(lanes, widths, strict=True) if each[1]] if client.urgent else []
    for job in client.urgent if vacant else ():
        for lane, width in vacant:
            if job.may_use(lane):
                client.urgent.remove(job)
                return job, lane, width

    if client.fresh:
        free = [0 if lane.set_aside else width for lane, width in zip(lanes, widths, strict=True)]
        if choice := _choose(client, free, cursors, waiting):
            position, index = choice
            job = client.fresh[position]
            del client.fresh[position]
            return job, lanes[index], free[index]

    if client.fresh or any(not job.probe for job in client.urgent):
        for lane, width in zip(lanes, widths, strict=True):
            if not width and not lane.set_aside:
                reserved.add(lane.device)
    return None


def _choose(
    client: Client, free: list[int], cursors: Cursors, waiting: Collection[Client]
) -> tuple[int, int] | None:
    """A place in the queue, and a lane's index."""
    if len(free) == 1 or client.chained or not any(free):
        return (0, 0) if free[0] else None
    if client.policy == "earliest-finish":
        times = [math.inf if x.set_aside else x.service or math.inf for x in client.lanes]
        if (least := min(times)) < math.inf and free[fastest := times.index(least)]:
            return 0, fastest  # the usual case, which needs no forecast
        now = perf_counter()
        outlooks = [
            lane.outlook(bool(width), now, sum(lane.device in c.devices for c in waiting) - 1)
            for lane, width in zip(client.lanes, free, strict=True)
        ]
        return dispatch.earliest_finish(outlooks, len(client.fresh))
    rotating = client.policy == "round-robin"
    index = dispatch.next_free(free, cursors.get(client.devices, 0) if rotating else 0)
    assert index is not None
    if rotating:
        cursors[client.devices] = index + 1
    return 0, index
