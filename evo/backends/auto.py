"""`backend="auto"`: which backend runs a model on the CPU.

The choice comes from a short paired timing, and is cached, so outputs repeat from run to run.
"""

import json
import math
import os
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import onnxruntime as ort

from evo.backends import registry
from evo.backends.native import store
from evo.errors import DeviceError
from evo.models import cache
from evo.models.model import Model

REWRITES_VARIABLE = "EVO_CPU_REWRITES"
DEFAULT = "onnxruntime"
_MIN_MACS = 5_000_000  # a smaller model takes under a tenth of a millisecond on any backend
_MAX_MACS = 300_000_000_000
_USES_OF_A_WEIGHT = 100  # a guess, for layers that cannot be counted


class Selection(NamedTuple):
    backend: str
    notes: tuple[str, ...] = ()


def select_backend(model: Model, format: str) -> Selection:
    """Raises DeviceError, and caches nothing, if compiling or timing could not be done."""
    if os.environ.get(REWRITES_VARIABLE) == "0":
        return Selection(DEFAULT, (f"Nothing is compiled, because {REWRITES_VARIABLE} is 0.",))
    if model.expected_shapes() is None:
        return Selection(DEFAULT, (store.UNKNOWN_SIZE,))

    def decide(folder: Path) -> None:
        (folder / "selection.json").write_text(json.dumps(_decide(model, format)))

    installed = registry.installed_for("CPU")
    versions = ort.__version__, "openvino" in installed and metadata.version("openvino")
    key = cache.key_of(store.key_for(model, format), installed, versions)
    folder = cache.entry("selection", key, decide, model.lease)
    backend, notes = json.loads((folder / "selection.json").read_bytes())
    return Selection(backend, tuple(notes))


def _decide(model: Model, format: str) -> Selection:
    from evo.backends.auto_timing import run_trial
    from evo.backends.isolation import ChildFailedError, run_isolated

    if reason := _reason_against_trial(model):
        return Selection(DEFAULT, (f"Nothing is compiled, because {reason}.",))
    compiled = store.compile_cached(model, format)
    title = f"Timing backends for {model.path.name}"
    try:
        return run_isolated(title, run_trial, model, format, compiled)
    except ChildFailedError as error:
        raise DeviceError(f"The backends could not be timed: {error}") from None


def _reason_against_trial(model: Model) -> str | None:
    from evo.graph import graphs, onnx_files
    from evo.graph.layers import LayerCounter

    graph = onnx_files.read(model.path)
    layers = LayerCounter(graph).count(model.expected_shapes() or {}).layers
    macs = sum(layer.macs for layer in layers)
    if not all(layer.counted for layer in layers):  # some exports hide their shapes until folded
        macs += _USES_OF_A_WEIGHT * sum(math.prod(x.dims) for x in graph.graph.initializer)
    if macs < _MIN_MACS:
        return "the model is too small to gain"
    if macs > _MAX_MACS:
        return "timing so large a model would take minutes; backend='native' compiles it"
    if any(node.op_type == "Loop" for node in graphs.nodes(graph.graph)):
        return "its Loop might never end in a trial; backend='native' compiles the rest"
    return None
