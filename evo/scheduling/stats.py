"""What an engine's devices have done, in memory that does not grow with the frames."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from evo._util.text import labelled, table

_STEP = math.log(1.02)
_SHORTEST = 1e-7


@dataclass(frozen=True)
class Percentiles:
    """Percentiles of a duration, in seconds, to within 1%. All are 0 before the first frame."""

    p50: float
    p95: float
    p99: float

    def __str__(self) -> str:
        return "/".join(
            f"{ms:.0f}" if ms >= 100 else f"{ms:.1f}" if ms >= 1 else f"{ms:.2f}"
            for ms in (self.p50 * 1e3, self.p95 * 1e3, self.p99 * 1e3)
        )


class Histogram:
    """Counts durations in buckets that are each 2% wider than the last: 1,400 reach to a day."""

    def __init__(self) -> None:
        self._counts = Counter[int]()

    def add(self, seconds: float) -> None:
        self._counts[round(math.log(seconds + _SHORTEST) / _STEP)] += 1

    def extend(self, durations: Sequence[float]) -> None:
        buckets = np.rint(np.log(np.add(durations, _SHORTEST)) / _STEP)
        self._counts.update(buckets.astype(int).tolist())

    def percentiles(self) -> Percentiles:
        return Percentiles(*(self._quantile(share) for share in (0.50, 0.95, 0.99)))

    def _quantile(self, share: float) -> float:
        left = share * self._counts.total()
        for bucket, count in sorted(self._counts.items()):
            left -= count
            if left <= 0:
                return math.exp(bucket * _STEP)
        return 0.0


@dataclass(frozen=True)
class DeviceStats:
    """One engine's use of one device. `work` is measured; `modelled` is a profile's prediction."""

    simulated: bool
    set_aside: bool
    frames: int
    errors: int  # the device's failures; a bad frame is not one
    utilisation: float  # the share of the device that this engine has kept busy since it opened
    waiting: Percentiles
    work: Percentiles
    modelled: Percentiles | None
    backends: Mapping[str, int]  # how many of its frames each one ran


@dataclass(frozen=True)
class Stats:
    """An engine's counts so far. Each accepted frame is in exactly one of the four totals."""

    completed: int
    failed: int
    cancelled: int
    pending: int
    devices: Mapping[str, DeviceStats]

    def __str__(self) -> str:
        header = (
            "device",
            "frames",
            "errors",
            "busy",
            "waiting",
            "work",
            "modelled",
            "frames by backend",
        )
        rows = [
            (
                labelled(name, device.simulated) + " (set aside)" * device.set_aside,
                device.frames,
                device.errors,
                f"{device.utilisation:.0%}",
                *(
                    times if times and device.frames else "-"
                    for times in (device.waiting, device.work, device.modelled)
                ),
                ", ".join(f"{name} {count}" for name, count in device.backends.items()) or "-",
            )
            for name, device in self.devices.items()
        ]
        return (
            f"{table(header, rows)}\n{self.completed} completed, {self.failed} failed, "
            f"{self.cancelled} cancelled, {self.pending} pending. Times are p50/p95/p99 in ms."
        )
