"""Interpolation and gathering along one axis, by a table of positions and weights."""

import numpy as np

from evo.compiler.codegen.indices import Index, bounded
from evo.compiler.codegen.kernel import Kernel
from evo.compiler.codegen.vectors import I32, I64
from evo.compiler.kernels.loops import best_vector_axis, each_vector
from evo.compiler.kernels.output import Output
from evo.compiler.operations import Resample
from evo.compiler.runtime.program import Segment


def emit(kernel: Kernel, operation: Resample) -> None:
    output, source = Output(kernel, operation), kernel.bind(operation.inputs[0])
    axis, taps = operation.axis, operation.positions.shape[1]
    table = kernel.constant(operation.positions.astype(np.int32), Segment.CODE)
    weights = None if operation.weights is None else kernel.constant(operation.weights)
    arrays = [*output.arrays, source]
    other_axes = [each for each in range(operation.output.rank) if each != axis]

    def look_up(row: Index, tap: int) -> Index:
        entry = kernel.code.extract_element(table.load_raw((row, tap)), I32(0))
        low, high = int(operation.positions.min()), int(operation.positions.max())
        return bounded(kernel.code.sext(entry, I64), low, high)

    vector_axis = best_vector_axis(arrays, other_axes, kernel.target.lanes)
    for [position] in each_vector(kernel, arrays, vector_axis):
        before, row, after = position[:axis], position[axis], position[axis + 1 :]
        assert not isinstance(row, tuple)
        values = [source[*before, look_up(row, tap), *after] for tap in range(taps)]
        if weights:
            values = [value * weights[row, tap] for tap, value in enumerate(values)]
        output.store([position], [sum(values[1:], start=values[0])])
