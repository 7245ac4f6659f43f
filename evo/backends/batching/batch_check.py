"""Finds a form of a model in which a batch gives each frame what it would get alone.

Random frames are run alone and together, by onnxruntime on the CPU. Every layer is compared as well
as the outputs, since a threshold near the end can hide that frames were mixed before it. The
verdict is cached.
"""

import contextlib
import json
import re
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import onnxruntime as ort

from evo import cache
from evo._util.tensors import Array, Tensors, TensorSpec
from evo.backends.batching.stacking import stack, unstack
from evo.backends.failures import device_error, is_resource_failure
from evo.backends.onnxruntime.options import Level, cpu_session, run_options, session_options
from evo.backends.overflow import ignoring_overflow
from evo.backends.protocols import BatchRunner, Runner
from evo.models.model import Model, open_model

if TYPE_CHECKING:
    from onnx import GraphProto, ModelProto

# The range of each trial frame's values. A model may take normalised values or raw pixels, and
# may be blind to the other kind. Each kind is a batch of its own, so that neither drowns the other.
_NORMALISED = ((0.0, 1.0), (0.0, 0.25), (-1.0, 1.0))
_PIXELS = ((0.0, 255.0), (64.0, 192.0))
_TRIAL_BATCHES = slice(len(_NORMALISED)), slice(len(_NORMALISED), None)
_FREE_SIZES = (224, 32, 4, 1)  # for the axes whose sizes are not known at opening
_MOST_FREE_VALUES = 2**20  # that one input's free axes may span together
# As a share of an output's largest value. A device may choose other kernels for a batch.
_CPU_TOLERANCE = 1e-5
_DEVICE_TOLERANCES = {"FP32": 1e-3}
_NARROW_TOLERANCE = 0.05


class CannotBatchError(Exception):
    """Its message says why, as a clause that can follow "because"."""


def batchable_form(model: Model) -> Model:
    """Return the model, or a copy with a free batch axis. Raises CannotBatchError if neither works.

    Raises DeviceError, and caches nothing, if memory or threads run out.
    """
    _check_signature(model)

    def build(folder: Path) -> None:
        try:
            _verify_or_rewrite(model, folder / "model.onnx")
            reason = None
        except CannotBatchError as error:
            reason = str(error)
        (folder / "verdict.json").write_text(json.dumps(reason))

    key = cache.key_of(model.fingerprint, _trial_shapes(model))
    folder = cache.entry("batched", key, build, model.lease)
    if reason := json.loads((folder / "verdict.json").read_bytes()):
        raise CannotBatchError(reason)
    rewritten = folder / "model.onnx"
    return open_model(rewritten) if rewritten.exists() else model


def check_device(
    model: Model, format: str, runner: Runner, batches: BatchRunner, units: int
) -> None:
    """Raise CannotBatchError unless a device's batch is close to its own single runs."""
    feeds = _trial_feeds(model, _NORMALISED)  # raw pixels could overflow FP16
    try:
        with ignoring_overflow():
            alone = [runner.call(feed, units, np.inf).run() for feed in feeds]
            together = batches.call(feeds, units, np.inf).run()
    except Exception as error:  # a driver raises anything
        raise CannotBatchError(f"a trial batch failed on it: {_shorten(error)}") from None
    _compare_outputs(together, alone, _DEVICE_TOLERANCES.get(format, _NARROW_TOLERANCE))


def _check_signature(model: Model) -> None:
    """Raise unless every input and output is a tensor of numbers, and every input has one row."""
    for spec in *model.inputs, *model.outputs:
        if spec.dtype.kind == "O":
            raise CannotBatchError(f"the model's {spec.name!r} is not a tensor of numbers")
    if not model.inputs:
        raise CannotBatchError("the model has no input")
    for spec in model.inputs:
        if not spec.shape or not spec.fits((1, *_fill(spec.shape[1:], 1))):
            raise CannotBatchError(f"the first axis of the input {spec} is neither 1 nor free")


def _verify_or_rewrite(model: Model, path: Path) -> None:
    """Return if the model takes batches as it is. If a rewritten one does, save that at `path`."""
    from evo.graph import graphs, onnx_files
    from evo.graph.frame_tensors import find_batch_hazard
    from evo.graph.passes.free_batch import free_batch

    graph = _load_inlined(model)
    if hazard := find_batch_hazard(graph.graph):
        raise CannotBatchError(hazard)
    needs_rewriting = _declares_one_frame(graph.graph)
    feeds = _trial_feeds(model, _NORMALISED + _PIXELS)
    expected = _run(graph, feeds, "the model rejects a random frame, so no batch can be checked")
    for outputs in expected:
        for name, array in outputs.items():
            if array.shape[:1] != (1,):
                raise CannotBatchError(
                    f"the output {name!r} has the shape {array.shape}, and not one row for a frame"
                )
    if not needs_rewriting:
        with contextlib.suppress(CannotBatchError):  # its layers may still assume one frame
            _verify(_load_inlined(model), feeds, expected)
            return
    graph = _load_inlined(model)
    free_batch(graph)
    _verify(graphs.copy(graph), feeds, expected)
    onnx_files.save(graph, path)


def _load_inlined(model: Model) -> "ModelProto":
    """Load a graph with its functions written out, so that their nodes are checked too."""
    from onnx import inliner

    from evo.graph.passes.node_names import name_nodes

    graph = model.load_graph()
    if not graph.functions:
        return graph
    try:
        graph = inliner.inline_local_functions(graph)
    except Exception as error:  # onnx's errors, and protobuf's for a graph over 2 GB
        if is_resource_failure(error):
            raise device_error("onnx", error) from None
    if graph.functions:
        raise CannotBatchError(f"its function {graph.functions[0].name} cannot be checked")
    name_nodes(graph.graph)
    return graph


def _declares_one_frame(graph: "GraphProto") -> bool:
    """Whether a shape that is declared for a frame's values may hold a batch of 1.

    Freeing only a model's inputs leaves such shapes behind. The trial pays them no heed, but an
    optimiser turns them into constants.
    """
    from evo.graph.frame_tensors import frame_tensors

    from_frame = frame_tensors(graph)
    firsts = [value.type.tensor_type.shape.dim[0] for value in graph.input]
    batch_axes = [dim for dim in firsts if not dim.dim_value]
    for value in *graph.input, *graph.output, *graph.value_info:
        dims = value.type.tensor_type.shape.dim
        if value.name in from_frame and dims and dims[0] not in batch_axes:
            sizes = [dim.dim_value for dim in dims]  # 0 if free
            if 1 in sizes or all(sizes):
                return True
    return False


def _verify(graph: "ModelProto", feeds: Sequence[Tensors], expected: Sequence[Tensors]) -> None:
    """Raise unless a batch keeps the frames apart in every layer, and gives these outputs."""
    from evo.graph.frame_tensors import add_totals

    totals = add_totals(graph.graph)
    batches = [stack(feeds[part]) for part in _TRIAL_BATCHES]
    runs = _run(graph, [*feeds, *batches], "the model cannot run several frames")
    alone = runs[: len(feeds)]
    for part, together in zip(_TRIAL_BATCHES, runs[len(feeds) :], strict=True):
        for name, node in totals.items():
            summed = sum(outputs[name] for outputs in alone[part])
            if not np.isclose(together.pop(name), summed, rtol=1e-3, atol=1e-6, equal_nan=True):
                raise CannotBatchError(
                    f"its node {node.name} ({node.op_type}) would mix the frames"
                )
        count = len(feeds[part])
        for name, array in together.items():
            if array.shape[:1] != (count,):
                raise CannotBatchError(f"the output {name!r} would not have a row for each frame")
        _compare_outputs(unstack(together, count), expected[part], _CPU_TOLERANCE)


def _compare_outputs(
    together: Sequence[Tensors], alone: Sequence[Tensors], tolerance: float
) -> None:
    for found, expected in zip(together, alone, strict=True):
        for name, array in expected.items():
            if not _is_close(found[name], array, tolerance):
                raise CannotBatchError(f"a trial batch changed the output {name!r}")


def _is_close(found: Array, expected: Array, tolerance: float) -> bool:
    if found.shape != expected.shape:
        return False
    found, expected = found.astype(np.float64), expected.astype(np.float64)
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    return np.allclose(found, expected, rtol=1e-3, atol=tolerance * largest, equal_nan=True)


def _run(graph: "ModelProto", feeds: Sequence[Tensors], on_failure: str) -> list[Tensors]:
    """Run each feed through a graph as it is written. This empties `graph`."""
    from evo.graph import onnx_files

    names = [value.name for value in graph.graph.output]
    options = session_options(1, Level.ORT_DISABLE_ALL, exact_8_bit=False)
    # The default order would compute the totals last, and keep every layer's output until then.
    options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
    with cache.scratch_folder() as scratch:
        onnx_files.save(graph, scratch / "model.onnx")
        try:
            session = cpu_session(scratch / "model.onnx", options)
            runs = [session.run(names, feed, run_options()) for feed in feeds]
        except Exception as error:  # onnxruntime's errors derive from Exception alone
            if is_resource_failure(error):
                raise device_error("onnxruntime", error) from None
            raise CannotBatchError(f"{on_failure}: {_shorten(error)}") from None
    return [dict(zip(names, values, strict=True)) for values in runs]


def _trial_shapes(model: Model) -> dict[str, tuple[int, ...]]:
    rows = {spec.name: (spec.shape or ())[1:] for spec in model.inputs}
    free_axes = max(sum(not isinstance(size, int) for size in row) for row in rows.values())
    free_size = next(size for size in _FREE_SIZES if size**free_axes <= _MOST_FREE_VALUES)
    filled = {name: (1, *_fill(row, free_size)) for name, row in rows.items()}
    return model.expected_shapes() or filled


def _fill(sizes: Sequence[int | str | None], free_size: int) -> list[int]:
    return [size if isinstance(size, int) else free_size for size in sizes]


def _trial_feeds(model: Model, ranges: Sequence[tuple[float, float]]) -> list[Tensors]:
    """Return a random frame for each range of values."""
    shapes, random = _trial_shapes(model), np.random.default_rng(0)

    def tensor(spec: TensorSpec, low: float, high: float) -> Array:
        if spec.dtype == np.uint8:  # pixels
            low, high = 0, 256 * min(high, 1)
        elif spec.dtype.kind in "iub":  # perhaps indices, of which 0 and 1 are the safest
            low, high = 0, 2
        return random.uniform(low, high, shapes[spec.name]).astype(spec.dtype)

    return [{spec.name: tensor(spec, *limits) for spec in model.inputs} for limits in ranges]


def _shorten(error: Exception) -> str:
    """Return the gist of an error: the node that onnxruntime names, or else its first words."""
    if node := re.search(r"running (\w+) node\. Name:'([^']*)'", str(error)):
        return f"its node {node[2]} ({node[1]}) fails"
    return textwrap.shorten(str(error), 200, placeholder=" ...").rstrip(". ") or repr(error)
