"""3x3 convolutions by Winograd's method, which needs up to four times fewer multiplications.

For a block of image tiles it mixes the inputs, does one matrix product for each position in the
mixed tile, and mixes the products into outputs. The two intermediate arrays stay in the cache.

The method's rounding error is relative to a tile's largest value. So a tile is computed again,
directly, if one of its pixels is far smaller than that, as beside a blank area or a marker value.
"""

import functools
import math
from collections.abc import Iterator

import numpy as np
from llvmlite import ir

from evo._util.tensors import Array
from evo.compiler.codegen.indices import Index, Lanes
from evo.compiler.codegen.kernel import Kernel
from evo.compiler.codegen.vectors import I1, I32, Vector, vector_type
from evo.compiler.kernels.micro_kernels import (
    Tile,
    choose_micro_kernel,
    even_part,
    pack_panels,
    prefetch_next_panel,
)
from evo.compiler.kernels.output import Output
from evo.compiler.kernels.winograd_transforms import filter_matrix, mix_inputs, mix_products
from evo.compiler.operations import WinogradConvolution
from evo.compiler.target import L1_BYTES, L2_BYTES

_MAX_CONTRAST = 32  # of a tile's largest value over a pixel's; the error grows in proportion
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

        self.micro = choose_micro_kernel(
            kernel.target, self.tiles, self.filters, self.depth, padded=True
        )
        self.panel_width = self.micro.columns
        panels = math.ceil(self.filters / self.panel_width)
        most = max(_FILTERS_PER_GROUP // self.panel_width, 1)
        self.panels = max(n for n in range(1, most + 1) if panels % n == 0)  # in a group
        self.groups, self.group_width = panels // self.panels, self.panels * self.panel_width
        self.bands = self._bands_per_block()
        self.block = self.bands * self.micro.rows

        self.weights = kernel.constant(self._mixed_weights(operation.weights))
        self.bias = kernel.constant(pack_panels(operation.bias, 1, self.group_width))
        taps = operation.weights.transpose(0, 2, 3, 1).reshape(self.filters, -1)
        self.plain_weights = kernel.constant(pack_panels(taps, 1, self.group_width))
        self.direct_tile = kernel.scratch(self.height, self.width, self.lanes)
        # One spare row keeps the positions from falling into the same cache sets.
        padded_depth = self.depth + -self.depth % self.lanes
        self.mixed = kernel.scratch(self.positions, self.block + 1 - self.block % 2, padded_depth)
        self.products = kernel.scratch(
            self.positions, self.block + 1 - self.block % 2, self.group_width
        )

    def _bands_per_block(self) -> int:
        """A band is the image tiles of one register tile. Each block reads all the weights."""
        rows = self.micro.rows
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
            for _ in kernel.when(kernel.is_first_of_run(group)):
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
        kernel = self.kernel
        for position in kernel.loop(self.positions):
            for panel in kernel.loop(self.panels):
                for band in kernel.loop(self.bands):
                    # The last band may run past the last tile. Those rows are never stored.
                    first = block * self.block + band * self.micro.rows
                    for _ in kernel.within(first, 0, self.tiles):
                        self._multiply_band(group, position, panel, band)

    def _multiply_band(
        self, group: Index, position: Index, panel_in_group: Index, band: Index
    ) -> None:
        kernel, rows, columns = self.kernel, self.micro.rows, self.micro.parts(self.panel_width)
        panel = (group * self.positions + position) * self.panels + panel_in_group
        sums = Tile(self.micro, [kernel.number(0, self.lanes)] * (rows * len(columns)))

        def channels() -> Iterator[Index]:
            for channel in kernel.loop(self.depth, sums):
                yield channel
                prefetch_next_panel(self.weights, panel, band, self.bands, channel, self.depth)

        sums.multiply(
            channels(),
            lambda row, channel: self.mixed[position, band * rows + row, channel],
            lambda channel: [self.weights[panel, channel, part] for part in columns],
        )
        for number, total in enumerate(sums):
            row, column = divmod(number, len(columns))
            part = Lanes(panel_in_group * self.panel_width + column * self.lanes, self.lanes)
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
        tile = [value for row in zip(*columns, strict=True) for value in mix_products(row)]
        _, _, height, width = self.output.destination.shape
        ys = [kernel.clamp(top + n, height) for n in range(self.height)]
        xs = [kernel.clamp(left + n, width) for n in range(self.width)]
        inside = [(has_row, has_column) for _, has_row in ys for _, has_column in xs]
        for _ in kernel.when(self._is_inaccurate(tile, inside), tile):
            tile[:] = self._convolve_directly(group, whole, image, top, left)
        bias, filters = self.bias[group, whole], Lanes(first_filter + part.start, part.count)
        for row_number in range(self.height):
            row = tile[row_number * self.width :][: self.width]
            for y in kernel.within(top + row_number, 0, height):
                positions = [(image, filters, y, x) for x, _ in xs]
                values = self.output.evaluate(positions, [value + bias for value in row])
                for position, value, (_, is_inside) in zip(positions, values, xs, strict=True):
                    for _ in kernel.when(is_inside):
                        self.output.destination[position] = value

    def _is_inaccurate(
        self, tile: list[Vector], inside: list[tuple[ir.Value | None, ir.Value | None]]
    ) -> ir.Value:
        """Whether a tile is not finite, or has a pixel that is small in all these filters.

        `inside` says whether each pixel's row and column are in the image.
        """
        kernel, code, width = self.kernel, self.kernel.code, tile[0].width
        sizes = [value.intrinsic("fabs") for value in tile]
        # Sizes are in the same order as their bits, in which NaN is the largest.
        larger = functools.partial(kernel.call, f"llvm.umax.v{width}i32", vector_type(I32, width))
        bits = functools.reduce(larger, (size.bits() for size in sizes))
        bits = kernel.call(f"llvm.vector.reduce.umax.v{width}i32", I32, bits)
        largest = kernel.number(0).with_bits(bits)
        least = largest.fma(1 / _MAX_CONTRAST, largest * 0).resized(width)  # NaN unless finite
        small_pixels = []
        for size, conditions in zip(sizes, inside, strict=True):
            lanes = code.fcmp_unordered("<", size.value, least.value)
            is_small = kernel.call(f"llvm.vector.reduce.and.v{width}i1", I1, lanes)
            small_pixels.append(functools.reduce(code.and_, filter(None, conditions), is_small))
        return functools.reduce(code.or_, small_pixels)

    def _convolve_directly(
        self, group: Index, filters: Lanes, image: Index, top: Index, left: Index
    ) -> list[Vector]:
        """Return a tile's sums, row by row, by the textbook method."""
        kernel, (_, _, height, width) = self.kernel, self.source.shape
        lanes = Lanes(0, filters.count)
        for row in kernel.loop(self.height):
            sums = [kernel.number(0, lanes.width)] * self.width
            for tap in kernel.loop(9, sums):
                down, across = kernel.unravel(tap, (3, 3))
                for y in kernel.within(top + row + down - self.pads[0], 0, height, sums):
                    first = left + across - self.pads[1]
                    xs = [kernel.clamp(first + n, width) for n in range(self.width)]
                    for channel in kernel.loop(self.depth, sums):
                        weights = self.plain_weights[group, tap * self.depth + channel, filters]
                        for n, (x, is_inside) in enumerate(xs):
                            value = self.source[image, channel, y, x].zero_unless(is_inside)
                            sums[n] = value.fma(weights, sums[n])
            for column, total in enumerate(sums):
                self.direct_tile[row, column, lanes] = total
        return [self.direct_tile[*at, lanes] for at in np.ndindex(self.height, self.width)]
