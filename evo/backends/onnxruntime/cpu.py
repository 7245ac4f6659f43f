"""The backend that runs a model on the CPU with onnxruntime."""

import onnxruntime as ort

from evo._util.tensors import Tensors
from evo.backends.arithmetic import arithmetic_of, precision_on_cpu
from evo.backends.onnxruntime.options import run_options
from evo.backends.onnxruntime.sessions import Sessions, sessions_for
from evo.backends.protocols import Call, Runner
from evo.models.model import Model


class CpuBackend:
    def load(self, model: Model, format: str) -> "CpuRunner":
        return CpuRunner(model, format)


def cpu_backend() -> CpuBackend:
    return CpuBackend()


class CpuRunner(Runner):
    """A model loaded in onnxruntime's CPU sessions."""

    inline = True

    def __init__(self, model: Model, format: str, sessions: Sessions | None = None) -> None:
        self._sessions = sessions or sessions_for(model, arithmetic_of(format))
        self._idle_options: list[ort.RunOptions] = []  # slow to create, so reused
        self.precision = precision_on_cpu(format)
        self.notes = self._sessions.notes

    def prepare(self, units: int, streams: int) -> None:
        self._sessions.prepare(units)

    def call(self, feed: Tensors, units: int, timeout: float) -> "CpuCall":
        return CpuCall(self._sessions, self._idle_options, feed, units)


class CpuCall(Call):
    def __init__(
        self, sessions: Sessions, idle_options: list[ort.RunOptions], feed: Tensors, threads: int
    ) -> None:
        self._sessions = sessions
        self._idle_options = idle_options
        self._feed = feed
        self._threads = threads
        self._options = idle_options.pop() if idle_options else run_options()
        self._stopped = self._ended = False

    # `run` and `stop` each set their own flag before reading the other's. So if they race, at
    # least one sees the other, and options that another frame has reused are never terminated.

    def run(self) -> Tensors:
        outputs = self._sessions.run(self._feed, self._threads, self._options)
        self._ended = True
        if not self._stopped:
            self._idle_options.append(self._options)
        return outputs

    def stop(self) -> None:
        self._stopped = True
        if not self._ended:
            self._options.terminate = True
