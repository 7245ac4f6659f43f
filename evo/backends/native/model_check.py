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
from onnx import ModelProto

from evo._util.tensors import Array, Tensors
from evo.backends.arithmetic import arithmetic_of
from evo.backends.host_cpu import saturates_8_bit
from evo.backends.native.compiled import CompiledModel
from evo.backends.native.references import open_reference
from evo.backends.native.runner import NativeRunner
from evo.backends.onnxruntime.graph_cache import prepare_graph
from evo.backends.onnxruntime.options import Level
from evo.compiler.errors import OutOfRangeError, UnsupportedError
from evo.compiler.runtime.executable import Executable
from evo.compiler.runtime.program import Flags
from evo.compiler.verification import (
    NARROW_FLOOR,
    THREADS,
    Reference,
    distance,
    first_mismatch,
    is_within_noise,
    shaken,
)
from evo.errors import FrameError
from evo.graph import graphs, onnx_files
from evo.graph.decisions import after_decisions
from evo.graph.quantisation import INTEGER_OPERATORS
from evo.models.model import Model

# What an output's norm may always change by, and by how much inputs are shaken to allow more.
_FP32_FLOOR, _FP32_SHAKE = 1e-4, 1e-5
_NARROW_SHAKE = 8e-3  # two 8-bit steps, so that values round differently


class ModelCheck:
    """A model's file, and `graph`, which is what it was rewritten to.

    `rounded` gives a copy of that which rounds wherever the code may. It is None for FP32.
    """

    def __init__(
        self,
        model: Model,
        graph: ModelProto,
        rounded: Callable[[], ModelProto] | None,
        folder: Path,
    ) -> None:
        self._model, self._graph, self._rounded, self._folder = model, graph, rounded, folder
        self._decided = after_decisions(graph.graph)
        self._outputs = tuple(spec.name for spec in model.outputs)
        self._open_file = functools.cache(lambda names: _open_file(model, names, folder))
        self._is_proven = False

    def proves(self, executable: Executable) -> bool:
        """Whether a program is the whole model, and matches the file with no allowance made.

        Most do, and then need no other check.
        """
        program = executable.program
        inputs, outputs = ({x.name for x in ports} for ports in (program.inputs, program.outputs))
        is_whole = inputs == {spec.name for spec in self._model.inputs} and outputs == {
            *self._outputs
        }
        is_exact = not self._rounded and self._decided.isdisjoint(outputs)
        if is_whole and is_exact and (reference := self._open_file(self._outputs)):
            with contextlib.suppress(UnsupportedError):
                self._is_proven = not first_mismatch(executable, reference, shakes=0)
        return self._is_proven

    def mismatch(self, format: str, compiled: CompiledModel, is_noisy: bool) -> str | None:
        """Describe an input on which the stages and the file differ, or return None.

        If the stages magnify their rounding past comparing, the rewritten graph stands in for them.
        """
        if self._is_proven:
            return None
        runner = NativeRunner(self._model, format, compiled)
        names = self._comparable_tensors(runner)
        reference = self._open_file(names)
        if reference is None:
            return None
        floor = NARROW_FLOOR if self._rounded else _FP32_FLOOR

        @functools.cache
        def rewritten(is_rounded: bool) -> Reference:
            graph = self._rounded() if is_rounded and self._rounded else graphs.copy(self._graph)
            return open_reference(graph, self._folder, Level.ORT_DISABLE_ALL, names)

        @functools.cache
        def fallback() -> Reference:
            """What would run in the code's place. FP16 and some odd nodes make it differ too."""
            source, _ = prepare_graph(self._model, arithmetic_of(format))
            return open_reference(source, self._folder, Level.ORT_ENABLE_ALL, names)

        def correct_pairs(feed: Tensors, expected: Tensors) -> Iterator[tuple[Tensors, Tensors]]:
            """Give pairs of right results, which show how far apart two such can be."""
            yield expected, expected
            if self._rounded:
                yield rewritten(False)(feed), rewritten(True)(feed)
            for nearby in shaken(feed, _NARROW_SHAKE if self._rounded else _FP32_SHAKE):
                with contextlib.suppress(UnsupportedError):
                    yield expected, reference(nearby)
            with contextlib.suppress(UnsupportedError):
                yield expected, fallback()(feed)

        for kind, feed in _trial_inputs(self._model):
            try:
                expected = reference(feed)
            except UnsupportedError:  # the model does not take made-up values
                continue
            try:
                found = _run_stages(runner, feed, names)
            except OutOfRangeError:
                continue
            except FrameError as error:
                return f"a stage fails on {kind} input: {error}"
            if found is None:
                return "a stage does not take the shapes that it is given"
            if is_noisy:
                found = rewritten(False)(feed)
            compared = doubted = [name for name in names if isinstance(expected[name], np.ndarray)]
            for name in {*compared} - {*self._outputs}:  # the file may have these in float16
                expected[name] = expected[name].astype(found[name].dtype)
            for one, other in correct_pairs(feed, expected):
                doubted = [
                    x
                    for x in doubted
                    if not _agrees(found[x], expected[x], distance(one[x], other[x]), floor)
                ]
                if not doubted:
                    break
            else:
                return f"its output {doubted[0]!r} differs from the model file's on {kind} input"
            if all(
                np.isfinite(expected[x]).all() for x in compared if expected[x].dtype.kind == "f"
            ):
                break  # another input would show nothing more
        return None

    def _comparable_tensors(self, runner: NativeRunner) -> tuple[str, ...]:
        """List the outputs. If one follows a decision, add the inner tensors that can be read."""
        names = list(self._outputs)
        if not self._decided.isdisjoint(names):
            programs = (x.program for x in runner.stages if isinstance(x, Executable))
            deciding = [x.name for program in programs for x in program.probes if x.is_deciding]
            nodes = onnx_files.read(self._model.path).graph.node
            in_file = {name for node in nodes for name in node.output}
            names += (name for name in (*runner.stage_outputs(), *deciding) if name in in_file)
        return tuple(name for name in dict.fromkeys(names) if name not in self._decided)


def _run_stages(runner: NativeRunner, feed: Tensors, names: Sequence[str]) -> Tensors | None:
    """Run the stages as an engine does, and again any that has a named tensor inside it."""
    tensors = runner.call(feed, THREADS, timeout=0).run_stages()
    for stage in runner.stages:
        if tensors is not None and isinstance(stage, Executable):
            probes = [x for x in stage.program.probes if x.name in names and x.name not in tensors]
            tensors |= stage.run(tensors, THREADS, Flags(), probes=probes) if probes else {}
    return tensors


def _open_file(model: Model, names: Sequence[str], folder: Path) -> Reference | None:
    """Open the file as nearly unchanged as onnxruntime allows, or return None if it cannot."""
    levels = [Level.ORT_DISABLE_ALL, Level.ORT_ENABLE_ALL]
    if model.quantised and saturates_8_bit() and _multiplies_integers(model):
        levels.reverse()  # only the optimiser keeps its sums from saturating
    for level, load in itertools.product(levels, (model.load_source_graph, model.load_graph)):
        with contextlib.suppress(UnsupportedError):
            return open_reference(load(), folder, level, names)
    return None


def _multiplies_integers(model: Model) -> bool:
    nodes = graphs.nodes(onnx_files.read(model.path).graph)
    return any(node.op_type.startswith(INTEGER_OPERATORS) for node in nodes)


def _agrees(found: Array, expected: Array, noise: float, floor: float) -> bool:
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return False
    return is_within_noise(found, expected, noise, floor)


def _trial_inputs(model: Model) -> Iterator[tuple[str, Tensors]]:
    random, shapes = np.random.default_rng(1), model.expected_shapes() or {}
    for kind, draw in ("a signed", random.standard_normal), ("a positive", random.random):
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
