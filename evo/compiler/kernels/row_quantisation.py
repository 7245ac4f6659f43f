"""8-bit products with no calibration: each row of inputs gets its own range as the model runs.

A row is a token, or a pixel's channels. It is stored as integers q and then two floats, a scale and
an offset, and stands for `q * scale + offset`. Zero is always exact.
"""

from collections.abc import Callable, Sequence

import numpy as np

from evo.compiler.codegen.arrays import StridedArray, merge_axes
from evo.compiler.codegen.conversions import ROUNDER, storage_type
from evo.compiler.codegen.indices import Index, Lanes
from evo.compiler.codegen.kernel import Kernel
from evo.compiler.codegen.vectors import F32, I32, Vector, concatenate, vector_type, zeros
from evo.compiler.errors import require
from evo.compiler.kernels.edges import TileRun
from evo.compiler.kernels.narrow_convolution import WordConvolution
from evo.compiler.kernels.rows import Row
from evo.compiler.operations import CHANNELS, ROW_RANGE_BYTES, QuantiseRows, RowQuantisedConvolution
from evo.graph.by_row import LEAST_STEP, STEPS


def emit_quantiser(kernel: Kernel, operation: QuantiseRows) -> None:
    source, destination = kernel.bind(operation.inputs[0]), kernel.bind(operation.output)
    require(destination.strides[CHANNELS] == 1, "quantised rows are not contiguous")
    for outer in 2, 0:
        merge_axes([source, destination], outer, 3)
    batch, depth, height, width = source.shape
    for image, y, x in kernel.parallel(batch, height, width):
        row = Row(kernel, (image, y, x), depth)
        _quantise(row, lambda at: source[image, at, y, x], destination)  # noqa: B023


def _quantise(row: Row, load: Callable[[Index | Lanes], Vector], destination: StridedArray) -> None:
    code, (image, y, x) = row.kernel.code, row.place

    def terms(piece: Sequence[Index | Lanes]) -> list[list[Vector]]:
        values = list(map(load, piece))
        return [values, values, [value * 0 for value in values]]

    low, high, nan_unless_finite = row.reduce(["minimum", "maximum", "add"], terms)
    low, high = low.at_most(0) * (1 / STEPS), high.at_least(0) * (1 / STEPS)
    scale = (high - low).at_least(LEAST_STEP)
    inverse, lowest = 1 / scale, -128 if destination.dtype == np.int8 else 0
    zero = (low * inverse * -STEPS).intrinsic("ceil") + lowest
    element = storage_type(destination.encoding)
    for piece in row.pieces():
        for at in piece:
            assert isinstance(at, Lanes)
            rounded = load(at).resized(at.width).fma(inverse, zero + ROUNDER)
            integers = code.trunc(rounded.bits(), vector_type(element, at.width))
            destination.store_raw((image, at, y, x), integers)
    end = _range_at_end(destination)
    both = concatenate([scale + nan_unless_finite, zero * scale * -1]).value
    destination.store_raw((image, end, y, x), code.bitcast(both, vector_type(element, end.count)))


def _range_at_end(rows: StridedArray) -> Lanes:
    count = ROW_RANGE_BYTES // rows.dtype.itemsize
    return Lanes(rows.shape[CHANNELS] - count, count)


def emit_convolution(kernel: Kernel, operation: RowQuantisedConvolution) -> None:
    _RowQuantisedConvolution(kernel, operation).emit()


class _RowQuantisedConvolution(WordConvolution):
    def __init__(self, kernel: Kernel, operation: RowQuantisedConvolution) -> None:
        extra = ROW_RANGE_BYTES // operation.dot.inputs.itemsize
        super().__init__(kernel, operation, operation.inputs[0].shape[CHANNELS] - extra)
        scales = operation.weight_scales
        totals = operation.narrow_weights.sum(axis=(1, 2, 3), dtype=np.int64) * scales
        self.by_filter = [self.pack_by_filter(x) for x in (scales, totals, operation.bias)]

    def start_sums(self, panel: Index, y: Index, run: TileRun, parts: list[Lanes]) -> list[Vector]:
        return [Vector(self.kernel, zeros(vector_type(I32, x.width))) for x in parts] * run.pixels

    def finish_sums(
        self, sums: list[Vector], pixel: Sequence[Index], panel: Index, outputs: list[Lanes]
    ) -> list[Vector]:
        kernel, (image, y, x) = self.kernel, pixel
        totals = self.integer_totals(sums, pixel, panel, outputs)
        parts = [Lanes(n * kernel.target.lanes, each.width) for n, each in enumerate(outputs)]
        constants = [[array[panel, part] for array in self.by_filter] for part in parts]
        end, results = _range_at_end(self.source), []
        for number in range(len(totals) // len(parts)):
            scale, offset = (
                self._load_float(image, Lanes(end.start + start, end.count // 2), y, x + number)
                for start in (0, end.count // 2)
            )
            for total, (step, weight_sum, bias) in zip(
                totals[number * len(parts) :], constants, strict=False
            ):
                results.append((total * step).fma(scale, weight_sum.fma(offset, bias)))
        return results

    def _load_float(self, *position: Index | Lanes) -> Vector:
        bits = self.source.load_raw(position)
        return Vector(self.kernel, self.kernel.code.bitcast(bits, vector_type(F32, 1)))
