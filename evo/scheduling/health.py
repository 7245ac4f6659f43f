"""When a lane is set aside, probed and taken back. The scheduler's lock is held."""

import logging
import math

import numpy as np

from evo._util.tensors import Tensors
from evo._util.text import labelled
from evo.errors import DeviceError
from evo.scheduling.state import Client, Job, Lane

FIRST_PROBE_DELAY, LONGEST_PROBE_DELAY = 1.0, 30.0
TIME_TO_STOP = 0.5  # onnxruntime stops between layers, so a stopped call may linger

log = logging.getLogger("evo")


def set_aside(client: Client, lane: Lane, reason: str, feed: Tensors, now: float) -> bool:
    """Take a failed lane out of use until a probe succeeds, unless no other could do its work."""
    if not lane.set_aside:
        if client.chained or all(other.set_aside for other in client.lanes if other is not lane):
            return False
        log.warning("%s failed and is set aside: %s", describe(lane), reason)
        lane.set_aside, lane.probe_delay = True, 0.0
        client.blank = blank_like(feed)
    if lane.probe_at == math.inf and not lane.probing:
        lane.probe_delay = min(max(2 * lane.probe_delay, FIRST_PROBE_DELAY), LONGEST_PROBE_DELAY)
        lane.probe_at = now + lane.probe_delay
    return True


def take_back(lane: Lane) -> None:
    if lane.set_aside:
        log.warning("%s answered a probe and is back in use", describe(lane))
    lane.set_aside, lane.probe_at = False, math.inf


def queue_probe(client: Client, lane: Lane, feed: Tensors) -> None:
    lane.probing, lane.probe_at = True, math.inf
    client.urgent.append(Job(client, feed, probe=lane))


def refresh_estimates(client: Client, feed: Tensors, now: float) -> None:
    """Time idle lanes on a dummy frame, so that no real frame is risked on a slow device.

    Old estimates are renewed, or one slow run would shun a device for ever.
    """
    for lane in client.lanes:
        if now - lane.measured_at <= max(5, 50 * (lane.service or 0)):
            continue
        unused = lane.service is None or lane.measured_at < max(
            other.measured_at - 1 for other in client.lanes
        )
        if unused and not lane.probing and not lane.set_aside:
            queue_probe(client, lane, blank_like(feed))


def give_up_at(lane: Lane, timeout: float) -> float:
    """When to stop waiting for abandoned calls that leave no room for this lane, if any do."""
    timed = (each for each in lane.device.running if each.paused is None)
    stuck = [(each.abandoned, each.units) for each in timed if each.abandoned]
    if lane.device.units - sum(units for _, units in stuck) >= lane.widths[-1]:
        return math.inf
    return max(since for since, _ in stuck) + max(timeout, TIME_TO_STOP)


def no_device_left(job: Job) -> DeviceError:
    reasons = "; ".join(
        f"{describe(lane)}: {job.failures.get(lane, 'set aside after an earlier failure')}"
        for lane in ([job.only] if job.only else job.client.lanes)
    )
    return DeviceError(f"No device could run the frame. {reasons}.")


def describe(lane: Lane) -> str:
    return labelled(lane.name, lane.simulated)


def blank_like(feed: Tensors) -> Tensors:
    return {name: np.zeros(array.shape, array.dtype) for name, array in feed.items()}
