"""Softmax and layer normalisation. A row is read from memory once, and then from the cache."""

import copy
import functools
from collections.abc import Callable, Iterator, Sequence

from evo.compiler.codegen.arrays import Position, StridedArray, width_at
from evo.compiler.codegen.indices import Index, Lanes, split_lanes
from evo.compiler.codegen.kernel import Kernel
from evo.compiler.codegen.vectors import Vector, concatenate
from evo.compiler.kernels.functions import IDENTITIES, exp
from evo.compiler.kernels.loops import best_vector_axis, each_vector, merge_contiguous
from evo.compiler.kernels.output import Output
from evo.compiler.operations import Normalise

_VECTORS_AT_ONCE = 4  # independent sums, so that each addition need not wait for the last
_MIN_CONTIGUOUS_ROW = 8

_COMBINE: dict[str, Callable[[Vector, Vector], Vector]] = {
    "add": Vector.__add__,
    # These two skip a NaN, which takes a third of the instructions.
    "maximum": lambda top, x: x.where(">", top, x, top),
    "minimum": lambda low, x: x.where("<", low, x, low),
}


class Row:
    """The last axis of an array, at one place.

    Vectors run along the row, unless the place has lanes. Then each lane is in another row.
    """

    def __init__(self, kernel: Kernel, place: Position, size: int) -> None:
        self.kernel, self.place, self.size = kernel, place, size
        self.is_along = not any(isinstance(index, Lanes) for index in place)
        self.width = min(kernel.target.lanes, Lanes(0, size).width)
        if not self.is_along:
            self.width = width_at(place)

    def pieces(self, carried: list[Vector] | None = None) -> Iterator[Sequence[Index | Lanes]]:
        """Loop over the row, giving the last coordinates of a few vectors at a time."""
        if self.is_along:
            for run in self.kernel.blocks(self.size, self.width * _VECTORS_AT_ONCE, carried):
                yield split_lanes(*run, self.width)
        else:
            for index in self.kernel.loop(self.size, carried):
                yield [index]

    def reduce(
        self,
        functions: Sequence[str],
        terms: Callable[[Sequence[Index | Lanes]], Sequence[Sequence[Vector]]],
    ) -> list[Vector]:
        """Return the row's total by each function. `terms` gives each one's terms for a piece."""
        count = min(-(-self.size // self.width), _VECTORS_AT_ONCE) if self.is_along else 1
        starts = (self.kernel.number(IDENTITIES[name], self.width) for name in functions)
        totals = [start for start in starts for _ in range(count)]
        for piece in self.pieces(totals):
            for first, (name, vectors) in enumerate(zip(functions, terms(piece), strict=True)):
                for n, (at, x) in enumerate(zip(piece, vectors, strict=True), start=first * count):
                    if isinstance(at, Lanes):
                        x = x.padded(at.count, self.width, IDENTITIES[name])
                    totals[n] = _COMBINE[name](totals[n], x)
        return [
            self._join(_COMBINE[name], totals[n * count :][:count])
            for n, name in enumerate(functions)
        ]

    def _join(self, combine: Callable[[Vector, Vector], Vector], totals: list[Vector]) -> Vector:
        total = functools.reduce(combine, totals)
        while self.is_along and total.width > 1:
            total = combine(*total.split(total.width // 2))
        return total


def emit(kernel: Kernel, operation: Normalise) -> None:
    output, source = Output(kernel, operation), kernel.bind(operation.inputs[0])
    for row in _rows(kernel, [*output.arrays, source], source):
        result_at = normalised(row, source, operation.function, operation.epsilon)
        for piece in row.pieces():
            output.store([(*row.place, at) for at in piece], list(map(result_at, piece)))


def _rows(kernel: Kernel, arrays: list[StridedArray], source: StridedArray) -> Iterator[Row]:
    *outer, size = source.shape
    merge_contiguous(arrays, range(len(outer)))
    starts = list(map(copy.copy, arrays))  # of the rows
    for array in starts:
        array.shape, array.strides = array.shape[:-1], array.strides[:-1]
    axes = [axis for axis, count in enumerate(starts[0].shape) if count > 1]
    is_along = source.strides[-1] == 1 and size >= _MIN_CONTIGUOUS_ROW
    axis = None if is_along else best_vector_axis(starts, axes, kernel.target.lanes)
    for [place] in each_vector(kernel, starts, axis):
        yield Row(kernel, place, size)


def normalised(
    row: Row, source: StridedArray, function: str, epsilon: float
) -> Callable[[Index | Lanes], Vector]:
    """Emit the passes that measure a row, and return a function that gives its results."""

    def load(at: Index | Lanes) -> Vector:
        return source[*row.place, at]

    if function == "softmax":
        return _softmax(row, load)
    mean = None
    if function == "standardise":
        mean = row.reduce(["add"], lambda piece: [list(map(load, piece))])[0] / row.size

    def centred(at: Index | Lanes) -> Vector:
        return load(at) - mean if mean else load(at)

    [squares] = row.reduce(["add"], lambda piece: [[x * x for x in map(centred, piece)]])
    scale = 1 / (squares / row.size + epsilon).intrinsic("sqrt")
    return lambda at: centred(at) * scale


def _softmax(
    row: Row, load: Callable[[Index | Lanes], Vector]
) -> Callable[[Index | Lanes], Vector]:
    kernel, width = row.kernel, row.width
    kept = kernel.scratch(*([row.size + width] if row.is_along else [row.size, width]))

    def slot(at: Index | Lanes) -> Position:
        return [Lanes(at.start, width)] if isinstance(at, Lanes) else [at, Lanes(0, width)]

    def weights(piece: Sequence[Index | Lanes]) -> list[list[Vector]]:
        gaps = [(load(at) - highest).resized(width) for at in piece]
        found = exp(concatenate(gaps)).split(width)[: len(piece)]
        for at, weight in zip(piece, found, strict=True):
            kept[slot(at)] = weight
        return [found]

    [highest] = row.reduce(["maximum"], lambda piece: [list(map(load, piece))])
    scale = 1 / row.reduce(["add"], weights)[0]
    return lambda at: kept[slot(at)] * scale
