"""Dense and grouped convolutions by the direct method.

The weights are cut into panels, each as wide as a register tile. The image is cut into blocks of
tiles that fit the cache, and every panel is applied to a block before the next block is read.
"""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from evo.compiler.codegen.arrays import StridedArray, merge_axes
from evo.compiler.codegen.indices import Index, Lanes, split_lanes
from evo.compiler.codegen.kernel import Kernel
from evo.compiler.codegen.vectors import Vector, concatenate
from evo.compiler.kernels.edges import TileRun, tile_runs
from evo.compiler.kernels.output import Output
from evo.compiler.kernels.tiles import accumulate, choose_tile, even_part, prefetch_next_panel
from evo.compiler.operations import CHANNELS, Convolution, Sweep
from evo.compiler.target import CACHE_LINE_BYTES, L1_BYTES, L2_BYTES
from evo.tensors import Array

_MAX_UNROLLED_STEPS = 4
_FOLD_COST = 4  # instructions to add up one pair of vectors by halves
_MIN_PREFETCHED_BYTES = 64 * 1024


def emit(kernel: Kernel, operation: Convolution) -> None:
    _DirectConvolution(kernel, operation).emit()


def pack_panels(values: Array, groups: int, width: int) -> Array:
    """Rearrange (filters, ...) into (panels, ..., width), padding each group with zeros."""
    grouped = values.reshape(groups, -1, *values.shape[1:])
    padding = [(0, 0), (0, -grouped.shape[1] % width), *[(0, 0)] * (values.ndim - 1)]
    return np.moveaxis(np.pad(grouped, padding).reshape(-1, width, *values.shape[1:]), 1, -1)


class _DirectConvolution:
    def __init__(self, kernel: Kernel, operation: Convolution) -> None:
        self.kernel, self.rows, self.columns = kernel, operation.rows, operation.columns
        self.source, self.output = kernel.bind(operation.inputs[0]), Output(kernel, operation)
        self.groups, self.depth = operation.groups, operation.weights.shape[1]
        self.filters = len(operation.weights) // self.groups  # in a group
        same_size = self.source.shape[2:] == self.output.destination.shape[2:]
        if self.rows == self.columns == Sweep() and same_size:
            for outer in 2, 0:  # so that tiles can run across the ends of rows
                merge_axes([self.source, *self.output.arrays], outer, 3)

        batch, _, height, width = self.output.destination.shape
        self.fold = self._choose_fold(operation.weights[0].size)
        self.steps = operation.weights[0].size // self.fold
        self.tile = choose_tile(kernel.target, width, self.filters * self.fold, self.steps)
        self.grid = batch, height, math.ceil(width / self.tile.rows)
        lanes = min(
            self.tile.vectors * kernel.target.lanes, Lanes(0, self.filters * self.fold).width
        )
        self.panel_filters = lanes // self.fold
        self.panels = math.ceil(self.filters / self.panel_filters)  # in a group
        by_tap = operation.weights.transpose(0, 2, 3, 1)
        self.weights = self._pack(by_tap.reshape(*by_tap.shape[:3], -1, self.fold))
        self.bias = self._pack(np.pad(operation.bias[:, None], [(0, 0), (0, self.fold - 1)]))
        self.block = self._tiles_per_block(operation.weights.nbytes)
        self.prefetches = operation.weights.nbytes >= _MIN_PREFETCHED_BYTES and self.block > 1

    def _choose_fold(self, depth: int) -> int:
        """How many neighbouring input channels each step takes at once.

        With few filters, most lanes would be idle. So each filter gets several lanes, each lane
        sums its own share of the channels, and they are added up at the end.
        """
        lanes = self.kernel.target.lanes

        def instructions(fold: int) -> float:
            vectors = math.ceil(self.filters * fold / lanes)
            return vectors * depth / fold + _FOLD_COST * (vectors - 1 + math.log2(fold)) * (
                fold > 1
            )

        folds = [2**n for n in range(lanes.bit_length()) if self.depth % 2**n == 0]
        return min(folds, key=instructions) if self.source.strides[CHANNELS] == 1 else 1

    def _pack(self, values: Array) -> StridedArray:
        """Store (filters, ..., fold) as (panels, ..., lanes)."""
        panels = pack_panels(values, self.groups, self.panel_filters).swapaxes(-1, -2)
        return self.kernel.constant(panels.reshape(*panels.shape[:-2], -1))

    def _tiles_per_block(self, weight_bytes: int) -> int:
        if weight_bytes <= L1_BYTES or self.groups * self.panels == 1:
            return 1
        tile_bytes = self.tile.rows * self.rows.stride * self.columns.stride * self.depth * 4
        # Weights that fit the second cache are cheap to read again, so the block can stay small.
        room = L2_BYTES // 8 if weight_bytes <= L2_BYTES // 2 else L2_BYTES
        return even_part(math.prod(self.grid), max(room // tile_bytes, 4))

    def emit(self) -> None:
        kernel, tiles = self.kernel, math.prod(self.grid)
        width = self.output.destination.shape[3]
        runs = list(tile_runs(self.columns, self.source.shape[3], width, self.tile.rows))
        units = math.ceil(tiles / self.block), self.groups, self.panels, self.block
        for block, group, panel, self.tile_in_block in kernel.parallel(*units):
            for tile in kernel.within(block * self.block + self.tile_in_block, 0, tiles):
                image, y, tile_in_row = kernel.unravel(tile, self.grid)
                for filters in kernel.block(panel, self.filters, self.panel_filters):
                    for run in runs:
                        for number in kernel.within(tile_in_row, run.first, run.first + run.count):
                            pixel = image, y, number * self.tile.rows
                            self._tile(pixel, run, group, group * self.panels + panel, filters)

    def _tile(
        self, pixel: tuple[Index, ...], run: TileRun, group: Index, panel: Index, filters: Lanes
    ) -> None:
        """Compute one register tile, whose first output pixel is at (image, y, x)."""
        kernel, rows, columns, (image, y, x) = self.kernel, self.rows, self.columns, pixel
        lanes, fold = kernel.target.lanes, self.fold
        in_panel = [Lanes(n.start, n.width) for n in split_lanes(0, filters.count * fold, lanes)]
        sums = [self.bias[panel, part] for part in in_panel] * run.pixels
        for tap_y in kernel.loop(rows.taps, sums):
            unchecked_y = y * rows.stride + tap_y * rows.dilation - rows.pad
            for input_y in kernel.within(unchecked_y, 0, self.source.shape[2], sums):
                later = input_y + rows.stride, x * columns.stride
                self._prefetch_planes(image, *later, run.pixels * columns.stride)
                for tap_x, pixels, step in self._row_of_taps(run, sums):
                    first_x = x * columns.stride + tap_x * columns.dilation - columns.pad
                    row = image, Lanes(group * self.depth + step * fold, fold), input_y
                    weights = [self.weights[panel, tap_y, tap_x, step, part] for part in in_panel]
                    for number in pixels:
                        inputs = self.source[*row, first_x + number * columns.stride]
                        accumulate(sums, number, inputs, weights)
                    if self.prefetches:
                        step += (tap_y * columns.taps + tap_x) * (self.depth // fold)
                        place = panel, self.tile_in_block, self.block, step, self.steps
                        prefetch_next_panel(self.weights, *place)
        outputs = split_lanes(group * self.filters + filters.start, filters.count, lanes)
        if fold > 1:
            by_pixel = (sums[n : n + len(in_panel)] for n in range(0, len(sums), len(in_panel)))
            sums = [total for row_sums in by_pixel for total in self._unfold(row_sums, outputs)]
        self.output.store_tile(sums, outputs, lambda number, part: (image, part, y, x + number))

    def _row_of_taps(
        self, run: TileRun, sums: list[Vector]
    ) -> Iterator[tuple[Index, range, Index]]:
        """Loop over the taps in one row of the window, and over the steps through the channels."""
        kernel, first, steps = self.kernel, 0, self.depth // self.fold
        for pixels, alike in itertools.groupby(run.inside):
            count = sum(1 for _ in alike)
            for tap in kernel.loop(count if pixels else 0, sums):
                unrolled = steps <= _MAX_UNROLLED_STEPS
                for step in range(steps) if unrolled else kernel.loop(steps, sums):
                    yield first + tap, pixels, step
            first += count

    def _prefetch_planes(self, image: Index, y: Index, x: Index, pixels: int) -> None:
        """Fetch a later row of a planar input, which has too many streams for the CPU to follow."""
        source = self.source
        if source.strides[3] == 1 and source.shape[CHANNELS] <= _MAX_UNROLLED_STEPS:
            size = source.dtype.itemsize
            row = image * source.strides[0] + y * source.strides[2] + x
            for plane in range(source.shape[CHANNELS]):
                for line in range(0, pixels * size, CACHE_LINE_BYTES):
                    source.prefetch((row + plane * source.strides[CHANNELS]) * size + line)

    def _unfold(self, sums: list[Vector], outputs: list[Lanes]) -> list[Vector]:
        """Add up each filter's lanes."""
        total = concatenate([vector.resized(sums[0].width) for vector in sums])
        for _ in range(self.fold.bit_length() - 1):
            total = total.pick(range(0, total.width, 2)) + total.pick(range(1, total.width, 2))
        starts = range(0, total.width, self.kernel.target.lanes)
        return [total.pick(range(n, n + x.width)) for n, x in zip(starts, outputs, strict=False)]
