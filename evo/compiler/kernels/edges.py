"""Sorts the tiles along a row by which of their taps fall in the padding.

Each kind gets code of its own, which leaves those taps out. So no padded copy is made, and the
tiles in the middle check nothing.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from evo._util.tensors import Array
from evo.compiler.operations import Sweep


class TileRun(NamedTuple):
    """Neighbouring tiles of one kind."""

    first: int
    count: int  # type: ignore[assignment]  # it hides tuple.count
    pixels: int  # in each tile
    inside: tuple[range, ...]  # for each tap, the tile's pixels that read the input there


def taps_inside(sweep: Sweep, inputs: int, outputs: int) -> Array:
    """For each output and each tap, whether it reads the input."""
    starts = np.arange(outputs)[:, None] * sweep.stride - sweep.pad
    positions = starts + np.arange(sweep.taps) * sweep.dilation
    return (positions >= 0) & (positions < inputs)


def tile_runs(sweep: Sweep, inputs: int, outputs: int, tile_pixels: int) -> Iterator[TileRun]:
    def kind(start: int) -> tuple[int, tuple[range, ...]]:
        pixels, inside = min(tile_pixels, outputs - start), []
        for tap in range(sweep.taps):
            first_input = start * sweep.stride + tap * sweep.dilation - sweep.pad
            low = max(0, -(first_input // sweep.stride))
            high = min(pixels, (inputs - 1 - first_input) // sweep.stride + 1)
            inside.append(range(low, high))
        return pixels, tuple(inside)

    first = 0
    for (pixels, inside), tiles in itertools.groupby(range(0, outputs, tile_pixels), kind):
        count = sum(1 for _ in tiles)
        yield TileRun(first, count, pixels, inside)
        first += count
