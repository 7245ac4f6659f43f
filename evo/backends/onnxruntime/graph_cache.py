"""Has onnxruntime optimise graphs for this CPU, and keeps them in the cache.

Their weights lie in a file that every InferenceSession maps, so all of them share one copy.
A graph that cannot be optimised, saved and loaded again is kept as it is instead.
"""

import contextlib
import ctypes
import json
import re
import shutil
import sys
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import onnxruntime as ort

from evo import cache
from evo.backends.arithmetic import Arithmetic
from evo.backends.failures import device_error, is_resource_failure
from evo.backends.host_cpu import cpu_identity, saturates_8_bit
from evo.backends.onnxruntime.options import Level, cpu_session, session_options
from evo.errors import DeviceError, ModelError
from evo.models.model import Model

if TYPE_CHECKING:
    from onnx import ModelProto


@dataclass(frozen=True)
class OptimisedGraph:
    """A cached graph, and the settings to open it with.

    If optimising failed, it is the source graph, and `notes` say why.
    """

    path: Path
    too_large: tuple[str, ...] = ()  # the weights beyond FP16's range
    notes: tuple[str, ...] = ()
    level: int = int(Level.ORT_DISABLE_ALL)  # the optimisation that is left to each session
    exact_8_bit: bool = True

    def options(self, threads: int) -> ort.SessionOptions:
        return session_options(threads, Level(self.level), self.exact_8_bit)


class _PreparedGraph(NamedTuple):
    graph: "ModelProto"
    too_large: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()


def optimise_model(model: Model, arithmetic: Arithmetic) -> OptimisedGraph:
    """Round and optimise a model for this CPU, unless the cache has the result."""

    def build(folder: Path) -> None:
        graph = _build(model, arithmetic, folder)
        facts = vars(graph) | {"path": graph.path.relative_to(folder).as_posix()}
        (folder / "facts.json").write_text(json.dumps(facts))
        _return_freed_memory()

    key = cache.key_of(model.fingerprint, arithmetic.cache_key(), cpu_identity())
    folder = cache.entry("optimised", key, build, model.lease)
    facts = json.loads((folder / "facts.json").read_bytes())
    too_large, notes = tuple(facts["too_large"]), tuple(facts["notes"])
    path = folder / facts["path"]
    return OptimisedGraph(path, too_large, notes, facts["level"], facts["exact_8_bit"])


def export_portable(model: Model, arithmetic: Arithmetic) -> Path:
    """Cache the rounded graph in standard operators, and return the path of its .onnx file.

    This is the file to give to a runtime that does its own optimisation.
    """

    def build(folder: Path) -> None:
        from evo.graph import onnx_files
        from evo.graph.passes.node_names import name_nodes

        graph, _ = prepare_graph(model, arithmetic)
        name_nodes(graph.graph)
        onnx_files.save(graph, folder / "model.onnx")

    key = cache.key_of(model.fingerprint, arithmetic.cache_key())
    return cache.entry("portable", key, build, model.lease) / "model.onnx"


def open_session(path: Path, options: ort.SessionOptions, model: Model) -> ort.InferenceSession:
    """Open a CPU session on a graph made from `model`.

    Raises DeviceError if memory or threads run out, and otherwise ModelError.
    """
    try:
        return cpu_session(path, options)
    except Exception as error:  # onnxruntime's errors derive from Exception alone
        if is_resource_failure(error):
            raise device_error("onnxruntime", error) from None
        reason = str(error).replace(str(path), model.path.name)
        raise ModelError(f"onnxruntime cannot load {model.path}: {reason}") from None


def fold_constants(model: Model, min_opset: int = 0) -> "ModelProto":
    """Return the graph in standard operators, with constants and batch normalisation folded.

    If onnxruntime can load the model but folding fails, this is the graph without folding.
    """
    return _fold(model, min_opset).graph


def prepare_graph(model: Model, arithmetic: Arithmetic) -> tuple["ModelProto", list[str]]:
    """Return the graph rounded as `arithmetic` says, and the weights beyond FP16's range."""
    graph, too_large, _ = _apply_rounding(model, arithmetic)
    return graph, list(too_large)


def _fold(model: Model, min_opset: int = 0) -> _PreparedGraph:
    """Fold constants. Failing that, return the cleaned graph, or the source graph, with a note."""
    from evo.backends.onnxruntime.optimiser import check_loads, optimise
    from evo.graph import onnx_files
    from evo.graph.passes import clean

    def upgrade(graph: "ModelProto") -> "ModelProto":
        return clean.upgrade(graph, min_opset) if clean.opset_of(graph) < min_opset else graph

    with cache.scratch_folder() as scratch:
        path = scratch / "model.onnx"
        try:
            optimise(upgrade(model.load_graph()), path, Level.ORT_ENABLE_BASIC)
            graph = onnx_files.load(path)
        except Exception as error:
            _raise_if_passing(error)
            cause = _describe_error(error, path.parent)
            notes = (f"The graph's constants are not folded. {cause}",)
        else:
            _remove_unused_opsets(graph)
            return _PreparedGraph(graph)
        with _suppress_lasting_failure():  # the cleaning may be what fails
            onnx_files.save(upgrade(model.load_graph()), path)
            check_loads(path)
            return _PreparedGraph(onnx_files.load(path), notes=notes)
        onnx_files.save(upgrade(model.load_source_graph()), path)
        open_session(path, session_options(1, Level.ORT_ENABLE_ALL, exact_8_bit=False), model)
        return _PreparedGraph(onnx_files.load(path), notes=notes)


def _remove_unused_opsets(graph: "ModelProto") -> None:
    """Remove the domains that no node uses. onnxruntime declares many that other tools refuse."""
    from evo.graph import graphs

    nodes = list(graphs.nodes(graph.graph))
    nodes += (node for function in graph.functions for node in function.node)
    used = {"", "ai.onnx", *(node.domain for node in nodes)}
    for unused in [opset for opset in graph.opset_import if opset.domain not in used]:
        graph.opset_import.remove(unused)


def _apply_rounding(model: Model, arithmetic: Arithmetic) -> _PreparedGraph:
    """Rewrite a model's graph to round to FP16 the values that `arithmetic` names."""
    from evo.graph.passes import fp16_conversion, fp16_emulation
    from evo.graph.passes.node_names import name_nodes

    graph = model.load_graph()
    if not arithmetic.weights:
        return _PreparedGraph(graph)
    # A graph that is already in FP16 leaves some values in FP32 on purpose.
    if fp16_emulation.computes_in_fp16(graph):
        if arithmetic.activations:
            fp16_emulation.make_rounding_explicit(graph)
        return _PreparedGraph(graph)
    # A device folds first and rounds afterwards; a variance alone may not fit FP16.
    graph, _, notes = _fold(model)
    if arithmetic.in_hardware:
        name_nodes(graph.graph)
        convertible = fp16_conversion.convertible_nodes(graph)
        safe = convertible.keys() - fp16_conversion.unsafe_nodes(graph, {}).keys()
        return _PreparedGraph(fp16_conversion.convert(graph, safe), notes=notes)
    too_large = fp16_emulation.round_weights(graph, arithmetic.activations)
    if arithmetic.activations:
        fp16_emulation.round_activations(graph, arithmetic.fp32_operators)
    return _PreparedGraph(graph, tuple(too_large), notes)


def _build(model: Model, arithmetic: Arithmetic, folder: Path) -> OptimisedGraph:
    """Fill the folder with the optimised graph, or if that fails, with one that loads."""
    from evo.backends.onnxruntime.optimiser import optimise
    from evo.graph import onnx_files

    path = folder / "model.onnx"
    try:
        graph, too_large, notes = _apply_rounding(model, arithmetic)
        optimise(graph, path, Level.ORT_ENABLE_ALL)
        return OptimisedGraph(path, too_large, notes)
    except Exception as error:
        _raise_if_passing(error)
        cause = _describe_error(error, folder)
        note = f"The source graph is used, because optimising it failed. {cause}"
    _empty_folder(folder)
    notes = (note,)
    if arithmetic.weights:
        with _suppress_lasting_failure():  # the rounding may be what fails
            graph, too_large, _ = _apply_rounding(model, arithmetic)
            onnx_files.save(graph, path)
            return _find_settings_that_load(OptimisedGraph(path, too_large, notes), model)
        _empty_folder(folder)
        notes += ("Nothing is rounded to FP16.",)
    # Read it first, for errors (such as for truncated data) that are clearer than onnxruntime's.
    model.load_source_graph()
    source = OptimisedGraph(model.copy_to(folder / "source"), notes=notes)
    return _find_settings_that_load(source, model)


def _find_settings_that_load(source: OptimisedGraph, model: Model) -> OptimisedGraph:
    """Return a source graph with the first settings that load it, the defaults being last."""
    exact = replace(source, level=int(Level.ORT_ENABLE_ALL))
    defaults = replace(exact, exact_8_bit=False)
    choices = [exact]
    if model.quantised and saturates_8_bit():
        # Basic optimisation leaves DequantizeLinear unfused, so no 8-bit kernel can saturate.
        note = "Its quantised layers are computed in floats, which is slower."
        basic = int(Level.ORT_ENABLE_BASIC)
        choices.append(replace(defaults, level=basic, notes=(*defaults.notes, note)))
    for choice in choices:
        with _suppress_lasting_failure():
            open_session(choice.path, choice.options(1), model)
            return choice
    open_session(defaults.path, defaults.options(1), model)
    return defaults


def _raise_if_passing(error: Exception) -> None:
    """Raise a failure that need not happen again, since a way around it must not be cached."""
    if isinstance(error, OSError | MemoryError | DeviceError):
        raise error
    if isinstance(error.__context__, OSError):  # the model's file could not be read
        raise error
    if is_resource_failure(error):
        raise device_error("onnxruntime", error) from None


@contextlib.contextmanager
def _suppress_lasting_failure() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # onnxruntime's errors derive from Exception alone
        _raise_if_passing(error)


def _describe_error(error: Exception, folder: Path) -> str:
    """Shorten an error to a sentence, without onnxruntime's codes or the paths in `folder`."""
    text = re.sub(rf"{re.escape(str(folder))}\S*", "the graph", str(error)) or type(error).__name__
    reason = re.split(r"\[ONNXRuntimeError\] : \d+ : \w+ : ", text)[-1]
    return f"The error was: {textwrap.shorten(reason, 200, placeholder=' ...').rstrip('. ')}."


def _empty_folder(folder: Path) -> None:
    shutil.rmtree(folder)
    folder.mkdir()


def _return_freed_memory() -> None:
    """Return freed memory to the system. Building leaves copies of the weights in glibc's heap."""
    if sys.platform == "linux":
        with contextlib.suppress(AttributeError):  # another C library
            ctypes.CDLL(None).malloc_trim(0)
