"""Dense and grouped convolutions by the direct method.

The weights are cut into panels, each as wide as a register tile. The image is cut into blocks of
tiles that fit the cache, and every panel is applied to a block before the next block is read.
"""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from evo._util.tensors import Array
from evo.compiler.codegen.arrays import LatestRows, StridedArray, merge_axes
from evo.compiler.codegen.indices import Index, Lanes, split_lanes
from evo.compiler.codegen.kernel import Kernel
from evo.compiler.codegen.vectors import Vector, concatenate
from evo.compiler.dot_products import FMA
from evo.compiler.kernels.edges import TileRun, tile_runs
from evo.compiler.kernels.micro_kernels import (
    Tile,
    choose_micro_kernel,
    even_part,
    pack_panels,
    prefetch_next_panel,
)
from evo.compiler.kernels.output import Output
from evo.compiler.operations import CHANNELS, Convolution, Sweep
from evo.compiler.target import CACHE_LINE_BYTES, L1_BYTES, L2_BYTES

_MAX_UNROLLED_STEPS = 4
_FOLD_COST = 4  # instructions to add up one pair of vectors by halves
_MIN_PREFETCHED_BYTES = 64 * 1024
_MIN_STREAMED_BYTES = 8 * L2_BYTES  # of a pointwise layer's input, for it to be prefetched
_TILES_AHEAD = 8


def emit(kernel: Kernel, operation: Convolution) -> None:
    DirectConvolution(kernel, operation, operation.weights).emit()


class DirectConvolution:
    """The float kernel. The narrow one overrides the public methods that do arithmetic."""

    dot = FMA
    can_loop_over_last_step = True

    def __init__(self, kernel: Kernel, operation: Convolution, weights: Array) -> None:
        """`weights` has the operation's axes, with 32 bits in each element."""
        self.kernel, self.rows, self.columns = kernel, operation.rows, operation.columns
        self.source, self.output = kernel.bind(operation.inputs[0]), Output(kernel, operation)
        self.groups, self.depth = operation.groups, weights.shape[1]
        self.filters = len(weights) // self.groups  # in a group
        same_size = self.source.shape[2:] == self.output.destination.shape[2:]
        is_whole = not isinstance(self.source, LatestRows) and not isinstance(
            self.output.destination, LatestRows
        )
        if self.rows == self.columns == Sweep() and same_size and is_whole:
            for outer in 2, 0:  # so that tiles can run across the ends of rows
                merge_axes([self.source, *self.output.arrays], outer, 3)

        batch, _, height, width = self.output.destination.shape
        self.fold = min(self.possible_folds(), key=lambda x: self._cost_of(x, weights[0].size))
        self.steps, columns = weights[0].size // self.fold, self.filters * self.fold
        self.micro = choose_micro_kernel(kernel.target, width, columns, self.steps, self.dot)
        self.grid = batch, height, math.ceil(width / self.micro.rows)
        lanes = min(self.micro.columns, max(Lanes(0, columns).width, self.dot.min_lanes))
        self.panel_filters = lanes // self.fold
        self.panels = math.ceil(self.filters / self.panel_filters)  # in a group
        by_tap = weights.transpose(0, 2, 3, 1)
        self.weights = self._pack(by_tap.reshape(*by_tap.shape[:3], -1, self.fold))
        self.bias = self.pack_first_lanes(operation.bias)
        self.block = self._tiles_per_block(weights.nbytes)
        self.prefetches = weights.nbytes >= _MIN_PREFETCHED_BYTES and self.block > 1
        is_large = math.prod(self.source.shape) * self.source.dtype.itemsize >= _MIN_STREAMED_BYTES
        is_stream = is_whole and operation.is_pointwise and self.source.strides[CHANNELS] == 1
        self.streams_input = is_large and is_stream

    def possible_folds(self) -> list[int]:
        """The numbers of neighbouring input channels that each step could take at once.

        With few filters, most lanes would be idle. So each filter gets several lanes, each lane
        sums its own share of the channels, and they are added up at the end.
        """
        most = self.kernel.target.lanes if self.source.strides[CHANNELS] == 1 else 1
        return [2**n for n in range(most.bit_length()) if self.depth % 2**n == 0]

    def start_sums(self, panel: Index, y: Index, run: TileRun, parts: list[Lanes]) -> list[Vector]:
        return [self.bias[panel, part] for part in parts] * run.pixels

    def load_inputs(self, image: Index, group: Index, step: Index, y: Index, x: Index) -> Vector:
        return self.source[image, Lanes(group * self.depth + step * self.fold, self.fold), y, x]

    def finish_sums(
        self, sums: list[Vector], pixel: Sequence[Index], panel: Index, outputs: list[Lanes]
    ) -> list[Vector]:
        """Return one vector for each pixel and each of `outputs`."""
        count = math.ceil(sum(x.count for x in outputs) * self.fold / self.kernel.target.lanes)
        by_pixel = (sums[start : start + count] for start in range(0, len(sums), count))
        return [total for row in by_pixel for total in self._unfold(row, outputs)]

    def pack_first_lanes(self, values: Array) -> StridedArray:
        """Store (filters, ...) as (panels, ..., lanes), each value in its filter's first lane."""
        return self._pack(np.pad(values[..., None], [(0, 0)] * values.ndim + [(0, self.fold - 1)]))

    def _pack(self, values: Array) -> StridedArray:
        """Store (filters, ..., fold) as (panels, ..., lanes)."""
        panels = pack_panels(values, self.groups, self.panel_filters).swapaxes(-1, -2)
        return self.kernel.constant(panels.reshape(*panels.shape[:-2], -1))

    def _cost_of(self, fold: int, depth: int) -> float:
        """Roughly the instructions for one pixel."""
        vectors = math.ceil(self.filters * fold / self.kernel.target.lanes)
        unfolding = _FOLD_COST * (vectors - 1 + math.log2(fold)) if fold > 1 else 0
        return vectors * depth / fold + unfolding

    def _tiles_per_block(self, weight_bytes: int) -> int:
        if weight_bytes <= L1_BYTES or self.groups * self.panels == 1:
            return 1
        tile_bytes = self.micro.rows * self.rows.stride * self.columns.stride * self.depth * 4
        # Weights that fit the second cache are cheap to read again, so the block can stay small.
        room = L2_BYTES // 8 if weight_bytes <= L2_BYTES // 2 else L2_BYTES
        return even_part(math.prod(self.grid), max(room // tile_bytes, 4))

    def emit(self) -> None:
        kernel, tiles = self.kernel, math.prod(self.grid)
        units = math.ceil(tiles / self.block), self.groups, self.panels, self.block
        for block, group, panel, self.tile_in_block in kernel.parallel(*units):
            for tile in kernel.within(block * self.block + self.tile_in_block, 0, tiles):
                self.emit_tile(kernel.unravel(tile, self.grid), group, panel)

    def emit_row(self, image: Index, y: Index) -> None:
        """Compute one row of the output, with weights that are in the cache."""
        self.prefetches = False
        for group in self.kernel.loop(self.groups):
            for panel in self.kernel.loop(self.panels):
                for tile in self.kernel.loop(self.grid[2]):
                    self.emit_tile((image, y, tile), group, panel)

    def emit_tile(self, place: Sequence[Index], group: Index, panel: Index) -> None:
        """Compute one panel of a group's filters, for the tile at a place in `grid`."""
        kernel, (image, y, tile_in_row) = self.kernel, place
        widths = self.source.shape[3], self.output.destination.shape[3]
        for filters in kernel.block(panel, self.filters, self.panel_filters):
            for run in tile_runs(self.columns, *widths, self.micro.rows):
                for number in kernel.within(tile_in_row, run.first, run.first + run.count):
                    pixel = image, y, number * self.micro.rows
                    self._tile(pixel, run, group, group * self.panels + panel, filters)

    def _tile(
        self, pixel: tuple[Index, ...], run: TileRun, group: Index, panel: Index, filters: Lanes
    ) -> None:
        """Compute one register tile, whose first output pixel is at (image, y, x)."""
        kernel, rows, columns, (image, y, x) = self.kernel, self.rows, self.columns, pixel
        lanes, fold = kernel.target.lanes, self.fold
        parts = self.micro.parts(filters.count * fold)
        sums = Tile(self.micro, self.start_sums(panel, y, run, parts))
        for tap_y in kernel.loop(rows.taps, sums):
            unchecked_y = y * rows.stride + tap_y * rows.dilation - rows.pad
            for input_y in kernel.within(unchecked_y, 0, self.source.shape[2], sums):
                later = input_y + rows.stride, x * columns.stride
                self._prefetch_planes(image, *later, run.pixels * columns.stride)
                for tap_x, pixels, step in self._row_of_taps(run, sums):
                    words = (self.weights.load_raw((panel, tap_y, tap_x, step, n)) for n in parts)
                    weights = [Vector(kernel, value) for value in words]
                    for number in pixels:
                        input_x = (x + number) * columns.stride + tap_x * columns.dilation
                        inputs = self.load_inputs(
                            image, group, step, input_y, input_x - columns.pad
                        )
                        sums.add(number, inputs, weights)
                    if self.streams_input:
                        self._prefetch_inputs(image, input_y, x, step)
                    if self.prefetches:
                        step += (tap_y * columns.taps + tap_x) * (self.depth // fold)
                        place = panel, self.tile_in_block, self.block, step, self.steps
                        prefetch_next_panel(self.weights, *place)
        outputs = split_lanes(group * self.filters + filters.start, filters.count, lanes)
        results = self.finish_sums(sums, pixel, panel, outputs)
        self.output.store_tile(results, outputs, lambda number, part: (image, part, y, x + number))

    def _row_of_taps(
        self, run: TileRun, sums: list[Vector]
    ) -> Iterator[tuple[Index, range, Index]]:
        """Loop over the taps in one row of the window, and over the steps through the channels."""
        kernel, first, steps = self.kernel, 0, self.depth // self.fold
        looped = steps if self.can_loop_over_last_step else steps - 1
        looped = looped if steps > _MAX_UNROLLED_STEPS else 0
        for pixels, alike in itertools.groupby(run.inside):
            count = sum(1 for _ in alike)
            for tap in kernel.loop(count if pixels else 0, sums):
                for step in itertools.chain(kernel.loop(looped, sums), range(looped, steps)):
                    yield first + tap, pixels, step
            first += count

    def _prefetch_inputs(self, image: Index, y: Index, x: Index, step: Index) -> None:
        """Fetch this step's share of a later tile's pixels. The CPU cannot follow them all."""
        strides, size, rows = self.source.strides, self.source.dtype.itemsize, self.micro.rows
        later = image * strides[0] + y * strides[2] + (x + _TILES_AHEAD * rows) * strides[3]
        self.source.prefetch(later * size + step * math.ceil(rows * strides[3] * size / self.steps))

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
        if self.fold == 1:
            return [total.resized(part.width) for total, part in zip(sums, outputs, strict=True)]
        total = concatenate([vector.resized(sums[0].width) for vector in sums])
        for _ in range(self.fold.bit_length() - 1):
            total = total.pick(range(0, total.width, 2)) + total.pick(range(1, total.width, 2))
        starts = range(0, total.width, self.kernel.target.lanes)
        return [total.pick(range(n, n + x.width)) for n, x in zip(starts, outputs, strict=False)]
