"""Depthwise convolution and pooling, in which each channel is computed from itself alone.

Vectors run along the channels. A tile is some pixels of one row, so each loaded input serves every
tap that covers it.
"""

import math
from collections import defaultdict
from collections.abc import Callable

from evo.compiler.codegen.arrays import LatestRows, StridedArray
from evo.compiler.codegen.indices import Index, Lanes
from evo.compiler.codegen.kernel import Kernel
from evo.compiler.codegen.vectors import Vector
from evo.compiler.kernels.edges import TileRun, tile_runs
from evo.compiler.kernels.functions import FUNCTIONS, IDENTITIES
from evo.compiler.kernels.micro_kernels import even_part, pack_panels
from evo.compiler.kernels.output import Output
from evo.compiler.operations import CHANNELS, Depthwise, Pool, Windowed
from evo.compiler.target import CACHE_LINE_BYTES, L2_BYTES

_MAX_TILE_PIXELS = 14
_MAX_PREFETCHED_STRIDE = 2  # as the instructions for it grow with the stride's square
_TILES_AHEAD = 2

_Start = Callable[[Lanes], Vector]
"""Gives the value that the results for some channels start from."""

_Combine = Callable[[Vector, Vector, int], Vector]
"""Takes a running result, an input and the number of its tap in the row."""


def emit_depthwise(kernel: Kernel, operation: Depthwise) -> None:
    depthwise(kernel, operation).emit()


def depthwise(kernel: Kernel, operation: Depthwise) -> "Window":
    channels = len(operation.weights)
    padded = channels + -channels % kernel.target.lanes
    [weights] = pack_panels(operation.weights, 1, padded)
    table, bias = kernel.constant(weights), kernel.constant(pack_panels(operation.bias, 1, padded))

    def row_of_taps(tap_y: Index, lanes: Lanes) -> _Combine:
        whole = Lanes(lanes.start, lanes.width)
        factors = [table[tap_y, tap_x, whole] for tap_x in range(operation.columns.taps)]
        return lambda total, value, tap_x: value.fma(factors[tap_x], total)

    return Window(
        kernel, operation, lambda lanes: bias[0, Lanes(lanes.start, lanes.width)], row_of_taps
    )


def emit_pool(kernel: Kernel, operation: Pool) -> None:
    function, identity = FUNCTIONS[operation.function], IDENTITIES[operation.function]

    def row_of_taps(tap_y: Index, lanes: Lanes) -> _Combine:
        return lambda total, value, tap_x: function(total, value)

    Window(
        kernel, operation, lambda lanes: kernel.number(identity, lanes.width), row_of_taps
    ).emit()


class Window:
    """The loops that both kinds of layer share."""

    def __init__(
        self,
        kernel: Kernel,
        operation: Windowed,
        start: _Start,
        row_of_taps: Callable[[Index, Lanes], _Combine],
    ) -> None:
        self.kernel, self.rows, self.columns = kernel, operation.rows, operation.columns
        self.source, self.output = kernel.bind(operation.inputs[0]), Output(kernel, operation)
        self.start, self.row_of_taps = start, row_of_taps
        batch, self.channels, height, self.width = operation.output.shape
        free_registers = max(kernel.target.registers - self.columns.taps - 2, 4)
        self.tile_pixels = even_part(self.width, min(free_registers, _MAX_TILE_PIXELS))
        self.grid = batch, height, math.ceil(self.width / self.tile_pixels)

    def emit(self) -> None:
        for place in self.kernel.parallel(*self.grid):
            self.emit_tile(*place)

    def emit_row(self, image: Index, y: Index) -> None:
        for tile_in_row in self.kernel.loop(self.grid[2]):
            self.emit_tile(image, y, tile_in_row)

    def emit_tile(self, image: Index, y: Index, tile_in_row: Index) -> None:
        """Compute all the channels of one tile."""
        kernel = self.kernel
        for run in tile_runs(self.columns, self.source.shape[3], self.width, self.tile_pixels):
            for number in kernel.within(tile_in_row, run.first, run.first + run.count):
                for lanes in kernel.blocks(self.channels, kernel.target.lanes):
                    self._vector(image, lanes, y, number * self.tile_pixels, run)

    def _vector(self, image: Index, lanes: Lanes, y: Index, x: Index, run: TileRun) -> None:
        kernel, source, rows, columns = self.kernel, self.source, self.rows, self.columns
        uses = defaultdict[int, list[tuple[int, int]]](list)  # of each input column
        for tap_x, pixels in enumerate(run.inside):
            for pixel in pixels:
                uses[pixel * columns.stride + tap_x * columns.dilation].append((pixel, tap_x))
        if max(rows.stride, columns.stride) <= _MAX_PREFETCHED_STRIDE:
            for tap in range(rows.taps)[-rows.stride :]:  # the row above has read the others
                new_y = y * rows.stride + tap * rows.dilation - rows.pad
                self._prefetch(source, (image, lanes.start, new_y, x), columns.stride)
            self._prefetch(self.output.destination, (image, lanes.start, y, x), 1)
        totals = [self.start(lanes)] * run.pixels
        for tap_y in kernel.loop(rows.taps, totals):
            unchecked_y = y * rows.stride + tap_y * rows.dilation - rows.pad
            for input_y in kernel.within(unchecked_y, 0, source.shape[2], totals):
                combine = self.row_of_taps(tap_y, lanes)
                for offset in sorted(uses):
                    value = source[image, lanes, input_y, x * columns.stride + offset - columns.pad]
                    for pixel, tap_x in uses[offset]:
                        totals[pixel] = combine(totals[pixel], value, tap_x)
        self.output.store_tile(totals, [lanes], lambda pixel, part: (image, part, y, x + pixel))

    def _prefetch(self, array: StridedArray, place: tuple[Index, ...], stride: int) -> None:
        """Fetch these channels' share of a later tile, in a large image.

        A tile crosses its pixels once for each vector of channels, which the CPU cannot follow.
        """
        (image, channel, y, x), strides, size = place, array.strides, array.dtype.itemsize
        is_large = math.prod(array.shape) * size >= L2_BYTES and not isinstance(array, LatestRows)
        if is_large and (strides[CHANNELS], strides[3]) == (1, self.channels):
            later = (x + _TILES_AHEAD * self.tile_pixels) * stride
            start = image * strides[0] + y * strides[2] + later * strides[3]
            pixels = self.tile_pixels * stride
            for line in range(0, pixels * self.kernel.target.lanes * size, CACHE_LINE_BYTES):
                array.prefetch((start + channel * pixels) * size + line)
