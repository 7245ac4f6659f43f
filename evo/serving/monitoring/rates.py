"""Rates and latencies over the last minutes, in bounded memory."""

import statistics
import threading
import time
from collections import deque
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

from evo.scheduling.stats import Histogram

INTERVAL_S = 2.0
INTERVALS = 150  # five minutes
_BUSY_INTERVALS = 4  # the last that had frames, over which the figures are taken
_LONGEST_GAP_S = 60.0  # between frames that still count as one flow


class Sample(NamedTuple):
    """Frames a second and their median latency, as an interval ended. An idle one has 0 and None.

    A lone frame has a latency, and no rate to speak of.
    """

    rate: float
    latency: float | None


class _Busy(NamedTuple):
    frames: int
    last_frame_at: float
    latency: float


class Rates:
    """Measures a flow of frames. No other lock is taken under its own.

    The rate goes by the time between frames, and not by the frames in an interval, so one frame
    every five seconds gives a steady 0.2.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._lock = threading.Lock()
        self._samples = deque[Sample](maxlen=INTERVALS)
        self._busy = deque[_Busy](maxlen=_BUSY_INTERVALS)
        self._started_at = clock()  # of the interval that is under way
        self._frames, self._latencies, self._last_frame_at = 0, Histogram(), 0.0

    def add(self, latency: float) -> None:
        """Count a frame that has just finished, after this many seconds."""
        with self._lock:
            self._end_intervals()
            self._frames, self._last_frame_at = self._frames + 1, self._clock()
            self._latencies.add(latency)

    def samples(self) -> list[Sample]:
        """Return a sample for each interval that has ended, oldest first."""
        with self._lock:
            self._end_intervals()
            return list(self._samples)

    def latest(self) -> Sample:
        return next(reversed(self.samples()), Sample(0.0, None))

    def _end_intervals(self) -> None:
        passed = int((self._clock() - self._started_at) / INTERVAL_S)
        if passed and self._frames:
            if self._busy and self._last_frame_at - self._busy[-1].last_frame_at > _LONGEST_GAP_S:
                self._busy.clear()
            median = self._latencies.percentiles().p50
            self._busy.append(_Busy(self._frames, self._last_frame_at, median))
            self._frames, self._latencies = 0, Histogram()
        for number in range(max(passed - INTERVALS, 0), passed):
            self._samples.append(self._sample_at(self._started_at + (number + 1) * INTERVAL_S))
        self._started_at += passed * INTERVAL_S

    def _sample_at(self, now: float) -> Sample:
        times = [busy.last_frame_at for busy in self._busy]
        longest_gap = max((b - a for a, b in pairwise(times)), default=_LONGEST_GAP_S)
        patience = min(2 * max(longest_gap, INTERVAL_S), _LONGEST_GAP_S)
        if not times or now - times[-1] > patience:
            return Sample(0.0, None)
        first, *others = self._busy
        latency = statistics.median(busy.latency for busy in self._busy)
        if others:
            seconds = max(times[-1] - times[0], INTERVAL_S)
            return Sample(sum(busy.frames for busy in others) / seconds, latency)
        is_fresh = now - times[0] <= INTERVAL_S and first.frames > 1
        return Sample(first.frames / INTERVAL_S if is_fresh else 0.0, latency)
