"""Softmax and layer normalisation. A row is read from memory once, and then from the cache."""

import copy
from collections.abc import Callable, Iterator, Sequence

from evo.compiler.codegen.arrays import Position, StridedArray
from evo.compiler.codegen.indices import Index, Lanes
from evo.compiler.codegen.kernel import Kernel
from evo.compiler.codegen.vectors import Vector, concatenate
from evo.compiler.kernels.functions import exp
from evo.compiler.kernels.loops import best_vector_axis, each_vector, merge_contiguous
from evo.compiler.kernels.output import Output
from evo.compiler.kernels.rows import Row
from evo.compiler.operations import Normalise

_MIN_CONTIGUOUS_ROW = 8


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
        first = load(0)  # measuring from it keeps a constant row's mean exact
        [total] = row.reduce(["add"], lambda piece: [[load(at) - first for at in piece]])
        mean = first + total / row.size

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
