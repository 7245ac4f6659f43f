"""The product of two variable matrices. Neither is packed."""

import math
from collections.abc import Sequence

from evo.compiler.codegen.indices import Index, Lanes, split_lanes
from evo.compiler.codegen.kernel import Kernel
from evo.compiler.kernels.micro_kernels import Tile, choose_micro_kernel
from evo.compiler.kernels.output import Output
from evo.compiler.operations import MatrixProduct


def emit(kernel: Kernel, operation: MatrixProduct) -> None:
    output, (left, right) = Output(kernel, operation), map(kernel.bind, operation.inputs)
    *batches, height, width = operation.output.shape
    depth = left.shape[-1]
    micro = choose_micro_kernel(kernel.target, height, width, depth)

    def emit_tile(batch: Sequence[Index], top: Index, rows: int, columns: list[Lanes]) -> None:
        sums = Tile(micro, [kernel.number(0, part.width) for part in columns] * rows)
        sums.multiply(
            kernel.loop(depth, sums),
            lambda row, step: left[*batch, top + row, step],
            lambda step: [right[*batch, step, part].resized(part.width) for part in columns],
        )
        output.store_tile(sums, columns, lambda row, part: (*batch, top + row, part))

    units = *batches, math.ceil(width / micro.columns), math.ceil(height / micro.rows)
    for *batch, panel, band in kernel.parallel(*units):
        for columns in kernel.block(panel, width, micro.columns):
            for top, rows in kernel.block(band, height, micro.rows):
                emit_tile(batch, top, rows, split_lanes(*columns, micro.lanes))
