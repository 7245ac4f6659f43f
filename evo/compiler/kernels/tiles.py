"""The register tile behind every dense product: some rows, by some vectors of columns.

At each step of the sum it loads one row of weights, and multiplies it by one broadcast input for
each of its rows. All its sums stay in registers.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from evo.compiler.codegen.arrays import StridedArray
from evo.compiler.codegen.indices import Index
from evo.compiler.codegen.vectors import Vector
from evo.compiler.target import CACHE_LINE_BYTES, L1_BYTES, L2_BYTES, Target

_MAX_ROWS, _MAX_VECTORS = 14, 6
_FMA_LATENCY = 4.5  # cycles, with the loop's own cost
_L2_BYTES_PER_CYCLE = 20


class TileShape(NamedTuple):
    rows: int
    vectors: int


def even_part(size: int, most: int) -> int:
    """The size of the parts when `size` is cut as evenly as can be into parts of at most `most`."""
    return math.ceil(size / math.ceil(size / max(most, 1)))


def choose_tile(
    target: Target, rows: int, columns: int, depth: int, padded: bool = False, temporaries: int = 0
) -> TileShape:
    """Pick the fastest tile for a (rows, depth) by (depth, columns) product.

    With `padded`, a partial tile at an edge costs as much as a whole one.
    """
    vectors = math.ceil(columns / target.lanes)

    def parts(size: int, part: int) -> Iterator[tuple[int, int]]:
        yield part, size // part
        if size % part:
            yield part if padded else size % part, 1

    def cycles(shape: TileShape) -> float:
        panel_bytes = depth * shape.vectors * target.lanes * 4
        total = sum(
            row_count * column_count * _cycles_per_step(target, height, width, panel_bytes)
            for height, row_count in parts(rows, shape.rows)
            for width, column_count in parts(vectors, shape.vectors)
        )
        return total * (1.15 if panel_bytes > L2_BYTES else 1)

    shapes, spare = [], target.registers // 16 + temporaries  # beside the sums and the weights
    for width in range(1, min(vectors, _MAX_VECTORS) + 1):
        most = min((target.registers - spare) // width - 1, _MAX_ROWS)
        shapes += [TileShape(even_part(rows, height), width) for height in range(most, 0, -1)]
    return min(shapes, key=cycles)


def _cycles_per_step(target: Target, rows: int, vectors: int, panel_bytes: int) -> float:
    """On a core that does two multiply-adds and two loads in a cycle."""
    loads = (rows + vectors) / 2
    from_l2 = vectors * target.lanes * 4 / _L2_BYTES_PER_CYCLE if panel_bytes > L1_BYTES / 2 else 0
    # Even when another limit is the tighter one, fewer loads are a little faster.
    return max(rows * vectors / 2, loads, from_l2, _FMA_LATENCY) + 0.1 * loads + 0.2


def accumulate(
    sums: list[Vector],
    row: int,
    value: Vector,
    weights: Sequence[Vector],
    multiply_add: Callable[[Vector, Vector, Vector], Vector] = Vector.fma,
) -> None:
    """Add an input, repeated across the lanes, times a row of weights to a row of the sums."""
    broadcast = value.pick([lane % value.width for lane in range(weights[0].width)])
    for place, weight in enumerate(weights, start=row * len(weights)):
        sums[place] = multiply_add(broadcast.resized(weight.width), weight, sums[place])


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
