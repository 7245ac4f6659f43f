"""A depthwise layer and the dense ones around it, computed a row at a time.

The tensors between them are only a few rows of scratch memory, so they never leave the cache.
"""

import math

from llvmlite import ir

from evo.compiler.codegen.indices import Index
from evo.compiler.codegen.kernel import Kernel
from evo.compiler.kernels.convolution import DirectConvolution
from evo.compiler.kernels.narrow_convolution import narrow_convolution
from evo.compiler.kernels.window import depthwise
from evo.compiler.operations import Band, Convolution, Depthwise, NarrowConvolution

# Each piece of work computes again the rows that it shares with the last. So a unit of work has at
# least this many new rows for each of those.
_NEW_ROWS_PER_SHARED = 4


def emit(kernel: Kernel, operation: Band) -> None:
    members = operation.members
    [middle] = (member for member in members if isinstance(member, Depthwise))
    rows, (batch, _, height, _) = middle.rows, middle.output.shape
    for member in members[:-1]:
        kernel.keep_rows(member.output, 1 if member is middle else rows.taps)
    before, after = (
        _dense(kernel, x) if isinstance(x, Convolution) else None for x in (members[0], members[-1])
    )
    window, shared = depthwise(kernel, middle), rows.taps - rows.stride if before else 0
    count = max(math.ceil(shared * _NEW_ROWS_PER_SHARED / rows.stride), 1)

    def compute_row(image: Index, y: Index, is_first: ir.Value) -> None:
        if before:
            for tap in kernel.loop(rows.taps):
                is_new = kernel.code.icmp_signed(">=", kernel.value(tap), kernel.value(shared))
                for _ in kernel.when(kernel.code.or_(is_new, is_first)):
                    needed = y * rows.stride + tap - rows.pad
                    for input_y in kernel.within(needed, 0, middle.inputs[0].shape[2]):
                        before.emit_row(image, input_y)
        window.emit_row(image, y)
        if after:
            after.emit_row(image, y)

    for image, band in kernel.parallel(batch, math.ceil(height / count)):
        starts = kernel.is_first_of_run(band)
        for row in kernel.loop(count):
            is_top = kernel.code.icmp_signed("==", kernel.value(row), kernel.value(0))
            for y in kernel.within(band * count + row, 0, height):
                compute_row(image, y, kernel.code.and_(starts, is_top))


def _dense(kernel: Kernel, operation: Convolution) -> DirectConvolution:
    if isinstance(operation, NarrowConvolution):
        return narrow_convolution(kernel, operation)
    return DirectConvolution(kernel, operation, operation.weights)
