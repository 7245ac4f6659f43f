"""Runs a converted model as an engine would, on the backend that will be used for it."""

import statistics
import tempfile
import time
import weakref
from dataclasses import replace
from pathlib import Path

from onnx import ModelProto

from evo._util.tensors import Tensors
from evo.backends import auto, registry
from evo.backends.protocols import Runner
from evo.errors import DeviceError
from evo.models import cache
from evo.models.model import Model, open_model

_TIMING_SECONDS = 2


class Deployed:
    """A model on the CPU. What is compiled for it stays in the cache, for its first engine."""

    def __init__(self, model: Model, format: str, backend: str, threads: int) -> None:
        self._threads = threads
        try:
            if backend == registry.AUTO:
                backend = auto.select_backend(model, format).backend
            self._runner = _load(backend, model, format)
        except DeviceError:
            self._runner = _load(auto.DEFAULT, model, format)
        self.precision, self.is_compiled = self._runner.precision, self._runner.compiled_share > 0.5

    @staticmethod
    def of_graph(
        graph: ModelProto, source: Model, format: str, backend: str, threads: int
    ) -> "Deployed":
        scratch = tempfile.TemporaryDirectory(dir=cache.writable_root(), ignore_cleanup_errors=True)
        (path := Path(scratch.name, source.path.name)).write_bytes(graph.SerializeToString())
        model = replace(open_model(path), image_input=source.image_input)
        deployed = Deployed(model, format, backend, threads)
        weakref.finalize(deployed, scratch.cleanup)
        return deployed

    def __call__(self, feed: Tensors) -> Tensors:
        return self._runner.call(feed, self._threads, float("inf")).run()

    def speed_against(self, other: "Deployed", feed: Tensors) -> float:
        """The median ratio of interleaved pairs on one thread, for about two seconds."""

        def seconds(side: "Deployed") -> float:
            started = time.perf_counter()
            side._runner.call(feed, 1, float("inf")).run()
            return time.perf_counter() - started

        seconds(self), seconds(other)  # a first run allocates
        pairs = min(max(round(_TIMING_SECONDS / (seconds(self) + seconds(other))), 5), 50)
        return statistics.median(seconds(other) / seconds(self) for _ in range(pairs))


def _load(backend: str, model: Model, format: str) -> Runner:
    runner: Runner = registry.module_of(backend).cpu_backend().load(model, format)
    return runner
