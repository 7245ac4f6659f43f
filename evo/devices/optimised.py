"""Graphs that onnxruntime has optimised for this CPU, kept in the cache.

Their weights lie in a file that every InferenceSession maps, so all of them share one copy.
"""

import contextlib
import ctypes
import functools
import json
import platform
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import onnxruntime as ort

from evo.devices.arithmetic import Arithmetic
from evo.devices.ort_options import Level, cpu_session, session_options
from evo.errors import ModelError
from evo.models import cache
from evo.models.model import Model

if TYPE_CHECKING:
    from onnx import ModelProto

REWRITES = "EVO_CPU_REWRITES"
_RECIPE = 4  # raise it when the same model would be optimised differently


@dataclass(frozen=True)
class Optimised:
    path: Path
    too_large: tuple[str, ...]  # the weights beyond FP16's range


def optimised(model: Model, arithmetic: Arithmetic) -> Optimised:
    recipe = vars(arithmetic), _RECIPE
    key = cache.key_of(model.fingerprint, recipe, ort.__version__, _cpu_identity())
    folder = cache.entry("optimised", key, functools.partial(_build, model, arithmetic))
    too_large = json.loads((folder / "too_large.json").read_bytes())
    return Optimised(folder / "model.onnx", tuple(too_large))


def portable(model: Model, arithmetic: Arithmetic) -> Path:
    """The prepared graph in standard operators, for a backend that optimises it by itself."""

    def build(folder: Path) -> None:
        from evo.models import graphs

        graph, _ = prepared(model, arithmetic)
        graphs.name_nodes(graph.graph)
        graphs.save(graph, folder / "model.onnx")

    key = cache.key_of(model.fingerprint, vars(arithmetic), ort.__version__)
    return cache.entry("portable", key, build) / "model.onnx"


def saturates() -> bool:
    """Whether this CPU adds 8-bit products in 16 bits, which full-range weights overflow."""
    machine, flags, *_ = _cpu_identity()
    return machine.lower() in ("x86_64", "amd64") and "vnni" not in flags


def open_session(path: Path, options: ort.SessionOptions, model: Model) -> ort.InferenceSession:
    try:
        return cpu_session(path, options)
    except Exception as error:  # onnxruntime's errors derive from Exception alone
        reason = str(error).replace(str(path), model.path.name)
        raise ModelError(f"onnxruntime cannot load {model.path}: {reason}") from None


def folded(model: Model, least_opset: int = 0) -> "ModelProto":
    """The graph in standard operators, with constants and batch normalisation folded."""
    from evo.models import clean, graphs

    graph = model.graph()
    if clean.opset_of(graph) < least_opset:
        graph = clean.upgrade(graph, least_opset)
    with tempfile.TemporaryDirectory(dir=cache.writable_root()) as scratch:
        graph = graphs.load(_optimise(graph, Path(scratch), Level.ORT_ENABLE_BASIC, model))
    # onnxruntime declares every domain that it knows, which other tools would refuse.
    used = {"", "ai.onnx", *(node.domain for node in graphs.nodes(graph.graph))}
    for unused in [each for each in graph.opset_import if each.domain not in used]:
        graph.opset_import.remove(unused)
    return graph


def prepared(model: Model, arithmetic: Arithmetic) -> tuple["ModelProto", list[str]]:
    """The graph that computes as `arithmetic` says, and the weights beyond FP16's range."""
    from evo.models import fp16, graphs, half

    graph = model.graph()
    if not arithmetic.weights:
        return graph, []
    if half.computes_in_fp16(graph):  # so what it leaves in FP32, it leaves there on purpose
        if arithmetic.activations:
            half.make_rounding_explicit(graph)
        return graph, []
    # A device folds first and rounds afterwards; a variance alone may not fit FP16.
    graph = folded(model)
    if arithmetic.native:
        graphs.name_nodes(graph.graph)
        safe = fp16.convertible_nodes(graph).keys() - fp16.unsafe_nodes(graph, {}).keys()
        return fp16.build(graph, safe), []
    too_large = half.round_weights(graph, arithmetic.activations)
    if arithmetic.activations:
        half.round_activations(graph, arithmetic.spared)
    return graph, too_large


def _build(model: Model, arithmetic: Arithmetic, folder: Path) -> None:
    graph, too_large = prepared(model, arithmetic)
    _optimise(graph, folder, Level.ORT_ENABLE_ALL, model)
    del graph
    (folder / "too_large.json").write_text(json.dumps(too_large))
    _return_freed_memory()


def _optimise(graph: "ModelProto", folder: Path, level: Level, model: Model) -> Path:
    from evo.models import graphs

    options = session_options(1, level)
    options.optimized_model_filepath = str(folder / "model.onnx")
    prefix = "session.optimized_model_external_initializers"
    options.add_session_config_entry(f"{prefix}_file_name", "weights")
    options.add_session_config_entry(f"{prefix}_min_size_in_bytes", "1024")
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        graphs.save(graph, source := Path(scratch, "source.onnx"))
        try:
            open_session(source, options, model)
        except ModelError:
            # Its error does not say whether the model or the disk is at fault.
            open_session(source, session_options(1, level), model)
            raise OSError("onnxruntime could not save the optimised model") from None
    return folder / "model.onnx"


@functools.cache
def _cpu_identity() -> list[str]:
    """The optimised layout of weights depends on the instruction set."""
    with contextlib.suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        for line in lines:
            if line.startswith(("flags", "Features")):
                return [platform.machine(), line]
    return [platform.machine(), platform.processor(), platform.node()]


def _return_freed_memory() -> None:
    """Building leaves several copies of the weights in glibc's free lists."""
    if sys.platform == "linux":
        with contextlib.suppress(AttributeError):  # another C library
            ctypes.CDLL(None).malloc_trim(0)
