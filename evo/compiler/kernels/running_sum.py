"""Cumulative sums along the last axis."""

from evo.compiler.codegen.kernel import Kernel
from evo.compiler.kernels.output import Output
from evo.compiler.operations import RunningSum


def emit(kernel: Kernel, operation: RunningSum) -> None:
    output, source = Output(kernel, operation), kernel.bind(operation.inputs[0])
    *rows, length = operation.output.shape
    for row in kernel.parallel(*rows):
        total = [kernel.number(0)]
        for place in kernel.loop(length, total):
            before = total[0]
            total[0] = before + source[*row, place]
            output.store([(*row, place)], [before if operation.is_exclusive else total[0]])
