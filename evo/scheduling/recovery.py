"""What becomes of requests when a device fails or hangs, an engine closes, or Ctrl-C strikes.

The scheduler's lock is held throughout.
"""

import logging
import math
from time import perf_counter

from evo._util.options import as_given
from evo._util.tensors import Tensors
from evo.scheduling import health
from evo.scheduling.bindings import Attempt, DeviceBinding, EngineQueue, Request
from evo.scheduling.state import CHECKS_PER_TIMEOUT, SchedulerState, cancellation

log = logging.getLogger("evo")


def check_deadlines(state: SchedulerState) -> float:
    """Act on every deadline that has passed, and return when to look again."""
    now = perf_counter()
    lateness, state.alarm = now - state.alarm, -math.inf
    if 0 < lateness < math.inf:
        _extend_deadlines(state, lateness, now)
    for engine in state.engines:
        _time_out(state, engine, now)
    due = [
        _check_binding(state, engine, binding, now)
        for engine in state.engines
        for binding in engine.bindings
    ]
    state.alarm = min(due, default=math.inf)
    state.advance()
    return state.alarm


def fail(state: SchedulerState, attempt: Attempt, reason: str, now: float) -> None:
    """Blame the device for an attempt, and send the request elsewhere."""
    if attempt.batch_size > 1:
        _retry_alone(state, attempt, reason, now)
        return
    request, binding = attempt.request, attempt.binding
    engine, feed = request.engine, request.feed
    request.failures[binding] = reason
    if request.is_probe or engine.cancelling:
        state.end(request, health.no_device_left(request))
    else:
        state.retry(request)
    if not (request.is_probe and binding.failing):
        engine.observer.device_failed(binding)
    if not health.record_failure(engine, binding, reason, feed, now):
        # earliest-finish gives no frame to a device that has no estimate.
        binding.measure(now - attempt.started, now, reset=True)
    state.wake_by(now)
    state.end_stranded(engine)


def report_outage(
    state: SchedulerState, engine: EngineQueue, binding: DeviceBinding, reason: str, feed: Tensors
) -> None:
    """Record that a device is down before any frame has gone to it."""
    health.record_failure(engine, binding, reason, feed, perf_counter())
    state.wake_by(binding.probe_at)


def resume(state: SchedulerState, attempt: Attempt, now: float) -> None:
    """Move an attempt's deadline on by the time that it has spent preparing."""
    if attempt.paused_at is None or attempt.called_at is None:  # Ctrl-C struck before the pause
        return
    seconds, attempt.paused_at = now - attempt.paused_at, None
    attempt.called_at += seconds
    attempt.deadline += seconds
    if attempt.abandoned_at:  # only now can it begin to stop
        attempt.abandoned_at = now
    state.wake_by(now)


def cancel(state: SchedulerState, engine: EngineQueue, running: bool) -> None:
    """Cancel the requests that no device has started, and with `running` the others too."""
    engine.cancelling = True
    engine.cancelling_all |= running
    state.end_queued(engine, lambda request: cancellation() if engine.cancels(request) else None)
    for attempt in engine.attempts():
        if running and not attempt.abandoned_at:
            _abandon(state, attempt)
            state.end(attempt.request, cancellation())
    state.advance()


def remove_cancelled(state: SchedulerState, engine: EngineQueue) -> None:
    """End the queued requests whose futures have been cancelled."""
    state.end_queued(engine, lambda request: cancellation() if request.cancelled else None)
    state.advance()


def withdraw(state: SchedulerState, request: Request, error: BaseException) -> None:
    """End a request whose thread has been thrown off course, and will make no call for it."""
    engine = request.engine
    for attempt in engine.attempts():
        if attempt.request is request and attempt.inline:
            state.release(attempt, perf_counter())
        elif attempt.request is request:
            _abandon(state, attempt)
    state.end_queued(engine, lambda queued: error if queued is request else None)
    if request in engine.live or request.is_probe:
        state.end(request, error)
    repair(state)


def repair(state: SchedulerState) -> None:
    """Queue again whatever an exception made a thread drop, as it moved anyone's request."""
    for engine in state.engines:
        placed = {*engine.queue, *engine.retry_queue}
        for attempt in engine.attempts():
            if attempt.called_at is None and not attempt.request.is_probe:  # perhaps never spawned
                _abandon(state, attempt)
                state.release(attempt, attempt.started)
            elif not attempt.abandoned_at:
                placed.add(attempt.request)
        engine.retry_queue += [request for request in engine.live if request not in placed]
        state.end_stranded(engine)
    state.advance()


def _retry_alone(state: SchedulerState, attempt: Attempt, reason: str, now: float) -> None:
    """Queue a request of a failed batch again, and blame nothing.

    One frame may be at fault, or the device, or the batch's size. Single calls will tell which.
    """
    request, binding = attempt.request, attempt.binding
    request.runs_alone = True
    state.retry(request)
    if not binding.has_failed_a_batch:
        binding.has_failed_a_batch = True
        message = "A batch of %d frames failed on %s, so each is tried alone: %s"
        log.warning(message, attempt.batch_size, binding, reason)
    state.wake_by(now)
    state.end_stranded(request.engine)


def _extend_deadlines(state: SchedulerState, lateness: float, now: float) -> None:
    """Leave out of every timeout the time by which the watchdog has overslept.

    The process was not running then: it was suspended, or starved. No device is to blame.
    """
    for device in state.devices:
        for attempt in device.running:
            if attempt.paused_at is None:
                attempt.deadline += min(lateness, now - attempt.started)
            if attempt.abandoned_at:
                attempt.abandoned_at = min(attempt.abandoned_at + lateness, now)


def _time_out(state: SchedulerState, engine: EngineQueue, now: float) -> None:
    for attempt in engine.attempts():
        if attempt.deadline <= now and attempt.paused_at is None and not attempt.abandoned_at:
            _abandon(state, attempt)
            limit = f"{as_given('device_timeout')}={engine.timeout:g}"
            fail(state, attempt, f"no answer within {limit}", now)


def _check_binding(
    state: SchedulerState, engine: EngineQueue, binding: DeviceBinding, now: float
) -> float:
    """Probe the device if that is due, and return when it next needs a look."""
    if health.probe_if_due(engine, binding, now):
        state.update_ready(engine)
    next_check = now + engine.timeout / CHECKS_PER_TIMEOUT
    checks = [
        min(attempt.deadline, next_check)
        for attempt in binding.device.running
        if attempt.binding is binding and attempt.deadline < math.inf
        if attempt.paused_at is None and not attempt.abandoned_at
    ]
    return min(_check_stuck_calls(state, engine, binding, now), binding.probe_at, *checks)


def _check_stuck_calls(
    state: SchedulerState, engine: EngineQueue, binding: DeviceBinding, now: float
) -> float:
    """Stop requests from waiting for ever behind a call that could not be stopped."""
    if binding.set_aside or not state.abandoned:
        return math.inf
    requests = [request for request in (*engine.retry_queue, *engine.queue) if not request.is_probe]
    limit = health.give_up_at(binding, engine.timeout) if requests else math.inf
    if limit > now:
        return limit
    reason = "stuck in an earlier call that cannot be stopped"
    if not health.record_failure(engine, binding, reason, requests[0].feed, now):
        for request in requests:
            request.failures[binding] = reason
    state.end_stranded(engine)
    return math.inf


def _abandon(state: SchedulerState, attempt: Attempt) -> None:
    """Ask a call to stop, and ignore its answer. It keeps its stream until it returns."""
    attempt.abandoned_at = perf_counter()
    state.abandoned.add(attempt)
    state.wake_by(attempt.abandoned_at)
    try:
        attempt.call.stop()
    except Exception:
        log.exception("A call on %s could not be stopped", attempt.binding)
