"""Compares a whole compiled model, run as an engine runs it, with the user's own file.

Each region's check starts from the rewritten graph, so only this one can see a fault in the
rewriting, or in how the stages are joined.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from evo._util.tensors import Array, Tensors
from evo.backends.host_cpu import saturates_8_bit
from evo.backends.native import NativeRunner
from evo.backends.native.references import open_reference
from evo.backends.native.store import CompiledModel
from evo.backends.onnxruntime.options import Level
from evo.compiler.errors import UnsupportedError
from evo.compiler.verification import (
    NARROW_FLOOR,
    THREADS,
    Reference,
    distance,
    is_within_noise,
    shaken,
)
from evo.errors import FrameError
from evo.graph import onnx_files
from evo.graph.decisions import after_decisions
from evo.models.model import Model

RoundingReferences = Callable[[Sequence[str]], tuple[Reference, Reference]]
"""Opens the rewritten graph without and with narrow rounding, given the tensors to return."""

# What an output's norm may always change by, and by how much inputs are shaken to allow more.
_FP32_FLOOR, _FP32_SHAKE = 1e-4, 1e-5
_NARROW_SHAKE = 8e-3  # two 8-bit steps, so that values round differently


def model_mismatch(
    model: Model, format: str, compiled: CompiledModel, rounding: RoundingReferences, folder: Path
) -> str | None:
    """Describe an input on which the stages and the file differ, or return None."""
    runner = NativeRunner(model, format, compiled)
    names = _comparable_tensors(model, runner)
    reference = _open_file(model, names, folder)
    if reference is None:
        return None
    is_narrow = format != "FP32"
    floor, shake = (NARROW_FLOOR, _NARROW_SHAKE) if is_narrow else (_FP32_FLOOR, _FP32_SHAKE)
    open_rounding = functools.cache(lambda: rounding(names))

    def correct_pairs(feed: Tensors, expected: Tensors) -> Iterator[tuple[Tensors, Tensors]]:
        """Give pairs of results that differ only as rounding can make them."""
        yield expected, expected
        if is_narrow:
            exact, rounded = open_rounding()
            yield exact(feed), rounded(feed)
        for nearby in shaken(feed, shake):
            with contextlib.suppress(UnsupportedError):
                yield expected, reference(nearby)

    for kind, feed in _trial_inputs(model):
        try:
            expected = reference(feed)
        except UnsupportedError:  # the model does not take made-up values
            continue
        try:
            found = runner.call(feed, THREADS, timeout=0).run_stages()
        except FrameError as error:
            return f"a stage fails on {kind} input: {error}"
        if found is None:
            return "a stage does not take the shapes that it is given"
        doubted = [name for name in names if isinstance(expected[name], np.ndarray)]
        for one, other in correct_pairs(feed, expected):
            doubted = [
                name
                for name in doubted
                if not _agrees(found[name], expected[name], distance(one[name], other[name]), floor)
            ]
            if not doubted:
                break
        else:
            return f"its output {doubted[0]!r} differs from the model file's on {kind} input"
    return None


def _open_file(model: Model, names: Sequence[str], folder: Path) -> Reference | None:
    """Open the file as nearly unchanged as onnxruntime allows, or return None if it cannot."""
    levels = [Level.ORT_DISABLE_ALL, Level.ORT_ENABLE_ALL]
    if model.quantised and saturates_8_bit():  # only the optimiser keeps its sums from saturating
        levels.reverse()
    for level, load in itertools.product(levels, (model.load_source_graph, model.load_graph)):
        with contextlib.suppress(UnsupportedError):
            return open_reference(load(), folder, level, names)
    return None


def _agrees(found: Array, expected: Array, noise: float, floor: float) -> bool:
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return False
    return is_within_noise(found, expected, noise, floor)


def _comparable_tensors(model: Model, runner: NativeRunner) -> list[str]:
    """List the outputs. For one that follows a decision, list what the stages hand on instead."""
    graph = onnx_files.read(model.path).graph
    decided, names = after_decisions(graph), runner.outputs
    if not decided.isdisjoint(names):
        in_file = {name for node in graph.node for name in node.output}
        names = [name for name in runner.stage_outputs() if name in in_file]
    return [name for name in names if name not in decided]


def _trial_inputs(model: Model) -> Iterator[tuple[str, Tensors]]:
    random, shapes = np.random.default_rng(1), model.expected_shapes() or {}
    for kind, draw in ("a dense", random.random), ("a signed", random.standard_normal):
        feed = {}
        for spec in model.inputs:
            name, dtype = spec.name, spec.dtype
            values: Array
            if dtype.kind == "f":
                values = draw(shapes[name])
            elif dtype.name in ("uint8", "int8"):
                values = random.integers(256, size=shapes[name])
            else:  # a size or an index, perhaps
                values = np.ones(shapes[name])
            feed[name] = np.asarray(values).astype(dtype)
        yield kind, feed
