"""Each layer's measured time on the CPU, from onnxruntime's profiler."""

import json
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from evo.devices.arithmetic import arithmetic_of
from evo.devices.optimised import open_session, optimised
from evo.models.model import Model
from evo.tensors import Tensors

_RUNS = 8
_SUFFIX = "_kernel_time"


@dataclass(frozen=True)
class LayerTime:
    name: str  # in the optimised graph, where a layer includes those fused into it
    op: str
    seconds: float


def layer_times(
    model: Model, format: str, threads: int, feeds: Sequence[Tensors]
) -> tuple[LayerTime, ...]:
    """Medians, the slowest first."""
    graph = optimised(model, arithmetic_of(format))
    with tempfile.TemporaryDirectory() as folder:
        options = graph.options(threads)
        options.enable_profiling, options.profile_file_prefix = True, str(Path(folder, "layers"))
        session = open_session(graph.path, options, model)
        for number in range(_RUNS):
            session.run(None, feeds[number % len(feeds)])
        events = json.loads(Path(session.end_profiling()).read_bytes())
    times = defaultdict[tuple[str, str], list[float]](list)
    for event in events:
        if event["cat"] == "Node" and event["name"].endswith(_SUFFIX):
            name = event["name"].removesuffix(_SUFFIX)
            times[name, event["args"]["op_name"]].append(event["dur"] / 1e6)
    totals = defaultdict[tuple[str, str], float](float)
    for (name, op), each in times.items():
        totals[name.removesuffix("_nchwc"), op] += statistics.median(each)
    layers = (LayerTime(*layer, seconds) for layer, seconds in totals.items())
    return tuple(sorted(layers, key=lambda layer: -layer.seconds))
