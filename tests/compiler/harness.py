"""Compiling a small model in this process, and holding it to onnxruntime."""

import dataclasses
import math
from pathlib import Path

import numpy as np
import onnxruntime as ort
import pytest

from evo.compiler import target as targets
from evo.compiler.assembly import build_program
from evo.compiler.errors import UnsupportedError
from evo.compiler.regions import partition
from evo.compiler.runtime.executable import Executable
from evo.compiler.runtime.pages import guarded_bytes
from evo.compiler.runtime.program import Flags

LANE_COUNTS = 16, 8, 4


def target_with(lanes):
    """This CPU, with another instruction set's lanes and registers. LLVM splits wide vectors."""
    try:
        host = targets.host_target()
    except UnsupportedError as error:
        pytest.skip(str(error))
    wanted = {16: targets.AVX512, 8: targets.AVX2, 4: targets.NEON}[lanes]
    if wanted is targets.AVX2 and host.triple == wanted.triple:
        return wanted
    return dataclasses.replace(wanted, triple=host.triple, cpu=host.cpu, features=host.features)


def lowered(model, quantisations=None):
    """The model as one region. Raises UnsupportedError if any node is declined."""
    parts = partition(model, quantisations or {}, min_region_macs=0)
    for place, reason in parts.reasons.items():
        raise UnsupportedError(f"{model.graph.node[place].op_type}: {reason}")
    [region] = parts.regions
    return region.graph


def compiled(model, folder, lanes=16):
    build_program(lowered(model), target_with(lanes), Path(folder))
    return Executable(Path(folder))


def guarded(shape, dtype, at_start=False):
    """An array that touches a page which faults: at its end, or else at its start."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = guarded_bytes(size + -size % 65536 if at_start else size)[:size]
    memory[:] = 0xFF  # NaN, which shows if an output is not written
    return memory.view(dtype).reshape(shape)


def run_guarded(executable, feed, threads=1, at_start=False):
    copies = {name: guarded(x.shape, x.dtype, at_start) for name, x in feed.items()}
    for name, x in feed.items():
        copies[name][...] = x
    outputs = executable.run(copies, threads, Flags(), lambda *kind: guarded(*kind, at_start))
    assert all(np.array_equal(copies[name], x, equal_nan=True) for name, x in feed.items())
    return outputs


def reference(model, feed):
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, feed), strict=True))


def assert_close(found, expected, tolerance=1e-4):
    """Each element, against the output's largest finite one."""
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        assert (found[name].shape, found[name].dtype) == (values.shape, values.dtype)
        largest = abs(values[np.isfinite(values)]).max(initial=0)
        np.testing.assert_allclose(found[name], values, rtol=0, atol=tolerance * largest + 1e-6)


def kernels_of(executable):
    return [layer.kernel for layer in executable.program.layers]
