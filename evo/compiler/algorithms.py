"""Decides which convolutions use Winograd's method, by their shapes and what follows them."""

import itertools
import math
from collections.abc import Collection
from dataclasses import replace

from evo.compiler.expressions import Apply, Number
from evo.compiler.kernels.winograd_transforms import TILE_SIZES
from evo.compiler.operations import Convolution, Graph, Operation, WinogradConvolution
from evo.compiler.target import Target

_MACS_PER_WEIGHT = 12  # that a core can do while one weight arrives from main memory
_MIXING_COST = 6  # in multiply-adds, for each channel and position of a mixed tile
_MIN_GAIN = 1.15


def choose_algorithms(graph: Graph, target: Target, exact_outputs: Collection[str] = ()) -> Graph:
    """Use Winograd's method wherever it is faster and its rounding cannot matter.

    Its error is relative to a tile's largest value, so a result that should be exactly zero or
    never negative may be slightly negative. That is harmless unless it reaches a square root or a
    divisor, or one of `exact_outputs`, before another layer mixes values of both signs.
    """
    sensitive = {graph.outputs[name] for name in exact_outputs}
    operations = []
    for operation in reversed(graph.operations):
        is_sensitive = operation.output.tensor in sensitive or _is_singular(operation)
        if is_sensitive:
            mixes = isinstance(operation, Convolution) and _mixes_signs(operation)
            views = operation.epilogue.views() if mixes else operation.reads()
            sensitive.update(view.tensor for view in views)
        elif isinstance(operation, Convolution) and (tile := _best_tile(operation, target)):
            operation = WinogradConvolution(**vars(operation), tile=tile)
        operations.append(operation)
    return replace(graph, operations=operations[::-1])


def _is_singular(operation: Operation) -> bool:
    """Whether its epilogue can turn a tiny error near zero into a large one."""
    return any(
        node.function == "sqrt"
        or (node.function == "divide" and not isinstance(node.arguments[1], Number))
        for node in operation.epilogue.nodes()
        if isinstance(node, Apply)
    )


def _mixes_signs(convolution: Convolution) -> bool:
    filters = convolution.weights.reshape(len(convolution.weights), -1)
    one_signed = (filters.min(axis=1) >= 0) != (filters.max(axis=1) <= 0)
    return not one_signed.all()


def _best_tile(convolution: Convolution, target: Target) -> tuple[int, int] | None:
    """The fastest size of tile, or None if the direct method is about as fast or does not apply."""
    sweeps = convolution.rows, convolution.columns
    if convolution.groups > 1 or any(sweep[:3] != (3, 1, 1) for sweep in sweeps):
        return None
    batch, filters, height, width = convolution.output.shape
    depth = convolution.weights.shape[1]
    if min(filters, depth) < target.lanes / 2 or not _mixes_signs(convolution):
        return None
    padded_filters, padded_depth = (n + -n % target.lanes for n in (filters, depth))

    def cost(uses_of_a_weight: int, taps: int) -> float:
        return float(taps * depth * padded_filters * max(uses_of_a_weight, _MACS_PER_WEIGHT))

    def winograd_cost(tile: tuple[int, int]) -> float:
        tiles = batch * math.ceil(height / tile[0]) * math.ceil(width / tile[1])
        positions = (tile[0] + 2) * (tile[1] + 2)
        mixing = tiles * positions * (padded_depth + padded_filters) * _MIXING_COST
        return cost(tiles, positions) + mixing

    best = min(itertools.product(TILE_SIZES, TILE_SIZES), key=winograd_cost)
    direct = cost(batch * height * width, 9)
    return best if winograd_cost(best) * _MIN_GAIN < direct else None
