"""Winograd's minimal filtering along one axis: m outputs of a 3-tap filter from m + 2 products.

The inputs and the filter are each mixed into m + 2 values, those are multiplied in pairs, and the
products are mixed into the outputs. This is Toom-Cook multiplication at a few points.
"""

from collections.abc import Sequence

import numpy as np

from evo._util.tensors import Array
from evo.compiler.codegen.vectors import Vector

TILE_SIZES = (2, 4)

# For m = 4 the points are 0, ±A, ±B and infinity. These round less than the textbook's 1 and 2.
_A, _B = 0.625, 1.5
_POINTS = {2: (0.0, 1.0, -1.0), 4: (0.0, _A, -_A, _B, -_B)}


def filter_matrix(outputs: int) -> Array:
    """The (outputs + 2, 3) matrix that mixes a filter's taps."""
    points = np.array(_POINTS[outputs])
    scales = (points[:, None] - points + np.eye(len(points))).prod(axis=1)
    return np.vstack([np.vander(points, 3, increasing=True) / scales[:, None], [0, 0, 1]])


def mix_inputs(x: Sequence[Vector]) -> list[Vector]:
    if len(x) == 4:
        return [x[2] - x[0], x[2] + x[1], x[2] - x[1], x[3] - x[1]]
    mixed = [x[0].fma((_A * _B) ** 2, x[2].fma(-(_A**2 + _B**2), x[4]))]
    for point, other in (_A, _B), (_B, _A):
        even, odd = x[2].fma(-(other**2), x[4]), x[1].fma(-(other**2), x[3])
        mixed += odd.fma(point, even), odd.fma(-point, even)
    return [*mixed, x[1].fma((_A * _B) ** 2, x[3].fma(-(_A**2 + _B**2), x[5]))]


def mix_products(x: Sequence[Vector]) -> list[Vector]:
    if len(x) == 4:
        return [x[0] + x[1] + x[2], x[1] - x[2] + x[3]]
    even_a, odd_a, even_b, odd_b = x[1] + x[2], x[1] - x[2], x[3] + x[4], x[3] - x[4]
    return [
        x[0] + even_a + even_b,
        odd_a.fma(_A, odd_b * _B),
        even_a.fma(_A**2, even_b * _B**2),
        odd_a.fma(_A**3, odd_b.fma(_B**3, x[5])),
    ]
