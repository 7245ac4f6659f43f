"""Simulates a device that the machine lacks.

The real model runs on the host with the device's rounding, and each frame is then held until the
time that the device's profile predicts.
"""

import copy
import functools
import itertools
import math
import threading
import time

from evo._util.options import as_given
from evo._util.tensors import Tensors
from evo._util.text import listing
from evo.backends.arithmetic import arithmetic_of
from evo.backends.onnxruntime.options import run_options
from evo.backends.onnxruntime.sessions import Sessions, sessions_for
from evo.backends.overflow import OverflowMonitor
from evo.backends.protocols import Call, Runner
from evo.backends.simulated.cost import CostModel
from evo.backends.simulated.profile import Profile
from evo.errors import DeviceError
from evo.graph.layers import Shape
from evo.models.model import Model
from evo.models.pieces import store_pieces


class SimulatedBackend:
    """One simulated device. `host` is the CPU's profile, for the operators that it lacks."""

    def __init__(self, profile: Profile, host: Profile) -> None:
        self.profile = profile
        self.host = host
        self.frame_counter = itertools.count()

    def load(self, model: Model, format: str) -> "SimulatedRunner":
        return SimulatedRunner(self, model, format)


class SimulatedRunner(Runner):
    """A model in pieces: those that the device runs, and those that it leaves to the CPU."""

    self_timed = True  # a slow host is not the device's fault

    def __init__(self, backend: SimulatedBackend, model: Model, format: str) -> None:
        self.profile = profile = backend.profile
        self._backend, self._format = backend, format
        self.is_batched = False  # whether each row of a feed is a frame
        costs = CostModel(model.load_graph(), profile, backend.host, format)
        self.precision, self.fallbacks = format, costs.fallbacks
        self.outputs = [spec.name for spec in model.outputs]
        self.pieces = self._load_pieces(model, costs)
        notes = (note for _, sessions in self.pieces for note in sessions.notes)
        self.notes = tuple(dict.fromkeys(notes))
        self.overflow = OverflowMonitor(f"the simulated {profile.name}", format)
        names = [name for _, sessions in self.pieces for name in sessions.too_large]
        if names:
            self.overflow.report(f"the weights {listing(map(repr, names[:3]), 'and')}")

        @functools.lru_cache(maxsize=256)
        def predict_seconds(shapes: tuple[tuple[str, Shape], ...], units: int, batch: int) -> float:
            return costs.frame(dict(shapes), units, batch).seconds

        self.predict_seconds = predict_seconds

    def for_batches(self, form: Model) -> "SimulatedRunner":
        """Return a runner for stacked frames, given the form of the model that takes them.

        Its times are still predicted from this runner's graph, as `evo plan` predicts them.
        """
        runner = copy.copy(self)
        costs = CostModel(form.load_graph(), self.profile, self._backend.host, self._format)
        runner.pieces, runner.is_batched = self._load_pieces(form, costs), True
        return runner

    def prepare(self, units: int, streams: int) -> None:
        for _, sessions in self.pieces:
            sessions.prepare(1)

    def call(self, feed: Tensors, units: int, timeout: float) -> "SimulatedCall":
        frames = len(next(iter(feed.values()))) if self.is_batched else 1
        numbers = list(itertools.islice(self._backend.frame_counter, frames))
        return SimulatedCall(self, feed, units, timeout, numbers)

    def _load_pieces(self, model: Model, costs: CostModel) -> list[tuple[Model, Sessions]]:
        on_device, on_cpu = arithmetic_of(self._format, self.profile), arithmetic_of(self._format)
        return [
            (part, sessions_for(part, on_cpu if piece.apart else on_device))
            for piece, part in zip(costs.pieces, store_pieces(model, costs.pieces), strict=True)
        ]


class SimulatedCall(Call):
    """One call on a simulated device. The `numbers` of its frames schedule injected faults."""

    def __init__(
        self, runner: SimulatedRunner, feed: Tensors, units: int, timeout: float, numbers: list[int]
    ) -> None:
        self._runner = runner
        self._feed = feed
        self._units = units
        self._timeout = timeout
        self._numbers = numbers
        self._options = run_options()
        self._stopped = threading.Event()

    def run(self) -> Tensors:
        started = time.perf_counter()
        profile = self._runner.profile
        fault = next(filter(None, map(profile.fault, self._numbers)), None)
        if fault == "fail":
            raise DeviceError(f"simulated fault after {profile.fail_after} frames (fail_after)")
        outputs = self._compute()
        hung = fault == "hang"
        self.modelled = math.inf if hung else self._predict_seconds()
        self._runner.overflow.check(self._feed, outputs)
        self._stopped.wait(started + min(self.modelled, self._timeout) - time.perf_counter())
        if self.modelled > self._timeout:
            why = "simulated hang (hang_after)" if hung else f"modelled at {self.modelled:.3g} s"
            raise DeviceError(f"{why}, past {as_given('device_timeout')}={self._timeout:g}")
        return outputs

    def stop(self) -> None:
        self._stopped.set()
        self._options.terminate = True

    def _predict_seconds(self) -> float:
        shapes = tuple(
            (name, (1, *value.shape[1:]) if self._runner.is_batched else value.shape)
            for name, value in self._feed.items()
            if hasattr(value, "shape")
        )
        return self._runner.predict_seconds(shapes, self._units, len(self._numbers))

    def _compute(self) -> Tensors:
        """Run the model's pieces in order on the host."""
        tensors = dict(self._feed)
        for part, sessions in self._runner.pieces:
            feed = {spec.name: tensors[spec.name] for spec in part.inputs}
            tensors |= sessions.run(feed, 1, self._options)
        return {name: tensors[name] for name in self._runner.outputs}
