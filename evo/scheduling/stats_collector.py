"""The observer behind `Engine.stats`.

Its lock is re-entrant, and no other is taken under it, so a signal handler can read the stats.
"""

import threading
from collections import Counter
from collections.abc import Sequence
from time import perf_counter

from evo.scheduling.bindings import Attempt, DeviceBinding, Observer, Request
from evo.scheduling.reentrancy import holds_lock
from evo.scheduling.stats import DeviceStats, Histogram, Stats

_BATCH = 128


class _DeviceCounters:
    """One device's totals. Calls are added in batches, which is far cheaper than one by one."""

    def __init__(self) -> None:
        self.frames = 0
        self.errors = 0
        self.busy_seconds = 0.0  # of the whole device
        self.waiting, self.work, self.modelled = Histogram(), Histogram(), Histogram()
        self.backends = Counter[str]()
        self.recent: list[tuple[float, float, float | None, str]] = []  # for each of those four

    def add_recent(self) -> None:
        recent, self.recent = self.recent, []
        if recent:
            waiting, work, modelled, backends = zip(*recent, strict=True)
            self.frames += len(recent)
            self.backends.update(backends)
            self.waiting.extend(waiting)
            self.work.extend(work)
            self.modelled.extend([seconds for seconds in modelled if seconds is not None])


class StatsCollector(Observer):
    """Counts one engine's frames and its use of each device."""

    def __init__(self, bindings: Sequence[DeviceBinding]) -> None:
        self._lock = threading.RLock()
        self._devices = {binding: _DeviceCounters() for binding in bindings}
        self._pending: set[Request] = set()
        self._finished: dict[str | None, int] = {"completed": 0, "failed": 0, "cancelled": 0}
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
        counters, request = self._devices[attempt.binding], attempt.request
        counters.busy_seconds += (now - attempt.started) * attempt.share
        if attempt.succeeded and attempt.called_at and not request.is_probe:
            waited, worked = attempt.called_at - request.queued_at, now - attempt.called_at
            with self._lock:
                counters.recent.append((waited, worked, attempt.call.modelled, attempt.backend))
                if len(counters.recent) >= _BATCH:
                    counters.add_recent()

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
            completed, failed, cancelled = self._finished.values()
            return Stats(completed, failed, cancelled, len(self._pending), devices)

    def _device_stats(self, binding: DeviceBinding, now: float) -> DeviceStats:
        counters = self._devices[binding]
        counters.add_recent()
        busy_seconds = counters.busy_seconds + sum(
            max(0.0, now - attempt.started) * attempt.share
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
            dict(counters.backends.most_common()),
        )
