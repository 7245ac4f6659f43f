"""Runs a converted model as an engine would, on the backend that will be used for it."""

import contextlib
import weakref
from dataclasses import replace
from functools import partial

from onnx import ModelProto

from evo import cache
from evo._util.tensors import Tensors
from evo._util.timing import relative_times
from evo.backends.selection import auto
from evo.models.model import Model, open_model

_TIMING_SECONDS = 2


class BackendModel:
    """A model loaded on a CPU backend. Its compiled code stays in the cache for later engines."""

    def __init__(self, model: Model, format: str, backend: str, threads: int) -> None:
        self._threads = threads
        _, self._runner = auto.load_on_cpu(model, format, backend)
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
        return self.run_on(self._threads, feed)

    def measure_speedup(self, baseline: "BackendModel", feed: Tensors) -> float:
        """Return how many times faster this is than `baseline`, on one thread."""
        calls = {model: partial(model.run_on, 1, feed) for model in (self, baseline)}
        return relative_times(calls, _TIMING_SECONDS)[baseline]

    def run_on(self, threads: int, feed: Tensors) -> Tensors:
        return self._runner.call(feed, threads, float("inf")).run()
