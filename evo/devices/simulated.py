"""A device that the machine lacks: the real model, its arithmetic, and its profile's pace."""

import functools
import itertools
import math
import threading
import time

import numpy as np

from evo.devices import cost
from evo.devices.arithmetic import arithmetic_of
from evo.devices.cpu import CpuCall
from evo.devices.profile import Profile
from evo.devices.sessions import sessions_for
from evo.errors import DeviceError, FrameError, warn
from evo.models.layers import LayerCounter, Shape
from evo.models.model import Model
from evo.tensors import Tensors
from evo.text import listing


class SimulatedBackend:
    def __init__(self, profile: Profile) -> None:
        self.profile = profile
        self.frames = itertools.count(1)

    def load(self, model: Model, format: str) -> "SimulatedRunner":
        return SimulatedRunner(self, model, format)


class SimulatedRunner:
    inline = False
    self_timed = True  # a slow host is not the device's fault

    def __init__(self, backend: SimulatedBackend, model: Model, format: str) -> None:
        self.profile = profile = backend.profile
        self._frames = backend.frames
        self.sessions = sessions_for(model, arithmetic_of(format, profile))
        self._watching = format == "FP16"
        if names := self.sessions.too_large:
            self._warn_of_overflow(f"the weights {listing(map(repr, names[:3]), 'and')}")
        counter = LayerCounter(model.graph())

        @functools.lru_cache(maxsize=256)
        def seconds(shapes: tuple[tuple[str, Shape], ...], units: int) -> float:
            return cost.frame_seconds(profile, counter.count(dict(shapes)), format, units)

        self.seconds = seconds

    def prepare(self, units: int) -> None:
        self.sessions.prepare(1)

    def call(self, feed: Tensors, units: int, timeout: float) -> "SimulatedCall":
        return SimulatedCall(self, feed, units, timeout, next(self._frames))

    def watch_for_overflow(self, feed: Tensors, outputs: Tensors) -> None:
        if self._watching and (names := _not_finite(outputs)) and not _not_finite(feed):
            try:
                self._warn_of_overflow(f"the output {listing(map(repr, names), 'and')}")
            except Warning as warning:  # the host makes errors of warnings; the device is sound
                self._watching = True
                raise FrameError(str(warning)) from None

    def _warn_of_overflow(self, where: str) -> None:
        self._watching = False
        warn(
            f"FP16 overflow on the simulated {self.profile.name}: infinity or NaN in {where}. "
            "FP16 holds values up to 65,504; use FP32, or scale the model's values down."
        )


class SimulatedCall:
    def __init__(
        self, runner: SimulatedRunner, feed: Tensors, units: int, timeout: float, number: int
    ) -> None:
        self.modelled: float | None = None
        self._runner = runner
        self._feed = feed
        self._units = units
        self._timeout = timeout
        self._number = number
        self._host = CpuCall(runner.sessions, feed, threads=1)
        self._stopped = threading.Event()

    def run(self) -> Tensors:
        started, profile = time.perf_counter(), self._runner.profile
        if self._number > profile.fail_after:
            raise DeviceError(f"simulated fault after {profile.fail_after} frames (fail_after)")
        outputs = self._host.run()
        shapes = tuple((name, array.shape) for name, array in self._feed.items())
        hung = self._number > profile.hang_after
        self.modelled = math.inf if hung else self._runner.seconds(shapes, self._units)
        self._runner.watch_for_overflow(self._feed, outputs)
        self._stopped.wait(started + min(self.modelled, self._timeout) - time.perf_counter())
        if self.modelled > self._timeout:
            why = "simulated hang (hang_after)" if hung else f"modelled at {self.modelled:.3g} s"
            raise DeviceError(f"{why}, past device_timeout={self._timeout:g}")
        return outputs

    def stop(self) -> None:
        self._stopped.set()
        self._host.stop()


def _not_finite(tensors: Tensors) -> list[str]:
    return [
        name
        for name, value in tensors.items()
        if isinstance(value, np.ndarray) and value.dtype.kind == "f"
        if not np.isfinite(value).all()
    ]
