"""3x3 convolutions by Winograd's method, which needs up to four times fewer multiplications.

For a block of image tiles it mixes the inputs, does one matrix product for each position in the
mixed tile, and mixes the products into outputs. The two intermediate arrays stay in the cache.
"""

import math
from collections.abc import Iterator

import numpy as np

from evo._util.tensors import Array
from evo.compiler.codegen.indices import Index, Lanes, split_lanes
from evo.compiler.codegen.kernel import Kernel
from evo.compiler.codegen.vectors import Vector
from evo.compiler.kernels.convolution import pack_panels
from evo.compiler.kernels.output import Output
from evo.compiler.kernels.tiles import accumulate, choose_tile, even_part, prefetch_next_panel
from evo.compiler.kernels.winograd_transforms import filter_matrix, mix_inputs, mix_products
from evo.compiler.operations import WinogradConvolution
from evo.compiler.runtime.program import Flag
from evo.compiler.target import L1_BYTES, L2_BYTES

_Grid = list[list[Vector]]
_LARGEST_RESULT = 2.0**18  # a trained network's are far smaller
_FILTERS_PER_GROUP = 64  # are finished together; threads can share a block by these groups


def emit(kernel: Kernel, operation: WinogradConvolution) -> None:
    _Winograd(kernel, operation).emit()


class _Winograd:
    def __init__(self, kernel: Kernel, operation: WinogradConvolution) -> None:
        self.kernel, self.lanes = kernel, kernel.target.lanes
        self.source, self.output = kernel.bind(operation.inputs[0]), Output(kernel, operation)
        self.pads = operation.rows.pad, operation.columns.pad
        self.height, self.width = operation.tile
        self.filters, self.depth = operation.weights.shape[:2]
        batch, _, rows, columns = operation.output.shape
        self.grid = batch, math.ceil(rows / self.height), math.ceil(columns / self.width)
        self.tiles = math.prod(self.grid)
        self.positions = (self.height + 2) * (self.width + 2)

        self.register_tile = choose_tile(
            kernel.target, self.tiles, self.filters, self.depth, padded=True
        )
        self.panel_width = self.register_tile.vectors * self.lanes
        panels = math.ceil(self.filters / self.panel_width)
        most = max(_FILTERS_PER_GROUP // self.panel_width, 1)
        self.panels = max(n for n in range(1, most + 1) if panels % n == 0)  # in a group
        self.groups, self.group_width = panels // self.panels, self.panels * self.panel_width
        self.bands = self._bands_per_block()
        self.block = self.bands * self.register_tile.rows

        self.weights = kernel.constant(self._mixed_weights(operation.weights))
        self.bias = kernel.constant(pack_panels(operation.bias, 1, self.group_width))
        # One spare row keeps the positions from falling into the same cache sets.
        padded_depth = self.depth + -self.depth % self.lanes
        self.mixed = kernel.scratch(self.positions, self.block + 1 - self.block % 2, padded_depth)
        self.products = kernel.scratch(
            self.positions, self.block + 1 - self.block % 2, self.group_width
        )

    def _bands_per_block(self) -> int:
        """A band is the image tiles of one register tile. Each block reads all the weights."""
        rows = self.register_tile.rows
        band_bytes = rows * self.positions * (self.depth + self.group_width) * 4
        weight_bytes = self.positions * self.depth * self.filters * 4
        room = L1_BYTES if weight_bytes <= L2_BYTES else 2 * L2_BYTES
        return even_part(math.ceil(self.tiles / rows), room // band_bytes)

    def _mixed_weights(self, weights: Array) -> Array:
        """Return them as (panel, depth, width), with the panels in the order of their use."""
        mix = np.kron(filter_matrix(self.height), filter_matrix(self.width))
        panels = pack_panels(weights.reshape(self.filters, self.depth, 9), 1, self.panel_width)
        by_group = panels.transpose(0, 2, 1, 3).reshape(self.groups, self.panels, 9, -1)
        mixed = np.empty((self.groups, self.positions, *by_group.shape[1::2]), np.float32)
        for group, taps in zip(mixed, by_group, strict=True):  # in float64, a little at a time
            group[...] = (mix @ taps).swapaxes(0, 1)
        return mixed.reshape(-1, self.depth, self.panel_width)

    def emit(self) -> None:
        kernel = self.kernel
        for block, group in kernel.parallel(math.ceil(self.tiles / self.block), self.groups):
            starts_block = kernel.code.icmp_signed("==", kernel.value(group), kernel.value(0))
            for _ in kernel.when(kernel.code.or_(starts_block, kernel.is_first_unit())):
                for slot, pixel in self._tiles_of(block):
                    self._mix_inputs(slot, *pixel)
            self._multiply(block, group)
            for filters in kernel.block(group, self.filters, self.group_width):
                for slot, pixel in self._tiles_of(block):
                    for part in kernel.blocks(filters.count, self.lanes):
                        self._mix_outputs(slot, group, part, filters.start, *pixel)

    def _tiles_of(self, block: Index) -> Iterator[tuple[Index, tuple[Index, Index, Index]]]:
        """Loop over a block, giving each tile's place in it and its first output pixel."""
        for slot in self.kernel.loop(self.block):
            for tile in self.kernel.within(block * self.block + slot, 0, self.tiles):
                image, row, column = self.kernel.unravel(tile, self.grid)
                yield slot, (image, row * self.height, column * self.width)

    def _mix_inputs(self, slot: Index, image: Index, top: Index, left: Index) -> None:
        kernel, (_, _, height, width) = self.kernel, self.source.shape
        ys = [kernel.clamp(top + n - self.pads[0], height) for n in range(self.height + 2)]
        xs = [kernel.clamp(left + n - self.pads[1], width) for n in range(self.width + 2)]
        for channels in kernel.blocks(self.depth, self.lanes):
            rows = []
            for y, has_row in ys:
                row = [self.source[image, channels, y, x].zero_unless(has) for x, has in xs]
                for x, _ in xs[2:]:  # the columns that the next tile does not share
                    self.source.prefetch_beyond((image, channels, y, x), 3, self.width)
                rows.append([value.zero_unless(has_row) for value in mix_inputs(row)])
            whole = Lanes(channels.start, channels.width)
            for x, column in enumerate(zip(*rows, strict=True)):
                for y, value in enumerate(mix_inputs(column)):
                    self.mixed[y * (self.width + 2) + x, slot, whole] = value

    def _multiply(self, block: Index, group: Index) -> None:
        kernel, rows = self.kernel, self.register_tile.rows
        columns = split_lanes(0, self.panel_width, self.lanes)
        for position in kernel.loop(self.positions):
            for panel_in_group in kernel.loop(self.panels):
                panel = (group * self.positions + position) * self.panels + panel_in_group
                for band in kernel.loop(self.bands):
                    # The last band may run past the last tile. Those rows are never stored.
                    for _ in kernel.within(block * self.block + band * rows, 0, self.tiles):
                        sums = [kernel.number(0, self.lanes)] * (rows * len(columns))
                        for channel in kernel.loop(self.depth, sums):
                            weights = [self.weights[panel, channel, part] for part in columns]
                            for row in range(rows):
                                value = self.mixed[position, band * rows + row, channel]
                                accumulate(sums, row, value, weights)
                            prefetch_next_panel(
                                self.weights, panel, band, self.bands, channel, self.depth
                            )
                        for number, total in enumerate(sums):
                            row, column = divmod(number, len(columns))
                            first = panel_in_group * self.panel_width + column * self.lanes
                            part = Lanes(first, self.lanes)
                            self.products[position, band * rows + row, part] = total

    def _mix_outputs(
        self,
        slot: Index,
        group: Index,
        part: Lanes,
        first_filter: Index,
        image: Index,
        top: Index,
        left: Index,
    ) -> None:
        kernel, whole, side = self.kernel, Lanes(part.start, part.width), self.width + 2
        columns = [
            mix_products([self.products[y * side + x, slot, whole] for y in range(self.height + 2)])
            for x in range(side)
        ]
        tile = [mix_products(row) for row in zip(*columns, strict=True)]
        self._flag_if_out_of_range(tile)
        bias, filters = self.bias[group, whole], Lanes(first_filter + part.start, part.count)
        _, _, height, width = self.output.destination.shape
        xs = [kernel.clamp(left + n, width) for n in range(self.width)]
        for row_number, row in enumerate(tile):
            for y in kernel.within(top + row_number, 0, height):
                positions = [(image, filters, y, x) for x, _ in xs]
                values = self.output.evaluate(positions, [value + bias for value in row])
                for position, value, (_, is_inside) in zip(positions, values, xs, strict=True):
                    for _ in kernel.when(is_inside):
                        self.output.destination[position] = value

    def _flag_if_out_of_range(self, tile: _Grid) -> None:
        """A NaN, or a huge marker value, spoils its whole tile. That frame needs another method.

        Every input of a tile reaches at least one of its corners.
        """
        kernel = self.kernel
        corners = ((tile[0][0] + tile[0][-1]) + (tile[-1][0] + tile[-1][-1])).intrinsic("fabs")
        limit = kernel.number(_LARGEST_RESULT, corners.width)
        lanes = kernel.code.fcmp_unordered(">", corners.value, limit.value)
        name = f"llvm.vector.reduce.or.v{corners.width}i1"
        for _ in kernel.when(kernel.call(name, lanes.type.element, lanes)):
            kernel.raise_flag(Flag.OUT_OF_RANGE)
