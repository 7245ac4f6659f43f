"""Gathering along one axis, by indices that are computed as the model runs."""

from evo.compiler.codegen.arrays import Position
from evo.compiler.codegen.indices import Index, bounded
from evo.compiler.codegen.kernel import Kernel
from evo.compiler.codegen.vectors import I32, I64
from evo.compiler.kernels.loops import best_vector_axis, each_vector
from evo.compiler.kernels.output import Output
from evo.compiler.operations import Lookup


def emit(kernel: Kernel, operation: Lookup) -> None:
    output, (source, indices) = Output(kernel, operation), map(kernel.bind, operation.inputs)
    axis, code = operation.axis, kernel.code
    size = source.shape[axis]

    def look_up(position: Position) -> Index:
        given = code.sext(code.extract_element(indices.load_raw(position), I32(0)), I64)
        index = code.select(code.icmp_signed("<", given, I64(0)), code.add(given, I64(size)), given)
        is_outside = code.icmp_unsigned(">=", index, I64(size))
        kernel.give_up_if(is_outside)
        return bounded(code.select(is_outside, I64(0), index), 0, size - 1)

    # The lanes of a vector share one index.
    shared = [each for each, stride in enumerate(indices.strides) if not stride and each != axis]
    arrays = [*output.arrays, source]
    vector_axis = best_vector_axis(arrays, shared, kernel.target.lanes)
    for [position] in each_vector(kernel, arrays, vector_axis):
        values = source[*position[:axis], look_up(position), *position[axis + 1 :]]
        output.store([position], [values])
