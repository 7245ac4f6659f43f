"""Runs a converted model as an engine would, on the backend that will be used for it."""

import contextlib
import statistics
import time
import weakref
from dataclasses import replace

from onnx import ModelProto

from evo import cache
from evo._util.tensors import Tensors
from evo.backends import registry
from evo.backends.protocols import Runner
from evo.backends.selection import auto
from evo.errors import DeviceError
from evo.models.model import Model, open_model

_TIMING_SECONDS = 2
_MIN_PAIRS = 5
_MAX_PAIRS = 50


class BackendModel:
    """A model loaded on a CPU backend. Its compiled code stays in the cache for later engines."""

    def __init__(self, model: Model, format: str, backend: str, threads: int) -> None:
        self._threads = threads
        try:
            if backend == registry.AUTO:
                backend = auto.select_backend(model, format).backend
            self._runner = _load(backend, model, format)
        except DeviceError:
            self._runner = _load(auto.DEFAULT, model, format)
        self.precision = self._runner.precision
        self.is_compiled = self._runner.compiled_share > 0.5

    @staticmethod
    def from_graph(
        graph: ModelProto, source: Model, format: str, backend: str, threads: int
    ) -> "BackendModel":
        """Load an in-memory graph through a temporary file, which lives as long as the result."""
        scratch = contextlib.ExitStack()
        path = scratch.enter_context(cache.scratch_folder()) / source.path.name
        path.write_bytes(graph.SerializeToString())
        model = replace(open_model(path), image_input=source.image_input)
        loaded = BackendModel(model, format, backend, threads)
        weakref.finalize(loaded, scratch.close)
        return loaded

    def __call__(self, feed: Tensors) -> Tensors:
        return self._runner.call(feed, self._threads, float("inf")).run()

    def time_one_run(self, feed: Tensors) -> float:
        """Return the seconds that one run takes on one thread."""
        started = time.perf_counter()
        self._runner.call(feed, 1, float("inf")).run()
        return time.perf_counter() - started

    def measure_speedup(self, baseline: "BackendModel", feed: Tensors) -> float:
        """Return how many times faster this is than `baseline`: the median of interleaved pairs."""
        for model in self, baseline:
            model.time_one_run(feed)  # a warm-up, since the first run allocates
        pair_seconds = self.time_one_run(feed) + baseline.time_one_run(feed)
        pairs = min(max(round(_TIMING_SECONDS / pair_seconds), _MIN_PAIRS), _MAX_PAIRS)
        ratios = [baseline.time_one_run(feed) / self.time_one_run(feed) for _ in range(pairs)]
        return statistics.median(ratios)


def _load(backend: str, model: Model, format: str) -> Runner:
    runner: Runner = registry.module_of(backend).cpu_backend().load(model, format)
    return runner
