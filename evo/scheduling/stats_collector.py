"""The observer behind `Engine.stats`.

Its lock is re-entrant, and no other is taken under it, so a signal handler can read the stats.
"""

import threading
from collections import Counter
from collections.abc import Sequence
from time import perf_counter

from evo.scheduling.bindings import Attempt, DeviceBinding
from evo.scheduling.observer import Observer
from evo.scheduling.reentrancy import holds_lock
from evo.scheduling.request import Request
from evo.scheduling.stats import DeviceStats, Histogram, Stats


class _DeviceCounters:
    def __init__(self) -> None:
        self.frames = 0
        self.errors = 0
        self.busy_seconds = 0.0  # of the whole device
        self.waiting, self.work, self.modelled = Histogram(), Histogram(), Histogram()


class StatsCollector(Observer):
    """Counts one engine's frames and its use of each device."""

    def __init__(self, bindings: Sequence[DeviceBinding]) -> None:
        self._lock = threading.RLock()
        self._devices = {binding: _DeviceCounters() for binding in bindings}
        self._pending: set[Request] = set()
        self._finished = Counter[str | None]()
        self._opened_at = perf_counter()
        self._closed_at: float | None = None

    def request_admitted(self, request: Request) -> None:
        self._pending.add(request)

    @holds_lock
    def request_finished(self, request: Request) -> None:
        with self._lock:
            if request in self._pending:  # after Ctrl-C, a request may be finished twice
                self._pending.remove(request)
                self._finished[request.status] += 1

    def call_ended(self, attempt: Attempt, now: float) -> None:
        counters = self._devices[attempt.binding]
        with self._lock:
            counters.busy_seconds += _busy_seconds(attempt, now)
            if attempt.succeeded and attempt.called_at and not attempt.request.is_probe:
                counters.frames += 1
                counters.waiting.add(attempt.called_at - attempt.request.queued_at)
                counters.work.add(now - attempt.called_at)
                if attempt.call.modelled is not None:
                    counters.modelled.add(attempt.call.modelled)

    def device_failed(self, binding: DeviceBinding) -> None:
        self._devices[binding].errors += 1

    def stop_clock(self) -> None:
        """Leave the time from now on out of the utilisation."""
        self._closed_at = perf_counter()

    @holds_lock
    def snapshot(self) -> Stats:
        with self._lock:
            now = self._closed_at or perf_counter()
            devices = {binding.name: self._device_stats(binding, now) for binding in self._devices}
            totals = [self._finished[status] for status in ("completed", "failed", "cancelled")]
            return Stats(totals[0], totals[1], totals[2], len(self._pending), devices)

    def _device_stats(self, binding: DeviceBinding, now: float) -> DeviceStats:
        counters = self._devices[binding]
        busy_seconds = counters.busy_seconds + sum(
            _busy_seconds(attempt, now)
            for attempt in list(binding.device.running)
            if attempt.binding is binding
        )
        return DeviceStats(
            binding.simulated,
            binding.set_aside,
            counters.frames,
            counters.errors,
            min(1.0, busy_seconds / (now - self._opened_at)),
            counters.waiting.percentiles(),
            counters.work.percentiles(),
            counters.modelled.percentiles() if binding.simulated else None,
        )


def _busy_seconds(attempt: Attempt, now: float) -> float:
    """Return the attempt's time so far, weighted by its share of the device."""
    return max(0.0, now - attempt.started) * min(1.0, attempt.units / attempt.binding.device.units)
