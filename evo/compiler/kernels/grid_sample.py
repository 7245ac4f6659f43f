"""Sampling an image at points that are computed as the model runs. Lanes run along the channels."""

import itertools
from typing import NamedTuple

from llvmlite import ir

from evo.compiler.codegen.indices import Index, bounded
from evo.compiler.codegen.kernel import Kernel
from evo.compiler.codegen.vectors import I32, I64, Vector
from evo.compiler.encodings import EXACT_INTEGERS
from evo.compiler.kernels.output import Output
from evo.compiler.operations import GridSample


class _Tap(NamedTuple):
    place: Index
    is_inside: ir.Value | None
    weight: Vector


def emit(kernel: Kernel, operation: GridSample) -> None:
    output, (image, grid) = Output(kernel, operation), map(kernel.bind, operation.inputs)
    batch, channels, *sides = operation.output.shape
    for number, row in kernel.parallel(batch, sides[0]):
        for column in kernel.loop(sides[1]):
            across = _taps(kernel, operation, grid[number, row, column, 0], image.shape[3])
            down = _taps(kernel, operation, grid[number, row, column, 1], image.shape[2])
            for lanes in kernel.blocks(channels, kernel.target.lanes):
                total = kernel.number(0, lanes.width)
                for y, x in itertools.product(down, across):
                    pixel = image[number, lanes, y.place, x.place]
                    pixel = pixel.zero_unless(y.is_inside).zero_unless(x.is_inside)
                    total = pixel.fma(y.weight * x.weight, total)
                output.store([(number, lanes, row, column)], [total])


def _taps(kernel: Kernel, operation: GridSample, point: Vector, size: int) -> list[_Tap]:
    """The pixels along one axis that a coordinate from -1 to 1 falls on or between."""
    # Each step is rounded as onnxruntime rounds it, so that both find the same pixel nearest.
    if operation.aligns_corners:
        place = ((point + 1) * 0.5).fma(size - 1, 0)
    else:
        place = ((point + 1).fma(size, 0) - 1) * 0.5
    kernel.give_up_if(place.is_outside(-EXACT_INTEGERS, EXACT_INTEGERS))
    if operation.is_nearest:
        return [_tap(kernel, operation, place.intrinsic("roundeven"), size, kernel.number(1))]
    before = place.intrinsic("floor")
    return [
        _tap(kernel, operation, before, size, before + 1 - place),
        _tap(kernel, operation, before + 1, size, place - before),
    ]


def _tap(kernel: Kernel, operation: GridSample, place: Vector, size: int, weight: Vector) -> _Tap:
    code = kernel.code
    clamped = place.where(">", 0, place, 0).at_most(size - 1)  # a NaN becomes 0
    index = bounded(code.fptosi(code.extract_element(clamped.value, I32(0)), I64), 0, size - 1)
    if operation.repeats_border:
        return _Tap(index, None, weight)
    is_inside = code.fcmp_ordered("==", place.value, clamped.value)
    return _Tap(index, code.extract_element(is_inside, I32(0)), weight)
