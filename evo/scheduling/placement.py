"""Chooses one of an engine's requests, and the device for it. The scheduler's lock is held."""

import math
from collections.abc import MutableMapping
from time import perf_counter

from evo.scheduling import dispatch
from evo.scheduling.bindings import Device, DeviceBinding, EngineQueue, Request

Cursors = MutableMapping[tuple[Device, ...], int]
"""Where round-robin goes next, for each list of devices."""

Placement = tuple[Request, DeviceBinding, int]
"""A request, its device and the width of its stream."""


def take(engine: EngineQueue, reserved: set[Device], cursors: Cursors) -> Placement | None:
    """Remove from the engine's queues a request that can start now, and place it.

    If a request has to wait for a device, that device is added to `reserved`. Engines later in
    turn keep off it, or their narrow streams would for ever starve a wide one. At least one of the
    engine's own devices must not be reserved yet.
    """
    bindings = engine.bindings
    if len(bindings) == 1 and not engine.retry_queue:  # the usual case, with nothing to choose
        if width := bindings[0].free_width():
            return engine.queue.popleft(), bindings[0], width
        reserved.add(bindings[0].device)
        return None

    widths = [0 if binding.device in reserved else binding.free_width() for binding in bindings]
    for request in engine.retry_queue if any(widths) else ():
        for binding, width in zip(bindings, widths, strict=True):
            if width and request.may_use(binding):
                engine.retry_queue.remove(request)
                return request, binding, width

    free = [0 if b.set_aside else width for b, width in zip(bindings, widths, strict=True)]
    choice = _choose(engine, free, cursors) if engine.queue else None
    if choice:
        position, index = choice
        request = engine.queue[position]
        del engine.queue[position]
        return request, bindings[index], free[index]

    for index, binding in enumerate(bindings):
        if not widths[index] and binding.device not in reserved and _would_use(engine, index, free):
            reserved.add(binding.device)
    return None


def _would_use(engine: EngineQueue, index: int, free: list[int]) -> bool:
    """Whether the engine would start a frame on this busy device if it were free."""
    binding = engine.bindings[index]
    if binding.set_aside or not engine.waits_for(binding, probes=False):
        return False
    if engine.policy != "earliest-finish" or engine.is_split or engine.retry_queue:
        return True
    choice = _choose(engine, [*free[:index], 1, *free[index + 1 :]], {})
    return choice is not None and choice[1] == index


def _choose(engine: EngineQueue, free: list[int], cursors: Cursors) -> tuple[int, int] | None:
    """Apply the engine's policy. Return a position in its queue and the index of a binding."""
    if len(free) == 1 or engine.is_split or not any(free):
        return (0, 0) if free[0] else None
    if engine.policy == "earliest-finish":
        return _earliest_finish(engine, free)
    rotating = engine.policy == "round-robin"
    index = dispatch.next_free(free, cursors.get(engine.devices, 0) if rotating else 0)
    assert index is not None
    if rotating:
        cursors[engine.devices] = index + 1
    return 0, index


def _earliest_finish(engine: EngineQueue, free: list[int]) -> tuple[int, int] | None:
    times = [
        math.inf if binding.set_aside else binding.service_time or math.inf
        for binding in engine.bindings
    ]
    fastest = times.index(min(times))
    if times[fastest] < math.inf and free[fastest]:  # the usual case, which needs no forecast
        return 0, fastest
    now = perf_counter()
    outlooks = [
        binding.outlook(bool(width), now)
        for binding, width in zip(engine.bindings, free, strict=True)
    ]
    return dispatch.earliest_finish(outlooks, len(engine.queue))
