"""The product of two variable matrices, as in attention. Neither is packed."""

import math

from evo.compiler.codegen.indices import split_lanes
from evo.compiler.codegen.kernel import Kernel
from evo.compiler.kernels.output import Output
from evo.compiler.kernels.tiles import accumulate, choose_tile
from evo.compiler.operations import MatrixProduct


def emit(kernel: Kernel, operation: MatrixProduct) -> None:
    output, (left, right) = Output(kernel, operation), map(kernel.bind, operation.inputs)
    *batches, height, width = operation.output.shape
    depth, lanes = left.shape[-1], kernel.target.lanes
    tile = choose_tile(kernel.target, height, width, depth)
    panel_width = tile.vectors * lanes
    units = *batches, math.ceil(width / panel_width), math.ceil(height / tile.rows)
    for *batch, panel, band in kernel.parallel(*units):
        for panel_columns in kernel.block(panel, width, panel_width):
            columns = split_lanes(*panel_columns, lanes)
            for top, rows in kernel.block(band, height, tile.rows):
                sums = [kernel.number(0, part.width) for part in columns] * rows
                for step in kernel.loop(depth, sums):
                    factors = [right[*batch, step, part].resized(part.width) for part in columns]
                    for row in range(rows):
                        accumulate(sums, row, left[*batch, top + row, step], factors)
                output.store_tile(sums, columns, lambda row, part: (*batch, top + row, part))  # noqa: B023
