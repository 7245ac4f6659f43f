"""Times each layer on the CPU, in Evo's own kernels or with onnxruntime's profiler."""

import json
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from evo._util.tensors import Tensors
from evo.backends.arithmetic import arithmetic_of
from evo.backends.native.runner import NativeRunner
from evo.backends.onnxruntime.graph_cache import open_session, optimise_model
from evo.backends.onnxruntime.options import run_options
from evo.backends.onnxruntime.sessions import Sessions
from evo.backends.protocols import Runner
from evo.backends.sizes.runner import SizedRunner
from evo.compiler.runtime.program import Flags
from evo.models.model import Model

_RUNS = 8
_SUFFIX = "_kernel_time"


@dataclass(frozen=True)
class LayerTime:
    name: str  # in the optimised graph, where a layer includes those fused into it
    op: str
    seconds: float


def measure_layer_times(
    model: Model, format: str, threads: int, feeds: Sequence[Tensors], runner: Runner | None
) -> tuple[LayerTime, ...]:
    """Return each layer's median time, slowest first, from `runner` if it has compiled code."""
    if isinstance(runner, SizedRunner):
        runner = runner.runner_for(feeds[0])
    if isinstance(runner, NativeRunner) and runner.stages:
        layers = _time_stages(runner, threads, feeds[0])
    else:
        layers = _time_onnxruntime(model, format, threads, feeds)
    totals = defaultdict[tuple[str, str], float](float)
    for name, op, seconds in layers:
        totals[name, op] += seconds
    merged = (LayerTime(*layer, seconds) for layer, seconds in totals.items())
    return tuple(sorted(merged, key=lambda layer: -layer.seconds))


def _time_stages(
    runner: NativeRunner, threads: int, feed: Tensors
) -> Iterator[tuple[str, str, float]]:
    """Yield the name, operator and seconds of each layer of a natively compiled model."""
    tensors = dict(feed)
    for stage in runner.stages:
        if isinstance(stage, Sessions):
            inputs = {spec.name: tensors[spec.name] for spec in stage.model.inputs}
            yield from _time_onnxruntime(stage.model, "FP32", threads, [inputs])
            tensors |= stage.run(inputs, threads, run_options())
        else:
            times = stage.time_layers(tensors, threads, _RUNS)
            for layer, seconds in zip(stage.program.layers, times, strict=True):
                yield layer.name, layer.op_type, seconds
            tensors |= stage.run(tensors, threads, Flags())


def _time_onnxruntime(
    model: Model, format: str, threads: int, feeds: Sequence[Tensors]
) -> Iterator[tuple[str, str, float]]:
    """Yield the name, operator and seconds of each layer, from onnxruntime's profiler."""
    graph = optimise_model(model, arithmetic_of(format))
    with tempfile.TemporaryDirectory() as folder:
        options = graph.options(threads)
        options.enable_profiling = True
        options.profile_file_prefix = str(Path(folder, "layers"))
        session = open_session(graph.path, options, model)
        for number in range(_RUNS):
            session.run(None, feeds[number % len(feeds)])
        events = json.loads(Path(session.end_profiling()).read_bytes())
    times = defaultdict[tuple[str, str], list[float]](list)
    for event in events:
        if event["cat"] == "Node" and event["name"].endswith(_SUFFIX):
            name = event["name"].removesuffix(_SUFFIX)
            times[name, event["args"]["op_name"]].append(event["dur"] / 1e6)
    for (name, op), durations in times.items():
        yield name.removesuffix("_nchwc"), op, statistics.median(durations)
