"""Compiles a model region by region, and checks each against onnxruntime. It runs in a child."""

import contextlib
import math
import shutil
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

from onnx import ModelProto

from evo.compiler.assembly import build_program
from evo.compiler.errors import UnsupportedError, require
from evo.compiler.operations import Graph, WinogradConvolution
from evo.compiler.regions import Partition, partition
from evo.compiler.runtime.executable import Executable
from evo.compiler.target import Target, host_target
from evo.compiler.verification import Reference, first_mismatch
from evo.devices.arithmetic import arithmetic_of
from evo.devices.isolation import Progress
from evo.devices.native.store import Compiled, Stage
from evo.devices.optimised import prepared
from evo.devices.ort_optimiser import check_loads, optimise
from evo.devices.ort_options import Level, cpu_session, session_options
from evo.errors import EvoError
from evo.models import graphs, split
from evo.models.model import Model
from evo.tensors import Tensors
from evo.text import counted, listing

_MAX_REASONS = 6


def compile_model(model: Model, format: str, folder: Path, progress: Progress) -> Compiled:
    try:
        target = host_target()
        require(not model.quantised, "the model is quantised")
        graph = _fold_for_size(model, format, folder)
        return _compile_regions(graph, target, folder, progress)
    except (UnsupportedError, EvoError) as error:
        shutil.rmtree(folder)
        folder.mkdir(mode=0o700)
        return Compiled(notes=(f"Nothing is compiled, because {str(error).rstrip('.')}.",))


def _fold_for_size(model: Model, format: str, folder: Path) -> ModelProto:
    """The graph with fixed input shapes, and with all that follows from them as constants."""

    def fixed() -> ModelProto:
        graph, _ = prepared(model, arithmetic_of(format))
        graphs.fix_input_shapes(graph, model.expected_shapes() or {})
        return graph

    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        try:
            optimise(fixed(), path := Path(scratch, "folded.onnx"), Level.ORT_ENABLE_BASIC)
            graph = graphs.load(path)
        except (OSError, MemoryError):
            raise
        except Exception:  # onnxruntime's errors derive from Exception alone
            graph = fixed()
    graphs.name_nodes(graph.graph)
    return graph


def _compile_regions(
    graph: ModelProto, target: Target, folder: Path, progress: Progress
) -> Compiled:
    parts = partition(graph)
    regions, notes = parts.regions, _explain(graph, parts)
    if not any(region.graph for region in regions):
        return Compiled(notes=("Nothing is compiled.", *notes))
    models = split.extract(graph, [region.piece for region in regions])
    stages = []
    for number, (region, part) in enumerate(zip(regions, models, strict=True)):
        if region.graph is None:
            graphs.save(part, path := folder / f"stage{number}.onnx")
            with _as_unsupported():
                check_loads(path)
        else:
            read_later = {name for later in regions[number + 1 :] for name in later.piece.inputs}
            _compile_verified(
                region.graph,
                _reference(part, folder),
                target,
                path := folder / f"stage{number}",
                read_later.intersection(region.piece.outputs),
                lambda share, done=number: progress((done + share) / len(regions)),  # type: ignore[misc]
            )
        stages.append(Stage(path, is_compiled=region.graph is not None))

    total = sum(region.macs for region in regions)
    share = sum(region.macs for region in regions if region.graph) / total if total else 1.0
    percent = math.floor(share * 1000) / 10
    summary = f"Evo's own {target.name} kernels do {percent:g}% of the work."
    return Compiled(tuple(stages), share, (summary, *notes))


def _compile_verified(
    graph: Graph,
    reference: Reference,
    target: Target,
    folder: Path,
    exact_outputs: set[str],
    progress: Progress,
) -> None:
    """Compile a region, if need be again without Winograd's method, or raise UnsupportedError."""
    for winograd in True, False:
        program = build_program(graph, target, folder, winograd, exact_outputs, progress)
        mismatch = first_mismatch(Executable(folder), reference)
        if not mismatch or all(x.kernel != WinogradConvolution.__name__ for x in program.layers):
            break
    require(not mismatch, f"the compiled code failed its check: {mismatch}")


def _reference(model: ModelProto, folder: Path) -> Reference:
    names = [value.name for value in model.graph.output]
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        graphs.save(model, path := Path(scratch, "reference.onnx"))
        with _as_unsupported():
            session = cpu_session(path, session_options(1, Level.ORT_ENABLE_ALL))

    def run(feed: Tensors) -> Tensors:
        with _as_unsupported():
            return dict(zip(names, session.run(names, feed), strict=True))

    return run


@contextlib.contextmanager
def _as_unsupported() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # onnxruntime's errors derive from Exception alone
        raise UnsupportedError(f"onnxruntime fails on a region of it: {error}") from None


def _explain(graph: ModelProto, parts: Partition) -> list[str]:
    """One sentence for each reason that nodes are left to onnxruntime, the commonest first."""
    operators = defaultdict[str, Counter[str]](Counter)
    for place, reason in parts.reasons.items():
        operators[reason][graph.graph.node[place].op_type] += 1
    notes = []
    for reason, counts in sorted(operators.items(), key=lambda item: -item[1].total()):
        nodes = f"{counted(counts.total(), 'node')} ({listing(sorted(counts), 'and')})"
        notes.append(f"onnxruntime runs {nodes}: {reason}.")
    return notes[:_MAX_REASONS]
