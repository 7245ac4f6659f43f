"""Sums, maxima and minima over some axes."""

import math
from collections.abc import Iterator, Sequence

from evo.compiler.codegen.arrays import width_at
from evo.compiler.codegen.indices import Index, Lanes
from evo.compiler.codegen.kernel import Kernel
from evo.compiler.codegen.vectors import Vector
from evo.compiler.kernels.functions import FUNCTIONS, IDENTITIES
from evo.compiler.kernels.loops import best_vector_axis, each_vector, merge_contiguous
from evo.compiler.kernels.output import Output
from evo.compiler.operations import Reduce

_VECTORS_AT_ONCE = 4  # independent sums, so that each addition need not wait for the last
_MIN_CONTIGUOUS_RUN = 8


def emit(kernel: Kernel, operation: Reduce) -> None:
    reduction = _Reduction(kernel, operation)
    reduction.emit()


class _Reduction:
    def __init__(self, kernel: Kernel, operation: Reduce) -> None:
        self.kernel, self.output = kernel, Output(kernel, operation)
        self.source = kernel.bind(operation.inputs[0])
        self.combine = FUNCTIONS[operation.function]
        self.identity = IDENTITIES[operation.function]
        self.kept = range(operation.output.rank)
        self.reduced = range(operation.output.rank, len(self.source.shape))
        self.arrays = [*self.output.arrays, self.source]

    def emit(self) -> None:
        merge_contiguous(self.arrays, self.kept)
        shape, strides = self.source.shape, self.source.strides
        for axis in self.reduced:
            if strides[axis] == 1 and (shape[axis] >= _MIN_CONTIGUOUS_RUN or not self.kept):
                self._along_vectors(axis)
                return
        self._across_vectors()

    def _across_vectors(self) -> None:
        """Each lane belongs to another output."""
        kernel, lanes = self.kernel, self.kernel.target.lanes
        axis = best_vector_axis(self.arrays, self.kept, lanes)
        is_contiguous = axis is not None and self.source.strides[axis] == 1
        at_once = _VECTORS_AT_ONCE if is_contiguous else 1
        for positions in each_vector(kernel, self.arrays, axis, at_once):
            totals = [kernel.number(self.identity, width_at(at)) for at in positions]
            for inner in self._loops(self.reduced, totals):
                for number, position in enumerate(positions):
                    totals[number] = self.combine(totals[number], self.source[*position, *inner])
            self.output.store(positions, totals)

    def _along_vectors(self, axis: int) -> None:
        """All lanes belong to one output, and are combined at the end."""
        kernel, size = self.kernel, self.source.shape[axis]
        width = min(kernel.target.lanes, 2 ** int(math.log2(size)))
        others = [each for each in self.reduced if each != axis]
        place = axis - len(self.kept)
        for [position] in each_vector(kernel, self.arrays, None):
            totals = [kernel.number(self.identity, width), kernel.number(self.identity)]
            for inner in self._loops(others, totals):
                for run in kernel.blocks(size, width, totals):
                    # The last few elements go in pieces of 8, 4, 2 and 1, so no lane is empty.
                    for part in _powers_of_two(run):
                        values = self.source[*position, *inner[:place], part, *inner[place:]]
                        if part.count == width:
                            totals[0] = self.combine(totals[0], values)
                        else:
                            totals[1] = self.combine(totals[1], self._across_lanes(values))
            total = self._across_lanes(totals[0])
            total = self.combine(total, totals[1]) if size % width else total
            self.output.store([position], [total])

    def _across_lanes(self, vector: Vector) -> Vector:
        while half := vector.width // 2:
            vector = self.combine(vector.pick(range(half)), vector.pick(range(half, 2 * half)))
        return vector

    def _loops(self, axes: Sequence[int], totals: list[Vector]) -> Iterator[list[Index]]:
        """Loop over some axes. Each inner loop has totals of its own, which keeps sums accurate."""
        if not axes:
            yield []
            return
        for index in self.kernel.loop(self.source.shape[axes[0]], totals):
            outer = list(totals)
            if axes[1:]:
                totals[:] = [self.kernel.number(self.identity, x.width) for x in outer]
            for inner in self._loops(axes[1:], totals):
                yield [index, *inner]
            if axes[1:]:
                totals[:] = map(self.combine, outer, list(totals))


def _powers_of_two(run: Lanes) -> Iterator[Lanes]:
    start = run.start
    for bit in reversed(range(run.count.bit_length())):
        if count := run.count & 1 << bit:
            yield Lanes(start, count)
            start += count
