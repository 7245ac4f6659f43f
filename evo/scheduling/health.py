"""When a device is set aside, probed and taken back. The scheduler's lock is held."""

import logging
import math
from dataclasses import dataclass

import numpy as np

from evo._util.tensors import Tensors
from evo.errors import DeviceError
from evo.scheduling.bindings import DeviceBinding, EngineQueue, Request

FIRST_PROBE_DELAY_S = 1.0
MAX_PROBE_DELAY_S = 30.0
MIN_STOP_TIME_S = 0.5  # a runtime stops only between layers, so a stopped call may linger

log = logging.getLogger("evo")


@dataclass
class FailedCall:
    """Stands in for a call that could not be set up, so that it fails like any other."""

    error: Exception
    modelled: float | None = None
    backend: str = ""

    def run(self) -> Tensors:
        raise self.error

    def stop(self) -> None:
        pass


def record_failure(
    engine: EngineQueue, binding: DeviceBinding, reason: str, feed: Tensors, now: float
) -> bool:
    """Probe a failed device until it answers, and set it aside meanwhile if it has a substitute.

    Return whether it is set aside. One that is not is probed too, since a server that is not ready
    is sent no frame that could show its recovery.
    """
    if not binding.failing:
        binding.failing, binding.probe_delay = True, 0.0
        binding.probe_feed = binding.probe_feed or zeros_like(feed)
    others = [other for other in engine.bindings if other is not binding]
    if not (binding.set_aside or engine.is_split or all(other.set_aside for other in others)):
        binding.set_aside = True
        log.warning("%s failed and is set aside: %s", binding, reason)
    if binding.probe_at == math.inf and not binding.probing:
        doubled = max(2 * binding.probe_delay, FIRST_PROBE_DELAY_S)
        binding.probe_delay = min(doubled, MAX_PROBE_DELAY_S)
        binding.probe_at = now + binding.probe_delay
    return binding.set_aside


def record_answer(binding: DeviceBinding, is_probe: bool) -> None:
    """Count a device as working. Only a probe takes back one that is set aside."""
    if binding.set_aside:
        if not is_probe:
            return
        log.warning("%s answered a probe and is back in use", binding)
    binding.failing, binding.set_aside, binding.probe_at = False, False, math.inf


def probe_if_due(engine: EngineQueue, binding: DeviceBinding, now: float) -> bool:
    """Queue a failing device's probe, and return True, if it is time and no frame will test it."""
    if binding.probe_at > now:
        return False
    if engine.live and not binding.set_aside:
        binding.probe_at = now + binding.probe_delay
        return False
    _queue_probe(engine, binding, binding.probe_feed)
    return True


def _queue_probe(engine: EngineQueue, binding: DeviceBinding, feed: Tensors) -> None:
    """Queue a dummy frame that only this device may run."""
    probe = Request(engine)
    probe.feed, probe.pinned, probe.is_probe = feed, binding, True
    binding.probing, binding.probe_at = True, math.inf
    engine.retry_queue.append(probe)


def refresh_estimates(engine: EngineQueue, feed: Tensors, now: float) -> None:
    """Time idle devices on a dummy frame, so that no real frame is risked on a slow one.

    Old estimates are renewed, or one slow run would keep a device out of use for ever.
    """
    for binding in engine.bindings:
        if now - binding.measured_at <= max(5, 50 * (binding.service_time or 0)):
            continue
        newest = max(other.measured_at for other in engine.bindings)
        is_unused = binding.service_time is None or binding.measured_at < newest - 1
        if is_unused and not binding.probing and not binding.set_aside:
            _queue_probe(engine, binding, zeros_like(feed))


def give_up_at(binding: DeviceBinding, timeout: float) -> float:
    """Return when to stop waiting for abandoned calls, if they leave no room for a stream."""
    stuck = [
        (attempt.abandoned_at, attempt.units)
        for attempt in binding.device.running
        if attempt.abandoned_at and attempt.units and attempt.paused_at is None
    ]
    if binding.device.units - sum(units for _, units in stuck) >= binding.widths[-1]:
        return math.inf
    return max(since for since, _ in stuck) + max(timeout, MIN_STOP_TIME_S)


def no_device_left(request: Request) -> DeviceError:
    """Return the error that says why each device could not run a request."""
    reasons = "; ".join(
        f"{binding}: {request.failures.get(binding, 'set aside after an earlier failure')}"
        for binding in ([request.pinned] if request.pinned else request.engine.bindings)
    )
    return DeviceError(f"No device could run the frame. {reasons}.")


def zeros_like(feed: Tensors) -> Tensors:
    """Return a dummy frame of the same kind. Its arrays take no memory until they are read."""
    return type(feed)({name: np.zeros(array.shape, array.dtype) for name, array in feed.items()})
