"""The places of the largest values in each row, by a tournament.

The row is the lowest level of a tree, in which each entry is the largest of a block of the level
below. A winner is found by walking down the tree. It is then struck out, and the entries above it
are worked out again. So the time is linear in the row and logarithmic for each winner, whatever
order the values come in.
"""

import itertools
import math

from llvmlite import ir

from evo.compiler.codegen.arrays import StridedArray
from evo.compiler.codegen.indices import Index, Lanes, bounded
from evo.compiler.codegen.kernel import Kernel
from evo.compiler.codegen.vectors import F32, I1, I32, I64, Vector, vector_type
from evo.compiler.kernels.output import Output
from evo.compiler.operations import Ranking

_BLOCK = 16
_ABSENT = math.nan  # which loses even to minus infinity


def emit(kernel: Kernel, operation: Ranking) -> None:
    output, source = Output(kernel, operation), kernel.bind(operation.inputs[0])
    *rows, winners = operation.output.shape
    sizes = [source.shape[-1]]
    while sizes[-1] > _BLOCK:
        sizes.append(math.ceil(sizes[-1] / _BLOCK))
    levels = [kernel.scratch(size + -size % _BLOCK) for size in sizes]

    for row in kernel.parallel(*rows):
        for level in levels:
            level[[Lanes(level.shape[0] - _BLOCK, _BLOCK)]] = kernel.number(_ABSENT)
        for part in kernel.blocks(sizes[0], _BLOCK):
            values = source[*row, part]
            kernel.give_up_if(values.is_nan())  # onnxruntime's order then depends on its method
            levels[0][[part]] = values
        for (below, above), size in zip(itertools.pairwise(levels), sizes[1:], strict=True):
            for block in kernel.loop(size):
                above[[block]] = _largest(_block(below, block))

        for rank in kernel.loop(winners):
            best, path = _largest(_block(levels[-1], 0)), list[Index]([0])
            for level, size in zip(levels[::-1], sizes[::-1], strict=True):
                lane = _first_equal(kernel, _block(level, path[0]), best)
                path.insert(0, kernel.clamp(path[0] * _BLOCK + lane, size)[0])
            output.store([(*row, rank)], [_as_float(kernel, path[0])])
            levels[0][[path[0]]] = kernel.number(_ABSENT)
            for (below, above), block in zip(itertools.pairwise(levels), path[1:], strict=False):
                above[[block]] = _largest(_block(below, block))


def _block(level: StridedArray, number: Index) -> Vector:
    return level[[Lanes(number * _BLOCK, _BLOCK)]]


def _largest(values: Vector) -> Vector:
    while half := values.width // 2:
        one, other = values.pick(range(half)), values.pick(range(half, 2 * half))
        values = one.where("uno", one, other, one.at_least(other))
    return values


def _first_equal(kernel: Kernel, values: Vector, wanted: Vector) -> Index:
    code = kernel.code
    is_equal = code.fcmp_ordered("==", values.value, wanted.resized(_BLOCK).value)
    bits = code.bitcast(is_equal, ir.IntType(_BLOCK))
    return bounded(code.zext(code.cttz(bits, I1(0)), I64), 0, _BLOCK)


def _as_float(kernel: Kernel, index: Index) -> Vector:
    number = kernel.code.sitofp(kernel.code.trunc(kernel.value(index), I32), F32)
    return Vector(kernel, kernel.code.bitcast(number, vector_type(F32, 1)))
