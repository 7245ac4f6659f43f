"""Compiles a model region by region, and checks each, and then the whole, on onnxruntime.

This runs in a child process; see isolation.py.
"""

import functools
import math
import shutil
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from onnx import ModelProto

from evo._util.text import counted, listing
from evo.backends.arithmetic import arithmetic_of
from evo.backends.failures import is_resource_failure
from evo.backends.isolation import Progress
from evo.backends.native.compiled import CompiledModel, Stage
from evo.backends.native.model_check import ModelCheck
from evo.backends.native.references import as_unsupported
from evo.backends.native.region_check import FaultyNodesError, RegionCompiler, with_rounding
from evo.backends.onnxruntime.graph_cache import optimise_model, prepare_graph
from evo.backends.onnxruntime.optimiser import check_loads, optimise
from evo.backends.onnxruntime.options import Level
from evo.compiler import workers
from evo.compiler.algorithms import Options
from evo.compiler.bfloat16_speed import is_bfloat16_faster
from evo.compiler.dot_products import BFLOAT16_PAIRS
from evo.compiler.errors import UnsupportedError, require
from evo.compiler.memory import require_room
from evo.compiler.regions import Partition, partition
from evo.compiler.runtime import helpers
from evo.compiler.runtime.program import Layer
from evo.compiler.target import Target, host_target
from evo.graph import onnx_files, split
from evo.graph.metadata import FORMAT_KEY
from evo.graph.passes import fp16_widening
from evo.graph.passes.input_shapes import fix_input_shapes
from evo.graph.passes.node_names import name_nodes
from evo.graph.passes.relax_quantisation import relax
from evo.graph.quantisation import Quantisation
from evo.models.model import Model

_MAX_CPU_SECONDS = 300
_MAX_ATTEMPTS = 4  # each of which leaves out the nodes that failed their check in the last
_MAX_REASONS = 6
_HEAVY_SHARE = 0.1  # a region with this share of the work gets several of onnxruntime's threads


def compile_model(model: Model, format: str, folder: Path, progress: Progress) -> CompiledModel:
    """Compile a model into `folder`. If it is unsupported, return no stages and the reason."""
    started = time.thread_time()

    def report(share: float) -> None:
        is_in_time = time.thread_time() - started <= _MAX_CPU_SECONDS
        require(is_in_time, f"compiling it takes over {_MAX_CPU_SECONDS} seconds")
        progress(share)

    try:
        target = host_target()
        # Cache the graph for onnxruntime now: the model's file may be gone when a frame needs it.
        fallback = workers.start(optimise_model, model, arithmetic_of(format))
        graph, is_widened = _fold_for_input_size(model, format, folder)
        quantisations: dict[str, Quantisation] = {}
        if model.quantised:
            graph, quantisations = relax(graph)
        name_nodes(graph.graph)
        options = _choose_options(model, format, target, folder)
        compilation = _Compilation(graph, quantisations, target, options, folder, is_widened)
        compiled = compilation.run(model, format, report)
        fallback.result()
        return compiled
    except UnsupportedError as error:  # this would happen again, so the result is cached
        _empty(folder)
        return CompiledModel(notes=(f"Nothing is compiled, because {str(error).rstrip('.')}.",))
    finally:
        helpers.dismiss_idle()  # the checks' threads, in case this is no child process


def _empty(folder: Path) -> None:
    shutil.rmtree(folder)
    folder.mkdir(mode=0o700)


def _choose_options(model: Model, format: str, target: Target, folder: Path) -> Options:
    """Choose which layers compute in bfloat16: none, all, or those with rounded weights.

    A converted file has rounded the weights of just the layers that tolerate bfloat16.
    """
    if format not in ("BF16", "I8") or not is_bfloat16_faster(target, folder):
        return Options()
    is_converted = format == "I8" or model.metadata.get(FORMAT_KEY) == "BF16"
    return Options(bfloat16="rounded" if is_converted else "all")


def _fold_for_input_size(model: Model, format: str, folder: Path) -> tuple[ModelProto, bool]:
    """Fix the input shapes, and fold all that follows from them into constants.

    A float16 graph is widened to FP32 first. The second result says whether it was.
    """

    def with_fixed_shapes() -> tuple[ModelProto, bool]:
        graph, _ = prepare_graph(model, arithmetic_of(format))
        if is_fp16 := fp16_widening.has_fp16_operators(graph):
            fp16_widening.widen(graph)
        fix_input_shapes(graph, model.expected_shapes() or {})
        return graph, is_fp16

    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        path = Path(scratch, "folded.onnx")
        try:
            graph, is_widened = with_fixed_shapes()
            optimise(graph, path, Level.ORT_ENABLE_BASIC)
            folded = onnx_files.load(path)
            fix_input_shapes(folded, model.expected_shapes() or {})  # it has declared shapes anew
            return folded, is_widened
        except Exception as error:  # onnxruntime's errors derive from Exception alone
            if isinstance(error, OSError) or is_resource_failure(error):
                raise
            return with_fixed_shapes()


@dataclass(frozen=True)
class _Compilation:
    """One model's graph, and the settings with which to compile it."""

    graph: ModelProto
    quantisations: Mapping[str, Quantisation]
    target: Target
    options: Options
    folder: Path
    is_widened: bool  # from float16, which onnxruntime rounds to between some of its nodes

    def run(self, model: Model, format: str, progress: Progress) -> CompiledModel:
        """Compile and check the graph. Nodes that fail the check are left to onnxruntime."""
        rounded = functools.partial(with_rounding, self.graph, self.quantisations, self.options)
        is_exact = format == "FP32" and not self.is_widened
        check = ModelCheck(model, self.graph, None if is_exact else rounded, self.folder)
        refused: dict[int, str] = {}
        for _ in range(_MAX_ATTEMPTS):
            try:
                parts = partition(self.graph, self.quantisations, refused=refused)
                return self._compile_parts(parts, check, format, progress)
            except FaultyNodesError as error:
                failure = f"the compiled code failed its check: {error}"
                nodes = enumerate(self.graph.graph.node)
                faulty = (place for place, node in nodes if {*node.output} & {*error.tensors})
                refused |= dict.fromkeys(faulty, failure)
                _empty(self.folder)
        raise UnsupportedError(failure)

    def _compile_parts(
        self, parts: Partition, check: ModelCheck, format: str, progress: Progress
    ) -> CompiledModel:
        """Write one stage for each region."""
        regions, notes = parts.regions, _explain_fallbacks(self.graph, parts)
        if not any(region.graph for region in regions):
            return CompiledModel(notes=("Nothing is compiled.", *notes))
        with as_unsupported():
            models = split.extract(self.graph, [region.piece for region in regions])
        total = sum(region.macs for region in regions)
        stages, layers, arena_bytes, is_noisy = list[Stage](), list[Layer](), 0, False

        def report(share: float) -> None:
            progress((len(stages) + share) / len(regions))

        for number, (region, part) in enumerate(zip(regions, models, strict=True)):
            if region.graph is None:
                path = self.folder / f"stage{number}.onnx"
                onnx_files.save(part, path)
                with as_unsupported():
                    check_loads(path)
            else:
                later = {name for other in regions[number + 1 :] for name in other.piece.inputs}
                read_later = later & region.graph.outputs.keys()
                options = replace(self.options, sensitive_outputs=read_later)
                path = self.folder / f"stage{number}"
                compiler = RegionCompiler(
                    region.graph, part, self.quantisations, self.target, path, report
                )
                program = compiler.compile(options, check.proves)
                is_noisy |= compiler.magnifies_rounding
                layers += program.layers
                arena_bytes += program.arena_bytes
                require_room(arena_bytes)
            is_heavy = region.macs >= _HEAVY_SHARE * total or not region.is_counted
            stages.append(Stage(path, region.graph is not None, is_heavy))

        compiled = [region for region in regions if region.graph]
        if all(region.is_counted for region in regions):
            share = sum(region.macs for region in compiled) / total if total else 1.0
            amount = f"do {_percent(share)} of the work"
        else:
            share = sum(len(region.piece.nodes) for region in compiled) / len(self.graph.graph.node)
            amount = f"run {_percent(share)} of the nodes; the others' work cannot be counted"
        summary = f"Evo's own {self.target.name} kernels {amount}."
        precision = self._describe_precision(format, layers, share)
        result = CompiledModel(tuple(stages), share, (summary, *notes), precision)
        mismatch = check.mismatch(format, result, is_noisy)
        require(not mismatch, f"the compiled code failed its check: {mismatch}")
        return result

    def _describe_precision(
        self, format: str, layers: list[Layer], compiled_share: float
    ) -> str | None:
        """Say what share of the work is done in I8 or BF16. Return None for other formats."""
        if format not in ("BF16", "I8"):
            return None
        macs = Counter[str]()
        for layer in layers:
            macs[layer.arithmetic] += layer.macs
        used = [name for name in ("I8", "BF16") if macs[name]]
        shares = {name: macs[name] / macs.total() * compiled_share for name in used}
        if shares:
            narrow = [f"{name} for {_percent(share)}" for name, share in shares.items()]
            rest = ", else FP32" if sum(shares.values()) < 1 else ""
            return f"{listing(narrow, 'and')} of the work{rest}"
        if format == "BF16" and BFLOAT16_PAIRS not in self.target.dot_products:
            return "FP32, as this CPU has no BF16"
        return f"FP32, as {format} is no faster here or fails its check"


def _percent(share: float) -> str:
    """Format a share as a percentage, rounded down so that 100% means all."""
    return f"{math.floor(share * 1000) / 10:g}%"


def _explain_fallbacks(graph: ModelProto, parts: Partition) -> list[str]:
    """Give a sentence for each reason that nodes are left to onnxruntime, the commonest first."""
    operators = defaultdict[str, Counter[str]](Counter)
    for place, reason in parts.reasons.items():
        operators[reason][graph.graph.node[place].op_type] += 1
    notes = []
    for reason, counts in sorted(operators.items(), key=lambda item: -item[1].total()):
        nodes = f"{counted(counts.total(), 'node')} ({listing(sorted(counts), 'and')})"
        notes.append(f"onnxruntime runs {nodes}: {reason}.")
    return notes[:_MAX_REASONS]
