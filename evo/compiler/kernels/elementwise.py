"""Element-wise arithmetic, copies and changes of layout."""

from evo.compiler.codegen.kernel import Kernel
from evo.compiler.kernels.loops import best_vector_axis, each_vector, merge_contiguous
from evo.compiler.kernels.output import Output
from evo.compiler.operations import Elementwise


def emit(kernel: Kernel, operation: Elementwise) -> None:
    output, axes = Output(kernel, operation), range(operation.output.rank)
    merge_contiguous(output.arrays, axes)
    vector_axis = best_vector_axis(output.arrays, axes, kernel.target.lanes)
    for positions in each_vector(kernel, output.arrays, vector_axis, output.vectors_at_once):
        output.store(positions)
