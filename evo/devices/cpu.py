"""The CPU, through onnxruntime."""

from evo.devices.arithmetic import arithmetic_of, precision_on_cpu
from evo.devices.ort_options import run_options
from evo.devices.sessions import Sessions, sessions_for
from evo.models.model import Model
from evo.tensors import Tensors


class CpuBackend:
    def load(self, model: Model, format: str) -> "CpuRunner":
        return CpuRunner(model, format)


class CpuRunner:
    inline = True
    self_timed = False
    fallbacks: tuple[str, ...] = ()

    def __init__(self, model: Model, format: str) -> None:
        self._sessions = sessions_for(model, arithmetic_of(format))
        self.precision = precision_on_cpu(format)

    def prepare(self, units: int, streams: int) -> None:
        self._sessions.prepare(units)

    def call(self, feed: Tensors, units: int, timeout: float) -> "CpuCall":
        return CpuCall(self._sessions, feed, units)


class CpuCall:
    modelled: float | None = None

    def __init__(self, sessions: Sessions, feed: Tensors, threads: int) -> None:
        self._sessions = sessions
        self._feed = feed
        self._threads = threads
        self._options = run_options()

    def run(self) -> Tensors:
        return self._sessions.run(self._feed, self._threads, self._options)

    def stop(self) -> None:
        self._options.terminate = True
