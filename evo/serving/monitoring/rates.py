"""Rates and latencies over the last minutes, in bounded memory."""

import threading
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from evo.scheduling.stats import Histogram, Percentiles

INTERVAL_S = 2.0
INTERVALS = 150  # five minutes


class Sample(NamedTuple):
    """One interval. `age` is the seconds since it ended; `latency` is None if it had no frame."""

    age: float
    rate: float
    latency: Percentiles | None


class Rates:
    """Counts frames and their latencies by interval. No other lock is taken under its own."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._lock = threading.Lock()
        self._ended = deque[tuple[float, Percentiles | None]](maxlen=INTERVALS)
        self._started_at = clock()  # of the interval that is under way
        self._frames, self._latencies = 0, Histogram()

    def add(self, latency: float) -> None:
        """Count a frame that has just finished, after this many seconds."""
        with self._lock:
            self._end_intervals()
            self._frames += 1
            self._latencies.add(latency)

    def samples(self) -> list[Sample]:
        """Return the intervals that have ended, oldest first."""
        with self._lock:
            self._end_intervals()
            oldest = self._clock() - self._started_at + (len(self._ended) - 1) * INTERVAL_S
            return [
                Sample(oldest - position * INTERVAL_S, rate, latency)
                for position, (rate, latency) in enumerate(self._ended)
            ]

    def _end_intervals(self) -> None:
        passed = int((self._clock() - self._started_at) / INTERVAL_S)
        if passed:
            latency = self._latencies.percentiles() if self._frames else None
            self._ended.append((self._frames / INTERVAL_S, latency))
            self._ended.extend([(0.0, None)] * min(passed - 1, INTERVALS))
            self._started_at += passed * INTERVAL_S
            self._frames, self._latencies = 0, Histogram()
