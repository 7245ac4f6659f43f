"""Graphs that onnxruntime has optimised for this CPU, kept in the cache.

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
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import onnxruntime as ort

from evo.backends.arithmetic import Arithmetic
from evo.backends.host_cpu import cpu_identity, saturates_8_bit
from evo.backends.onnxruntime.options import Level, cpu_session, session_options
from evo.errors import ModelError
from evo.models import cache
from evo.models.model import Model

if TYPE_CHECKING:
    from onnx import ModelProto

_RECIPE = 6  # raise it when the same model would be optimised differently


@dataclass(frozen=True)
class OptimisedGraph:
    """A graph to open with `options`. If optimising failed, it is the source, as `notes` say."""

    path: Path
    too_large: tuple[str, ...] = ()  # the weights beyond FP16's range
    notes: tuple[str, ...] = ()
    level: int = int(Level.ORT_DISABLE_ALL)  # the optimisation that is left to each session
    exact_8_bit: bool = True

    def options(self, threads: int) -> ort.SessionOptions:
        return session_options(threads, Level(self.level), self.exact_8_bit)


class _Prepared(NamedTuple):
    graph: "ModelProto"
    too_large: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()


def optimise_model(model: Model, arithmetic: Arithmetic) -> OptimisedGraph:
    def build(folder: Path) -> None:
        graph = _build(model, arithmetic, folder)
        facts = vars(graph) | {"path": graph.path.relative_to(folder).as_posix()}
        (folder / "facts.json").write_text(json.dumps(facts))
        _return_freed_memory()

    recipe = vars(arithmetic), _RECIPE
    key = cache.key_of(model.fingerprint, recipe, ort.__version__, cpu_identity())
    folder = cache.entry("optimised", key, build, model.lease)
    facts = json.loads((folder / "facts.json").read_bytes())
    too_large, notes = tuple(facts["too_large"]), tuple(facts["notes"])
    return OptimisedGraph(
        folder / facts["path"], too_large, notes, facts["level"], facts["exact_8_bit"]
    )


def export_portable(model: Model, arithmetic: Arithmetic) -> Path:
    """The prepared graph in standard operators, for a backend that optimises it by itself."""

    def build(folder: Path) -> None:
        from evo.graph import onnx_files
        from evo.graph.passes.node_names import name_nodes

        graph, _ = prepare_graph(model, arithmetic)
        name_nodes(graph.graph)
        onnx_files.save(graph, folder / "model.onnx")

    key = cache.key_of(model.fingerprint, vars(arithmetic), _RECIPE, ort.__version__)
    return cache.entry("portable", key, build, model.lease) / "model.onnx"


def open_session(path: Path, options: ort.SessionOptions, model: Model) -> ort.InferenceSession:
    try:
        return cpu_session(path, options)
    except Exception as error:  # onnxruntime's errors derive from Exception alone
        reason = str(error).replace(str(path), model.path.name)
        raise ModelError(f"onnxruntime cannot load {model.path}: {reason}") from None


def fold_constants(model: Model, least_opset: int = 0) -> "ModelProto":
    """The graph in standard operators, with constants and batch normalisation folded.

    If onnxruntime can load the model but folding fails, this is the graph without folding.
    """
    return _folded(model, least_opset).graph


def prepare_graph(model: Model, arithmetic: Arithmetic) -> tuple["ModelProto", list[str]]:
    """The graph that computes as `arithmetic` says, and the weights beyond FP16's range."""
    graph, too_large, _ = _prepared(model, arithmetic)
    return graph, list(too_large)


def _folded(model: Model, least_opset: int = 0) -> _Prepared:
    from evo.backends.onnxruntime.optimiser import check_loads, optimise
    from evo.graph import graphs, onnx_files
    from evo.graph.passes import clean

    def recent(graph: "ModelProto") -> "ModelProto":
        return clean.upgrade(graph, least_opset) if clean.opset_of(graph) < least_opset else graph

    with cache.scratch_folder() as scratch:
        path = scratch / "model.onnx"
        try:
            optimise(recent(model.load_graph()), path, Level.ORT_ENABLE_BASIC)
            graph = onnx_files.load(path)
        except (OSError, MemoryError):
            raise
        except Exception as error:
            notes = (f"The graph's constants are not folded. {_cause(error, path.parent)}",)
        else:
            # onnxruntime declares every domain that it knows, which other tools would refuse.
            called = (node for function in graph.functions for node in function.node)
            used = {"", "ai.onnx", *(x.domain for x in (*graphs.nodes(graph.graph), *called))}
            for unused in [each for each in graph.opset_import if each.domain not in used]:
                graph.opset_import.remove(unused)
            return _Prepared(graph)
        with contextlib.suppress(Exception):  # the cleaning may be what fails
            onnx_files.save(recent(model.load_graph()), path)
            check_loads(path)
            return _Prepared(onnx_files.load(path), notes=notes)
        onnx_files.save(recent(model.load_source_graph()), path)
        open_session(path, session_options(1, Level.ORT_ENABLE_ALL, exact_8_bit=False), model)
        return _Prepared(onnx_files.load(path), notes=notes)


def _prepared(model: Model, arithmetic: Arithmetic) -> _Prepared:
    from evo.graph.passes import fp16_conversion, fp16_emulation
    from evo.graph.passes.node_names import name_nodes

    graph = model.load_graph()
    if not arithmetic.weights:
        return _Prepared(graph)
    if fp16_emulation.computes_in_fp16(
        graph
    ):  # so what it leaves in FP32, it leaves there on purpose
        if arithmetic.activations:
            fp16_emulation.make_rounding_explicit(graph)
        return _Prepared(graph)
    # A device folds first and rounds afterwards; a variance alone may not fit FP16.
    graph, _, notes = _folded(model)
    if arithmetic.native:
        name_nodes(graph.graph)
        safe = (
            fp16_conversion.convertible_nodes(graph).keys()
            - fp16_conversion.unsafe_nodes(graph, {}).keys()
        )
        return _Prepared(fp16_conversion.convert(graph, safe), notes=notes)
    too_large = fp16_emulation.round_weights(graph, arithmetic.activations)
    if arithmetic.activations:
        fp16_emulation.round_activations(graph, arithmetic.spared)
    return _Prepared(graph, tuple(too_large), notes)


def _build(model: Model, arithmetic: Arithmetic, folder: Path) -> OptimisedGraph:
    """Fill the folder with the optimised graph, or if that fails, with one that loads."""
    from evo.backends.onnxruntime.optimiser import optimise
    from evo.graph import onnx_files

    path = folder / "model.onnx"
    try:
        graph, too_large, notes = _prepared(model, arithmetic)
        optimise(graph, path, Level.ORT_ENABLE_ALL)
        return OptimisedGraph(path, too_large, notes)
    except (OSError, MemoryError):
        raise
    except Exception as error:
        note = f"The source graph is used, because optimising it failed. {_cause(error, folder)}"
    _empty(folder)
    notes = (note,)
    if arithmetic.weights:
        with contextlib.suppress(Exception):  # the rounding may be what fails
            graph, too_large, _ = _prepared(model, arithmetic)
            onnx_files.save(graph, path)
            return _loadable(OptimisedGraph(path, too_large, notes), model)
        _empty(folder)
        notes += ("Nothing is rounded to FP16.",)
    model.load_source_graph()  # its errors, as for truncated data, are clearer than onnxruntime's
    return _loadable(OptimisedGraph(model.copy_to(folder / "source"), notes=notes), model)


def _loadable(source: OptimisedGraph, model: Model) -> OptimisedGraph:
    """Give a source graph the first settings that load it. The last are onnxruntime's defaults."""
    usual = replace(source, level=int(Level.ORT_ENABLE_ALL))
    plain = replace(usual, exact_8_bit=False)
    choices = [usual]
    if model.quantised and saturates_8_bit():
        # Basic optimisation leaves DequantizeLinear unfused, so no 8-bit kernel can saturate.
        note = "Its quantised layers are computed in floats, which is slower."
        choices += [replace(plain, level=int(Level.ORT_ENABLE_BASIC), notes=(*plain.notes, note))]
    for choice in choices:
        with contextlib.suppress(ModelError):
            open_session(choice.path, choice.options(1), model)
            return choice
    open_session(plain.path, plain.options(1), model)
    return plain


def _cause(error: Exception, folder: Path) -> str:
    """An error as a short sentence, without onnxruntime's codes or the paths in `folder`."""
    text = re.sub(rf"{re.escape(str(folder))}\S*", "the graph", str(error)) or type(error).__name__
    reason = re.split(r"\[ONNXRuntimeError\] : \d+ : \w+ : ", text)[-1]
    return f"The error was: {textwrap.shorten(reason, 200, placeholder=' ...').rstrip('. ')}."


def _empty(folder: Path) -> None:
    shutil.rmtree(folder)
    folder.mkdir()


def _return_freed_memory() -> None:
    """Building leaves several copies of the weights in glibc's free lists."""
    if sys.platform == "linux":
        with contextlib.suppress(AttributeError):  # another C library
            ctypes.CDLL(None).malloc_trim(0)
