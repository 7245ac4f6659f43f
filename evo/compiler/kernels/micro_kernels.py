"""The register tile behind every dense product: some rows, by some vectors of columns.

A `MicroKernel` describes one, and a `Tile` emits it. At each step of the sum it loads one row of
weights, and multiplies it by one broadcast input for each of its rows. All its sums stay in
registers. Its operands come from functions, so they can lie in any array.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from evo._util.tensors import Array
from evo.compiler.codegen.arrays import StridedArray
from evo.compiler.codegen.indices import Index, Lanes, split_lanes
from evo.compiler.codegen.vectors import Vector
from evo.compiler.dot_products import FMA, DotProduct
from evo.compiler.kernels.dot_instructions import add_dot_product
from evo.compiler.target import CACHE_LINE_BYTES, L1_BYTES, L2_BYTES, Target

_MAX_ROWS, _MAX_VECTORS = 14, 6
_FMA_LATENCY = 4.5  # cycles, with the loop's own cost
_L2_BYTES_PER_CYCLE = 20


class MicroKernel(NamedTuple):
    """A tile's shape, and the instruction that multiplies in it."""

    dot: DotProduct
    rows: int
    vectors: int
    lanes: int

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes

    def parts(self, columns: int) -> list[Lanes]:
        """Return the whole vectors that hold this many columns."""
        parts = split_lanes(0, columns, self.lanes)
        return [Lanes(part.start, max(part.width, self.dot.min_lanes)) for part in parts]


class Tile(list[Vector]):
    """The sums of a micro-kernel, row by row. Loops carry it as they do any list of vectors."""

    def __init__(self, micro: MicroKernel, sums: Iterable[Vector]) -> None:
        super().__init__(sums)
        self._dot = micro.dot

    def add(self, row: int, inputs: Vector, weights: Sequence[Vector]) -> None:
        """Add some inputs, repeated across the lanes, times a row of weights to a row of sums."""
        broadcast = inputs.pick([lane % inputs.width for lane in range(weights[0].width)])
        for place, weight in enumerate(weights, start=row * len(weights)):
            factor = broadcast.resized(weight.width)
            self[place] = add_dot_product(self._dot, self[place], factor, weight)

    def multiply(
        self,
        steps: Iterable[Index],
        inputs: Callable[[int, Index], Vector],
        weights: Callable[[Index], Sequence[Vector]],
    ) -> None:
        """Add a product, given its loop, the input at a row and a step, and a step's weights."""
        for step in steps:
            factors = weights(step)
            for row in range(len(self) // len(factors)):
                self.add(row, inputs(row, step), factors)


def pack_panels(values: Array, groups: int, width: int) -> Array:
    """Rearrange (filters, ...) into (panels, ..., width), padding each group with zeros."""
    grouped = values.reshape(groups, -1, *values.shape[1:])
    padding = [(0, 0), (0, -grouped.shape[1] % width), *[(0, 0)] * (values.ndim - 1)]
    return np.moveaxis(np.pad(grouped, padding).reshape(-1, width, *values.shape[1:]), 1, -1)


def even_part(size: int, most: int) -> int:
    """The size of the parts when `size` is cut as evenly as can be into parts of at most `most`."""
    return math.ceil(size / math.ceil(size / max(most, 1)))


def choose_micro_kernel(
    target: Target, rows: int, columns: int, depth: int, dot: DotProduct = FMA, padded: bool = False
) -> MicroKernel:
    """Pick the fastest tile for a (rows, depth) by (depth, columns) product of 32-bit words.

    With `padded`, a partial tile at an edge costs as much as a whole one.
    """
    vectors = math.ceil(columns / target.lanes)

    def parts(size: int, part: int) -> Iterator[tuple[int, int]]:
        yield part, size // part
        if size % part:
            yield part if padded else size % part, 1

    def cycles(shape: MicroKernel) -> float:
        panel_bytes = depth * shape.columns * 4
        total = sum(
            row_count * column_count * _cycles_per_step(target, height, width, panel_bytes)
            for height, row_count in parts(rows, shape.rows)
            for width, column_count in parts(vectors, shape.vectors)
        )
        return total * (1.15 if panel_bytes > L2_BYTES else 1)

    shapes = []
    for width in range(1, min(vectors, _MAX_VECTORS) + 1):
        most = most_rows(target, width, dot)
        heights = (even_part(rows, height) for height in range(most, 0, -1))
        shapes += [MicroKernel(dot, height, width, target.lanes) for height in heights]
    return min(shapes, key=cycles)


def most_rows(target: Target, vectors: int, dot: DotProduct) -> int:
    """The height of the tallest tile of this width that fits the registers."""
    spare = target.registers // 16 + dot.temporaries  # beside the sums and the weights
    return min((target.registers - spare) // vectors - 1, _MAX_ROWS)


def _cycles_per_step(target: Target, rows: int, vectors: int, panel_bytes: int) -> float:
    """On a core that does two multiply-adds and two loads in a cycle."""
    loads = (rows + vectors) / 2
    from_l2 = vectors * target.lanes * 4 / _L2_BYTES_PER_CYCLE if panel_bytes > L1_BYTES / 2 else 0
    # Even when another limit is the tighter one, fewer loads are a little faster.
    return max(rows * vectors / 2, loads, from_l2, _FMA_LATENCY) + 0.1 * loads + 0.2


def prefetch_next_panel(
    weights: StridedArray, panel: Index, tile: Index, tiles: int, step: Index, steps: int
) -> None:
    """Fetch this step's share of the next panel of weights, while `tiles` tiles use this one.

    Weights come from main memory in each frame. Without this, a panel's first tile would wait for
    them and leave the memory idle during the others.
    """
    panel_bytes = math.prod(weights.shape[1:]) * weights.dtype.itemsize
    share = math.ceil(panel_bytes / (tiles * steps))
    start = (panel + 1) * panel_bytes + (tile * steps + step) * share
    for line in range(0, share, CACHE_LINE_BYTES):
        weights.prefetch(start + line)
