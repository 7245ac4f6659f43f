"""Chooses the CPU's backend for `backend="auto"`.

The choice comes from a short paired timing, and is cached, so outputs repeat from run to run.
"""

import json
import math
import os
from pathlib import Path
from typing import NamedTuple

from evo import cache
from evo.backends import registry
from evo.backends.native import store
from evo.models.model import Model

REWRITES_VARIABLE = "EVO_CPU_REWRITES"
DEFAULT = "onnxruntime"
_MIN_MACS = 5_000_000  # a smaller model takes under a tenth of a millisecond on any backend
_MAX_MACS = 300_000_000_000
_MACS_PER_WEIGHT = 100  # a guess, for layers that cannot be counted


class Selection(NamedTuple):
    """The chosen backend, with sentences for the user that explain the choice."""

    backend: str
    notes: tuple[str, ...] = ()


def select_backend(model: Model, format: str) -> Selection:
    """Return the fastest CPU backend for a model, timing them unless the choice is cached.

    Raises DeviceError, and caches nothing, if the child that compiles or times them fails.
    """
    if os.environ.get(REWRITES_VARIABLE) == "0":
        return Selection(DEFAULT, (f"Nothing is compiled, because {REWRITES_VARIABLE} is 0.",))
    if model.expected_shapes() is None:
        return Selection(DEFAULT, (store.UNKNOWN_SIZE,))

    def write_selection(folder: Path) -> None:
        (folder / "selection.json").write_text(json.dumps(_select(model, format)))

    installed = registry.installed_for("CPU")
    versions = [registry.package_version(name) for name in installed]
    key = cache.key_of(store.key_for(model, format), installed, versions)
    folder = cache.entry("selection", key, write_selection, model.lease)
    backend, notes = json.loads((folder / "selection.json").read_bytes())
    return Selection(backend, tuple(notes))


def _select(model: Model, format: str) -> Selection:
    """Compile the model and time the backends in a child process, if that is worth doing."""
    from evo.backends.isolation import run_isolated
    from evo.backends.selection.auto_timing import time_backends

    reason = _reason_to_skip_timing(model)
    if reason:
        return Selection(DEFAULT, (f"Nothing is compiled, because {reason}.",))
    compiled = store.compile_cached(model, format)
    title = f"Timing backends for {model.path.name}"
    return run_isolated(title, time_backends, model, format, compiled)


def _reason_to_skip_timing(model: Model) -> str | None:
    """Say why the backends should not be timed on this model, or return None if they should."""
    from evo.graph import graphs, onnx_files
    from evo.graph.layers import LayerCounter

    graph = onnx_files.read(model.path)
    layers = LayerCounter(graph).count(model.expected_shapes() or {}).layers
    macs = sum(layer.macs for layer in layers)
    if not all(layer.counted for layer in layers):  # some exports hide their shapes until folded
        weights = sum(math.prod(tensor.dims) for tensor in graph.graph.initializer)
        macs += _MACS_PER_WEIGHT * weights
    if macs < _MIN_MACS:
        return "the model is too small to gain"
    if macs > _MAX_MACS:
        return "timing so large a model would take minutes; backend='native' compiles it"
    if any(node.op_type == "Loop" for node in graphs.nodes(graph.graph)):
        return "its Loop might never end in a trial; backend='native' compiles the rest"
    return None
