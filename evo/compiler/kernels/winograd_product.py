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
from evo.compiler.target import L1_BYTES, L2_BYTES

_VECTORS = 3
_AHEAD = 8  # pixels, whose inputs are prefetched
_BLOCK_PIXELS = 48, 128  # enough to hide the weights' loading; few enough for threads to share
_SECTION_BYTES = L1_BYTES * 5 // 8  # of a panel of weights, which a block's tiles use in turn
_LEAST_SIZE = 1e-18  # of a window, below which its squares underflow


def emit(kernel: Kernel, operation: WinogradProduct) -> None:
    _WinogradProduct(kernel, operation).emit()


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
        # Beside the sums, a step holds three rows of weights, three inputs and two sums of those.
        most_rows = (kernel.target.registers - 5) // _VECTORS - 3
        # One row fewer costs about 1%, and may leave less of the last tile empty.
        rows = min(most_rows, most_rows - 1, key=lambda n: -self.pixels % n / self.pixels - n / 100)
        self.micro = micro = MicroKernel(FMA, rows, _VECTORS, lanes)
        self.tiles, self.prefetches = (
            self._tiles_per_block(filters.nbytes),
            filters.nbytes > L2_BYTES // 2,
        )
        self.block = self.tiles * micro.rows
        # A step takes one element from each third of a window. A chunk is a vector's worth of
        # steps, and a section is some chunks.
        self.steps = math.ceil(self.depth / 3)
        chunks = math.ceil(self.steps / lanes)
        self.chunks = even_part(chunks, _SECTION_BYTES // (3 * lanes * micro.columns * 4))
        self.sections = math.ceil(chunks / self.chunks)
        self._store_constants(filters, operation.bias)
        self.window = kernel.scratch(3 * self.steps)
        self.packed = kernel.scratch(self.sections, self.tiles, self.chunks, micro.rows, 3, lanes)
        self.sums = kernel.scratch(self.block, micro.columns)
        self.sizes, self.crossed = kernel.scratch(self.block), kernel.scratch(self.block)

    def _tiles_per_block(self, weight_bytes: int) -> int:
        least, most = _BLOCK_PIXELS
        pixels = min(max(L2_BYTES // (4 * self.depth), least), most)
        if weight_bytes <= L2_BYTES // 2:  # they are cheap to read again
            pixels = least
        return even_part(math.ceil(self.pixels / self.micro.rows), round(pixels / self.micro.rows))

    def _store_constants(self, filters: Array, bias: Array) -> None:
        kernel, width, length = self.kernel, self.micro.columns, self.chunks * self.micro.lanes
        by_filter, by_input, rest = _balance(filters)
        thirds = np.pad(rest, [(0, 0), (0, -self.depth % 3)]).reshape(self.filters, 3, -1)
        crossed = np.einsum("fs,fs->f", thirds[:, 0], thirds[:, 1], dtype=float).astype("f")
        by_step = np.pad(thirds.swapaxes(1, 2), [(0, 0), (0, -self.steps % length), (0, 0)])
        self.weights = kernel.constant(pack_panels(by_step, 1, width).reshape(-1, length, 3, width))
        self.input_factors = kernel.constant(by_input)
        self.crossed_weights, self.scales, self.bias = (
            kernel.constant(pack_panels(x, 1, width)) for x in (crossed, by_filter, bias)
        )

    def emit(self) -> None:
        kernel, micro = self.kernel, self.micro
        units = math.ceil(self.pixels / self.block), math.ceil(self.filters / micro.columns)
        for block, panel in kernel.parallel(*units):
            for _ in kernel.when(kernel.is_first_of_run(panel)):
                for slot, pixel in self._pixels_of(block):
                    self._copy_window(slot, *kernel.unravel(pixel, self.grid))
                    self._scale_window(slot)
            for filters in kernel.block(panel, self.filters, micro.columns):
                parts = micro.parts(filters.count)
                for section in kernel.loop(self.sections):
                    for tile in kernel.loop(self.tiles):
                        # The last tile may run past the last pixel. Those rows are never stored.
                        for _ in kernel.within(
                            block * self.block + tile * micro.rows, 0, self.pixels
                        ):
                            self._multiply(panel, section, tile, parts)
                for slot, pixel in self._pixels_of(block):
                    self._finish(slot, pixel, panel, filters)

    def _pixels_of(self, block: Index) -> Iterator[tuple[Index, Index]]:
        """Loop over a block, giving each pixel's place in it and its number."""
        for slot in self.kernel.loop(self.block):
            for pixel in self.kernel.within(block * self.block + slot, 0, self.pixels):
                yield slot, pixel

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
        kernel, lanes = self.kernel, self.micro.lanes
        inverse, total = 1 / self.sizes[slot,].at_least(_LEAST_SIZE), [kernel.number(0, lanes)]
        tile, row = kernel.unravel(slot, (self.tiles, self.micro.rows))
        full, rest = divmod(self.steps, lanes)
        whole_chunks = ((number, lanes) for number in kernel.loop(full, total))
        for number, count in itertools.chain(whole_chunks, [(full, rest)] * bool(rest)):
            section, chunk = kernel.unravel(number, (self.sections, self.chunks))
            places = (Lanes(number * lanes + n * self.steps, count) for n in range(3))
            thirds = [self.window[x,].padded(count, lanes, 0) * inverse for x in places]
            for n, third in enumerate(thirds):
                self.packed[section, tile, chunk, row, n, Lanes(0, lanes)] = third
            total[0] = thirds[0].fma(thirds[1], total[0])
        [self.crossed[slot,]] = Row(kernel, [slot], lanes).join(total, ["add"])

    def _multiply(self, panel: Index, section: Index, tile: Index, parts: list[Lanes]) -> None:
        """Add one section's products to one tile's sums."""
        kernel, (_, rows, _, lanes) = self.kernel, self.micro
        cells = [(tile * rows + row, part) for row in range(rows) for part in parts]
        sums = Tile(self.micro, [kernel.number(0, part.width) for _, part in cells])
        is_later = kernel.code.icmp_signed("!=", kernel.value(section), kernel.value(0))
        for _ in kernel.when(is_later, sums):
            sums[:] = [self.sums[cell] for cell in cells]
        place, left = panel * self.sections + section, section * -(self.chunks * lanes) + self.steps
        chunks_left = section * -self.chunks + math.ceil(self.steps / lanes)
        for chunk in kernel.loop_at_most(chunks_left, self.chunks, sums):
            for lane in kernel.loop_at_most(chunk * -lanes + left, lanes, sums):
                step = chunk * lanes + lane
                w0, w1, w2 = ([self.weights[place, step, n, x] for x in parts] for n in range(3))
                for row in range(rows):
                    a0, a1, a2 = (self.packed[section, tile, chunk, row, n, lane] for n in range(3))
                    for n, cell in enumerate(range(row * len(parts), (row + 1) * len(parts))):
                        sums[cell] = (a0 + w1[n]).fma(a1 + w0[n], sums[cell])
                    sums.add(row, a2, w2)
                if self.prefetches:
                    prefetch_next_panel(
                        self.weights, place, tile, self.tiles, step, self.chunks * lanes
                    )
        for position, total in zip(cells, sums, strict=True):
            self.sums[position] = total

    def _finish(self, slot: Index, pixel: Index, panel: Index, filters: Lanes) -> None:
        """Take the unwanted terms from one pixel's sums, undo the scaling, and store them."""
        results = []
        for part in self.micro.parts(filters.count):
            total = self.sums[slot, part] - self.crossed[slot,] - self.crossed_weights[panel, part]
            scaled = total * self.sizes[slot,]
            results.append(scaled.fma(self.scales[panel, part], self.bias[panel, part]))
        batch, _, height, width = self.output.destination.shape
        image, y, x = self.kernel.unravel(pixel, (batch, height, width))
        outputs = split_lanes(*filters, self.micro.lanes)
        self.output.store([(image, part, y, x) for part in outputs], results)
