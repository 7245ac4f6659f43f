"""The loop nest that visits each element of some arrays once, a vector at a time."""

import itertools
import math
from collections.abc import Iterator, Sequence

from evo.compiler.codegen.arrays import Position, StridedArray, merge_axes
from evo.compiler.codegen.indices import Index, Lanes, split_lanes
from evo.compiler.codegen.kernel import Kernel
from evo.compiler.layout import outermost_first

_ENOUGH_UNITS = 32  # to share between threads; axes beyond that are plain loops


def merge_contiguous(arrays: Sequence[StridedArray], axes: Sequence[int]) -> None:
    """Make fewer and longer loops out of the axes that continue each other in every array."""
    order = outermost_first(arrays[0].strides)
    long_axes = [axis for axis in order if axis in axes and arrays[0].shape[axis] > 1]
    for outer, inner in itertools.pairwise(long_axes):
        merge_axes(arrays, outer, inner)


def cost_per_element(arrays: Sequence[StridedArray], axis: int, lanes: int) -> float:
    """Roughly the instructions for each element, if vectors run along this axis."""
    size = arrays[0].shape[axis]
    vectors = math.ceil(size / lanes)
    cost = 2.0 * vectors
    for number, array in enumerate(arrays):
        stride, is_stored = array.strides[axis], number == 0
        if stride in (0, 1):
            cost += vectors
        elif is_stored:
            cost += 2 * size
        else:
            cost += min(size, 2 * stride * vectors) if stride > 0 else size
    return cost / size


def best_vector_axis(arrays: Sequence[StridedArray], axes: Sequence[int], lanes: int) -> int | None:
    """The axis that is cheapest to run vectors along. The first array is the one that is stored."""
    return min(axes, key=lambda axis: cost_per_element(arrays, axis, lanes), default=None)


def each_vector(
    kernel: Kernel, arrays: Sequence[StridedArray], vector_axis: int | None, at_once: int = 1
) -> Iterator[list[Position]]:
    """Loop over the first array in parallel, giving up to `at_once` vectors along an axis."""
    shape, lanes = arrays[0].shape, kernel.target.lanes
    length = lanes * at_once
    order = [axis for axis in outermost_first(arrays[0].strides) if shape[axis] > 1]
    # When transposing, finish with the cache lines that a vector was gathered from.
    for array in arrays[1:]:
        if vector_axis is not None and array.strides[vector_axis] > lanes:
            order.sort(key=lambda axis, strides=array.strides: strides[axis] == 1)  # type: ignore[misc]
    counts = [
        math.ceil(shape[axis] / length) if axis == vector_axis else shape[axis] for axis in order
    ]
    shared = 0
    while shared < len(order) and math.prod(counts[:shared]) < _ENOUGH_UNITS:
        shared += 1
    position: list[Index | Lanes] = [0] * len(shape)

    def vectors() -> list[Position]:
        if vector_axis is None or not isinstance(run := position[vector_axis], Lanes):
            return [position]
        before, after = position[:vector_axis], position[vector_axis + 1 :]
        return [[*before, part, *after] for part in split_lanes(*run, lanes)]

    def nest(depth: int, units: list[Index]) -> Iterator[list[Position]]:
        if depth == len(order):
            yield vectors()
            return
        axis = order[depth]
        steps: Iterator[Index | Lanes]
        if axis == vector_axis and depth < shared:
            steps = kernel.block(units[depth], shape[axis], length)
        elif axis == vector_axis:
            steps = kernel.blocks(shape[axis], length)
        else:
            steps = iter([units[depth]]) if depth < shared else kernel.loop(shape[axis])
        for position[axis] in steps:
            yield from nest(depth + 1, units)

    for units in kernel.parallel(*counts[:shared]):
        yield from nest(0, units)
