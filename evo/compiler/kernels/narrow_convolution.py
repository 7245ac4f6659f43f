"""The direct convolution on 8-bit or 16-bit values, several of which make one 32-bit word.

Its loops are the float kernel's, over words in place of channels.
"""

from collections.abc import Sequence

import numpy as np

from evo._util.tensors import Array
from evo.compiler.codegen.arrays import StridedArray
from evo.compiler.codegen.indices import Index, Lanes, bounded
from evo.compiler.codegen.kernel import Kernel
from evo.compiler.codegen.vectors import F32, I32, I64, Vector, vector_type
from evo.compiler.errors import require
from evo.compiler.kernels.convolution import DirectConvolution
from evo.compiler.kernels.edges import TileRun, taps_inside
from evo.compiler.kernels.micro_kernels import pack_panels
from evo.compiler.operations import CHANNELS, NarrowConvolution
from evo.compiler.runtime.program import Segment


def emit(kernel: Kernel, operation: NarrowConvolution) -> None:
    narrow_convolution(kernel, operation).emit()


def narrow_convolution(kernel: Kernel, operation: NarrowConvolution) -> DirectConvolution:
    kind = _QuantisedConvolution if operation.encoding.quantisation else WordConvolution
    return kind(kernel, operation, operation.inputs[0].shape[CHANNELS] // operation.groups)


class WordConvolution(DirectConvolution):
    """The BF16 kernel, and the base of the integer ones."""

    def __init__(self, kernel: Kernel, operation: NarrowConvolution, channels: int) -> None:
        """It reads this many `channels` for each group."""
        self.dot, self.channels = operation.dot, channels
        super().__init__(kernel, operation, self._as_words(operation.narrow_weights))
        is_ready = self.source.encoding == operation.encoding and self.source.strides[CHANNELS] == 1
        require(is_ready, "a narrow convolution has the wrong input")
        self.can_loop_over_last_step = self.channels % self.dot.per_lane == 0

    def _as_words(self, weights: Array) -> Array:
        """Return (filters, words, rows, columns).

        If the channels do not fill the last word, it overlaps the one before, with zeros there.
        """
        per_lane, by_tap = self.dot.per_lane, weights.transpose(0, 2, 3, 1)
        by_tap = np.pad(by_tap, [(0, 0)] * 3 + [(0, self.channels - weights.shape[1])])
        whole, overlap = self.channels // per_lane * per_lane, -self.channels % per_lane
        padded = np.insert(by_tap, [whole] * overlap, 0, axis=3).astype(self.dot.weights)
        return np.ascontiguousarray(padded).view(np.int32).transpose(0, 3, 1, 2)

    def possible_folds(self) -> list[int]:
        folds = super().possible_folds()
        return [
            fold for fold in folds if fold == 1 or self.channels % (fold * self.dot.per_lane) == 0
        ]

    def load_inputs(self, image: Index, group: Index, step: Index, y: Index, x: Index) -> Vector:
        count = self.fold * self.dot.per_lane
        first = min(step * count, self.channels - count) if isinstance(step, int) else step * count
        narrow = self.source.load_raw((image, Lanes(group * self.channels + first, count), y, x))
        return Vector(self.kernel, self.kernel.code.bitcast(narrow, vector_type(I32, self.fold)))

    def pack_by_filter(self, values: Array) -> StridedArray:
        """Store a float for each filter, as (panels, whole vectors)."""
        panels = pack_panels(values.astype(np.float32), self.groups, self.panel_filters)
        padding = [(0, 0), (0, -self.panel_filters % self.kernel.target.lanes)]
        return self.kernel.constant(np.pad(panels, padding))

    def integer_totals(
        self, sums: list[Vector], pixel: Sequence[Index], panel: Index, outputs: list[Lanes]
    ) -> list[Vector]:
        """Finish sums of integers, as floats that are still to be scaled."""
        kernel = self.kernel
        floats = [
            Vector(kernel, kernel.code.sitofp(x.value, vector_type(F32, x.width))) for x in sums
        ]
        return super().finish_sums(floats, pixel, panel, outputs)


class _QuantisedConvolution(WordConvolution):
    """For an input with one fixed range."""

    def __init__(self, kernel: Kernel, operation: NarrowConvolution, channels: int) -> None:
        """Store each filter's scale and bias, and what its sums start from.

        That start cancels the inputs' zero point. It depends on which taps are inside the image,
        so there is one for each kind of row and of column.
        """
        super().__init__(kernel, operation, channels)
        assert operation.encoding.quantisation
        scales = operation.weight_scales * np.float32(operation.encoding.quantisation.scale)
        self.scales, self.offsets = map(self.pack_by_filter, (scales, operation.bias))
        sweeps = zip((self.rows, self.columns), self.source.shape[2:], strict=True)
        sizes = self.output.destination.shape[2:]
        (rows, row_kinds), (columns, _) = (
            np.unique(taps_inside(*sweep, size), axis=0, return_inverse=True)
            for sweep, size in zip(sweeps, sizes, strict=True)
        )
        self.column_kinds = {tuple(taps): kind for kind, taps in enumerate(columns.tolist())}
        self.row_kinds, self.row_kind_count = (
            self.kernel.constant(row_kinds.astype("i4"), Segment.CODE),
            len(rows),
        )
        by_tap = operation.narrow_weights.sum(axis=1, dtype=np.int64)
        totals = np.einsum("fyx,ry,cx->frc", by_tap, rows.astype(int), columns.astype(int))
        self.starts = self.pack_first_lanes((-operation.encoding.zero * totals).astype(np.int32))

    def start_sums(self, panel: Index, y: Index, run: TileRun, parts: list[Lanes]) -> list[Vector]:
        code = self.kernel.code
        entry = code.sext(code.extract_element(self.row_kinds.load_raw([y]), I32(0)), I64)
        row = bounded(entry, 0, self.row_kind_count - 1)
        kinds = [
            self.column_kinds[tuple(pixel in pixels for pixels in run.inside)]
            for pixel in range(run.pixels)
        ]
        starts = {
            kind: [Vector(self.kernel, self.starts.load_raw((panel, row, kind, x))) for x in parts]
            for kind in dict.fromkeys(kinds)
        }
        return [vector for kind in kinds for vector in starts[kind]]

    def finish_sums(
        self, sums: list[Vector], pixel: Sequence[Index], panel: Index, outputs: list[Lanes]
    ) -> list[Vector]:
        totals = self.integer_totals(sums, pixel, panel, outputs)
        parts = [Lanes(n * self.kernel.target.lanes, x.width) for n, x in enumerate(outputs)]
        factors = [(self.scales[panel, part], self.offsets[panel, part]) for part in parts]
        return [total.fma(*factors[n % len(parts)]) for n, total in enumerate(totals)]
