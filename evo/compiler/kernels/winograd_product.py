"""Dense layers by Winograd's inner product (1968), for a CPU whose adders would otherwise be idle.

    a0 w0 + a1 w1 = (a0 + w1) (a1 + w0) - a0 a1 - w0 w1

The last two terms depend only on the inputs or only on the weights, so they cost almost nothing.
That turns two multiplications into one and two additions. A third of the channels are multiplied as
usual, which keeps both kinds of unit busy, and does three channels' work in the time of two.

The sums are accurate only if inputs and weights are of like size. So the weights are scaled to a
mean square of 1, by channel and by filter, and each pixel's window is scaled likewise as it is
copied to scratch memory. The rounding error is then relative to that window's typical product.
"""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from evo._util.tensors import Array
from evo.compiler.codegen.arrays import merge_axes
from evo.compiler.codegen.indices import Index, Lanes, split_lanes
from evo.compiler.codegen.kernel import Kernel
from evo.compiler.dot_products import FMA
from evo.compiler.kernels.micro_kernels import (
    MicroKernel,
    Tile,
    even_part,
    pack_panels,
    prefetch_next_panel,
)
from evo.compiler.kernels.output import Output
from evo.compiler.kernels.rows import Row
from evo.compiler.operations import WinogradProduct
from evo.compiler.target import L1_BYTES, L2_BYTES, Target

_AHEAD = 8  # pixels, whose inputs are prefetched
_BLOCK_PIXELS = 48, 128  # enough to hide the weights' loading; few enough for threads to share
_LEAST_SIZE = 1e-18  # of a window, below which its squares underflow


def emit(kernel: Kernel, operation: WinogradProduct) -> None:
    _WinogradProduct(kernel, operation).emit()


def _choose_micro_kernel(target: Target, pixels: int, filters: int) -> MicroKernel:
    """Beside the sums, a step holds three rows of weights, three inputs and two sums of those."""
    vectors = 2 if math.ceil(filters / target.lanes) % 3 else 3
    most = min((target.registers - 5) // vectors - 3, 8)
    return MicroKernel(FMA, even_part(pixels, most), vectors, target.lanes)


def _balance(filters: Array) -> tuple[Array, Array, Array]:
    """Split (filters, depth) into a factor for each filter, one for each input, and the rest.

    The inputs' factors get random signs, so that products of positive inputs do not pile up.
    """

    def inverse(sizes: Array) -> Array:
        return np.divide(1, sizes, out=np.zeros_like(sizes), where=sizes > 1e-30)

    largest = np.maximum(filters.max(axis=1), -filters.min(axis=1))
    rest = filters * inverse(largest)[:, None]
    by_input = np.sqrt(np.einsum("fd,fd->d", rest, rest) / len(rest))
    by_input *= np.random.default_rng(0).choice(np.array([-1, 1], "f"), len(by_input))
    rest *= inverse(abs(by_input)) * np.sign(by_input)
    by_filter = np.sqrt(np.einsum("fd,fd->f", rest, rest) / len(by_input))
    rest *= inverse(by_filter)[:, None]
    return by_filter * largest, by_input, rest


class _WinogradProduct:
    def __init__(self, kernel: Kernel, operation: WinogradProduct) -> None:
        self.kernel, self.rows, self.columns = kernel, operation.rows, operation.columns
        self.source, self.output = kernel.bind(operation.inputs[0]), Output(kernel, operation)
        batch, self.filters, height, width = operation.output.shape
        self.grid, self.pixels = (batch, height, width), batch * height * width
        for outer in 2, 0:
            merge_axes(self.output.arrays, outer, 3)

        filters = operation.weights.transpose(0, 2, 3, 1).reshape(self.filters, -1)
        self.depth, lanes = filters.shape[1], kernel.target.lanes
        self.steps = math.ceil(self.depth / 3)
        self.micro = _choose_micro_kernel(kernel.target, self.pixels, self.filters)
        rows, self.prefetches = self.micro.rows, filters.nbytes > L2_BYTES // 2
        self.tiles = self._tiles_per_block(filters.nbytes)
        self.block = self.tiles * rows
        self._store_constants(filters, operation.bias)
        self.window = kernel.scratch(3 * self.steps)
        # A tile reads its windows from start to end, a vector's worth of steps at a time.
        self.chunks = math.ceil(self.steps / lanes)
        self.packed = kernel.scratch(self.tiles, self.chunks, rows, 3, lanes)
        self.sizes, self.crossed = kernel.scratch(self.block), kernel.scratch(self.block)

    def _tiles_per_block(self, weight_bytes: int) -> int:
        least, most = _BLOCK_PIXELS
        pixels = min(max(L2_BYTES // 2 // (4 * self.depth), least), most)
        if weight_bytes <= L2_BYTES // 2:  # cheap to read again, so stay in the first cache
            pixels = min(L1_BYTES // 2 // (4 * self.depth), most)
        return even_part(math.ceil(self.pixels / self.micro.rows), round(pixels / self.micro.rows))

    def _store_constants(self, filters: Array, bias: Array) -> None:
        kernel, width = self.kernel, self.micro.columns
        by_filter, by_input, rest = _balance(filters)
        thirds = np.pad(rest, [(0, 0), (0, -self.depth % 3)]).reshape(self.filters, 3, -1)
        crossed = np.einsum("fs,fs->f", thirds[:, 0], thirds[:, 1], dtype=float).astype("f")
        self.weights = kernel.constant(
            pack_panels(
                np.pad(
                    thirds.swapaxes(1, 2), [(0, 0), (0, -self.steps % self.micro.lanes), (0, 0)]
                ),
                1,
                width,
            )
        )
        self.input_factors = kernel.constant(by_input)
        self.starts, self.scales, self.bias = (
            kernel.constant(pack_panels(x, 1, width)) for x in (-crossed, by_filter, bias)
        )

    def emit(self) -> None:
        kernel, micro = self.kernel, self.micro
        units = math.ceil(self.pixels / self.block), math.ceil(self.filters / micro.columns)
        for block, panel in kernel.parallel(*units):
            for _ in kernel.when(kernel.is_first_of_run(panel)):
                for slot in kernel.loop(self.block):
                    for pixel in kernel.within(block * self.block + slot, 0, self.pixels):
                        self._copy_window(slot, *kernel.unravel(pixel, self.grid))
                        self._scale_window(slot)
            for filters in kernel.block(panel, self.filters, micro.columns):
                for tile in kernel.loop(self.tiles):
                    for pixels in kernel.block(block * self.tiles + tile, self.pixels, micro.rows):
                        self._multiply(tile, pixels, panel, filters)

    def _copy_window(self, slot: Index, image: Index, y: Index, x: Index) -> None:
        """Copy what one pixel reads, times the inputs' factors, and find its root mean square."""
        kernel, rows, columns = self.kernel, self.rows, self.columns
        _, channels, height, width = self.source.shape
        row = Row(kernel, [slot], channels)
        squares = row.starts(["add"])
        for tap in kernel.loop(rows.taps * columns.taps, squares):
            down, across = kernel.unravel(tap, (rows.taps, columns.taps))
            input_y, has_row = kernel.clamp(
                y * rows.stride + down * rows.dilation - rows.pad, height
            )
            input_x, has_column = kernel.clamp(
                x * columns.stride + across * columns.dilation - columns.pad, width
            )
            for piece in row.pieces(squares):
                values = []
                for at in piece:
                    assert isinstance(at, Lanes)
                    place = Lanes(tap * channels + at.start, at.count)
                    self.source.prefetch_beyond(
                        (image, at, input_y, input_x), 3, _AHEAD * columns.stride
                    )
                    value = self.source[image, at, input_y, input_x]
                    value = value.zero_unless(has_row).zero_unless(has_column)
                    self.window[place,] = value = value * self.input_factors[place,]
                    values.append(value * value)
                row.accumulate(squares, ["add"], piece, [values])
        for padding in range(self.depth, 3 * self.steps):
            self.window[padding,] = kernel.number(0)
        [total] = row.join(squares, ["add"])
        kernel.give_up_if(total.where("==", math.inf, 1, 0).is_outside(0, 0))
        self.sizes[slot,] = (total * (1 / self.depth)).intrinsic("sqrt")

    def _scale_window(self, slot: Index) -> None:
        """Bring a window to a mean square of 1, and add up the products of its pairs."""
        inverse = 1 / self.sizes[slot,].at_least(_LEAST_SIZE)

        kernel, lanes = self.kernel, self.micro.lanes
        (tile, row), total = (
            kernel.unravel(slot, (self.tiles, self.micro.rows)),
            [kernel.number(0, lanes)],
        )
        full, rest = divmod(self.steps, lanes)
        chunks = ((chunk, lanes) for chunk in kernel.loop(full, total))
        for chunk, count in itertools.chain(chunks, [(full, rest)] * bool(rest)):
            part = Lanes(chunk * lanes, count)
            places = (Lanes(part.start + n * self.steps, part.count) for n in range(3))
            thirds = [self.window[x,].padded(part.count, lanes, 0) * inverse for x in places]
            for n, third in enumerate(thirds):
                self.packed[tile, chunk, row, n, Lanes(0, lanes)] = third
            total[0] = thirds[0].fma(thirds[1], total[0])
        [self.crossed[slot,]] = Row(kernel, [slot], lanes).join(total, ["add"])

    def _steps(self, sums: Tile) -> Iterator[tuple[Index, Index]]:
        """Loop over the steps, giving each one's chunk and its place in that."""
        lanes = self.micro.lanes
        for chunk in self.kernel.loop(self.chunks, sums):
            for lane in self.kernel.loop_at_most(chunk * -lanes + self.steps, lanes, sums):
                yield chunk, lane

    def _multiply(self, tile: Index, pixels: Lanes, panel: Index, filters: Lanes) -> None:
        kernel, parts = self.kernel, self.micro.parts(filters.count)
        slots = [tile * self.micro.rows + row for row in range(pixels.count)]
        starts = [self.starts[panel, part] for part in parts]
        sums = Tile(self.micro, [x - self.crossed[slot,] for slot in slots for x in starts])
        for chunk, lane in self._steps(sums):
            step = chunk * self.micro.lanes + lane
            w0, w1, w2 = ([self.weights[panel, step, n, part] for part in parts] for n in range(3))
            for row in range(pixels.count):
                a0, a1, a2 = (self.packed[tile, chunk, row, n, lane] for n in range(3))
                for n in range(len(parts)):
                    place = row * len(parts) + n
                    sums[place] = (a0 + w1[n]).fma(a1 + w0[n], sums[place])
                sums.add(row, a2, w2)
            if self.prefetches:
                prefetch_next_panel(self.weights, panel, tile, self.tiles, step, self.steps)

        factors = [(self.scales[panel, part], self.bias[panel, part]) for part in parts]
        results = [
            (sums[row * len(parts) + n] * self.sizes[slot,]).fma(*factors[n])
            for row, slot in enumerate(slots)
            for n in range(len(parts))
        ]
        batch, _, height, width = self.output.destination.shape

        def position(row: Index, part: Lanes) -> list[Index | Lanes]:
            image, y, x = kernel.unravel(pixels.start + row, (batch, height, width))
            return [image, part, y, x]

        self.output.store_tile(results, split_lanes(*filters, self.micro.lanes), position)
