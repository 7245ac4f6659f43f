"""COCO's run-length form of a mask, as pycocotools reads it."""

from typing import Any

import numpy as np

from evo._util.tensors import Array
from evo.frames.geometry import Size


def encode_mask(crop: Array, origin: tuple[int, int], size: Size) -> dict[str, Any]:
    """Return the run-length form of a mask that is false outside a crop.

    `origin` is the x and y of the crop's corner, and `size` the whole mask's width and height.
    """
    width, height = size
    return {"size": [height, width], "counts": _compress(_count_runs(crop, origin, size))}


def _count_runs(crop: Array, origin: tuple[int, int], size: Size) -> Array:
    """Return the lengths of the runs of false and true in turn, down each column from the left."""
    width, height = size
    bordered = np.pad(crop, ((1, 1), (0, 0)))
    changes = np.flatnonzero(bordered[1:] != bordered[:-1])
    rows, columns = np.divmod(changes.astype(np.int64), max(crop.shape[1], 1))
    edges = (columns + origin[0]) * height + rows + origin[1]
    # A run that leaves the foot of one column and enters the next gives the same edge twice.
    edges, repeats = np.unique(edges, return_counts=True)
    edges = edges[(repeats == 1) & (edges < width * height)]
    runs: Array = np.diff(edges, prepend=0, append=width * height)
    return runs


def _compress(runs: Array) -> str:
    """Return run lengths as COCO's text.

    From the fourth on, each run is stored as its difference from the run two before it. A number is
    signed, and takes five bits a character, lowest first. A sixth bit says that more follow.
    """
    numbers = runs.copy()
    numbers[3:] -= runs[1:-2]
    most_digits = int(abs(numbers).max()).bit_length() // 5 + 1
    shifted = numbers[:, None] >> (5 * np.arange(most_digits))
    is_continued = (shifted < -16) | (shifted > 15)
    is_used = np.ones_like(is_continued)
    is_used[:, 1:] = is_continued[:, :-1]
    characters = (shifted & 31) + 32 * is_continued + ord("0")
    return bytes(characters[is_used].astype(np.uint8)).decode("ascii")
