"""Measures whether bfloat16 is worth using. Some CPUs have the instruction, and run it slowly."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from evo._util.timing import relative_times
from evo.compiler.algorithms import Options
from evo.compiler.assembly import build_program
from evo.compiler.dot_products import BFLOAT16_PAIRS
from evo.compiler.lowering.graph_builder import GraphBuilder, new_view
from evo.compiler.operations import Convolution, Graph
from evo.compiler.runtime.executable import Executable
from evo.compiler.runtime.program import Flags
from evo.compiler.target import Target

_PIXELS, _CHANNELS, _TIMING_SECONDS = 784, 256, 0.1
_MIN_GAIN = 1.3  # on this ideal layer, since a real network also pays for conversions


def is_bfloat16_faster(target: Target, scratch_folder: Path) -> bool:
    """Time one cache-sized layer both ways, in interleaved pairs."""
    if BFLOAT16_PAIRS not in target.dot_products:
        return False
    builder, shape = GraphBuilder(), (1, 1, _PIXELS, _CHANNELS)
    x, y = new_view(shape), new_view(shape)
    weights, bias = (
        np.ones((_CHANNELS, _CHANNELS, 1, 1), np.float32),
        np.ones(_CHANNELS, np.float32),
    )
    images = (view.transpose((0, 3, 1, 2)) for view in (y, x))
    builder.add(Convolution, *images, weights=weights, bias=bias)
    graph, feed = (
        Graph({"x": x.tensor}, {"y": y.tensor}, builder.operations),
        {"x": np.ones(shape, "f")},
    )

    executables = []
    with tempfile.TemporaryDirectory(dir=scratch_folder) as scratch:
        for options in Options(), Options(bfloat16="all"):
            build_program(graph, target, folder := Path(scratch, options.bfloat16), options)
            executables.append(Executable(folder))
    calls = {x: partial(x.run, feed, 1, Flags()) for x in executables}
    narrow = relative_times(calls, _TIMING_SECONDS)[executables[1]]
    return 1 / narrow >= _MIN_GAIN
