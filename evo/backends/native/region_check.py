"""Compiles one region until it passes its check, or else finds the nodes at fault."""

import itertools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from onnx import ModelProto

from evo.backends.isolation import Progress
from evo.backends.native.references import open_reference
from evo.backends.onnxruntime.options import Level
from evo.compiler.algorithms import Options
from evo.compiler.assembly import build_program
from evo.compiler.operations import Graph
from evo.compiler.runtime.executable import Executable
from evo.compiler.runtime.program import Probe, Program
from evo.compiler.target import Target
from evo.compiler.verification import Mismatch, first_mismatch, uses_winograd
from evo.graph import graphs
from evo.graph.passes import bf16_conversion
from evo.graph.passes.relax_quantisation import restore_quantisers
from evo.graph.quantisation import Quantisation

_MAX_CUT_ELEMENTS = 2**26  # in all; the check holds several copies of them
_MAY_GIVE_UP = "Cos", "GridSample", "Sin"  # as may any node that has integers


class FaultyNodesError(Exception):
    """Some nodes' code is wrong. `tensors` are what they make."""

    def __init__(self, description: str, tensors: Collection[str]) -> None:
        super().__init__(description)
        self.tensors = tensors


def with_rounding(
    model: ModelProto, quantisations: Mapping[str, Quantisation], options: Options
) -> ModelProto:
    """Return a copy of a graph, or of a region, that rounds wherever the code may."""
    rounded = restore_quantisers(model, quantisations)
    if options.bfloat16 == "none":
        return rounded
    return bf16_conversion.emulate(rounded, bf16_conversion.convertible_nodes(rounded))


@dataclass
class RegionCompiler:
    """One region, both lowered and in ONNX, and the folder for its program."""

    graph: Graph
    model: ModelProto
    quantisations: Mapping[str, Quantisation]
    target: Target
    path: Path
    progress: Progress
    magnifies_rounding: bool = False  # so much that only its layers could be compared, one by one

    def compile(self, options: Options, is_proven: Callable[[Executable], bool]) -> Program:
        """Return a program that is right, or raise FaultyNodesError.

        `is_proven` is a quicker check, which may fail to tell.
        """
        program = self._build(self.graph, options)
        if is_proven(Executable(self.path)) or not self._mismatch(options, _deciding(program)):
            return program
        if uses_winograd(program) or any(x.arithmetic == "BF16" for x in program.layers):
            options = Options(winograd=False)
            program = self._build(self.graph, options)
            if not self._mismatch(options, _deciding(program)):
                return program

        cuts = _affordable(program)
        if mismatch := self._mismatch(options, cuts):
            # A layer is several nodes fused together. Keep those apart, to see which is wrong.
            watched = self._suspects(mismatch, cuts)
            program = self._build(replace(self.graph, watched=watched), options)
            cuts = _affordable(program, watched)
            if mismatch := self._mismatch(options, cuts):
                raise FaultyNodesError(mismatch.description, self._suspects(mismatch, cuts))
        self.magnifies_rounding = True
        return program

    def _build(self, graph: Graph, options: Options) -> Program:
        return build_program(graph, self.target, self.path, options, self.progress)

    def _mismatch(self, options: Options, cuts: Sequence[Probe]) -> Mismatch | None:
        executable, folder = Executable(self.path), self.path.parent
        exact = open_reference(graphs.copy(self.model), folder, Level.ORT_ENABLE_ALL, cuts=cuts)
        rounded = None
        if any(layer.arithmetic != "FP32" for layer in executable.program.layers):
            rounding = with_rounding(self.model, self.quantisations, options)
            rounded = open_reference(rounding, folder, Level.ORT_DISABLE_ALL, cuts=cuts)
        return first_mismatch(executable, exact, rounded, cuts)

    def _suspects(self, mismatch: Mismatch, cuts: Sequence[Probe]) -> frozenset[str]:
        """Find the tensors that differ, and those between them and the cuts before them."""
        values, suspects = self.graph.values, set(mismatch.tensors)
        trusted = {cut.name for cut in cuts} | self.graph.inputs.keys()
        integers = {name for name, view in values.items() if view.tensor.dtype.kind in "iu"}
        for node in reversed(self.model.graph.node):
            if not suspects.isdisjoint(node.output):
                suspects.update(node.output, {*node.input} - trusted if mismatch.tensors else ())
            has_integers = not integers.isdisjoint((*node.input, *node.output))
            if not mismatch.tensors and (has_integers or node.op_type in _MAY_GIVE_UP):
                suspects.update(node.output)
        return frozenset(suspects & values.keys())


def _deciding(program: Program) -> list[Probe]:
    return [probe for probe in program.probes if probe.is_deciding]


def _affordable(program: Program, wanted: Collection[str] = ()) -> list[Probe]:
    """Choose as many probes as the check has room for: those that are wanted, and small ones."""
    ranked = sorted(program.probes, key=lambda x: (x.name not in wanted, math.prod(x.shape)))
    totals = itertools.accumulate(math.prod(probe.shape) for probe in ranked)
    chosen = {x.name for x, total in zip(ranked, totals, strict=True) if total <= _MAX_CUT_ELEMENTS}
    return [probe for probe in program.probes if probe.is_deciding or probe.name in chosen]
