"""Computing where a resized picture lies in the model's input."""

from collections.abc import Callable
from typing import NamedTuple

Size = tuple[int, int]
Rounding = Callable[[float], int]
_MAX_ASPECT = 16


class Placement(NamedTuple):
    """A resized picture's place in the input: its top left corner `x`, `y`, and its size.

    The corner is negative where the input shows only part of the source.
    """

    x: int
    y: int
    width: int
    height: int
    ratio: float | None = None  # if set, the scale that maps coordinates, not the rounded sizes


class Extent(NamedTuple):
    """The start and length, in fractional pixels, of a picture along one axis of its array."""

    start: float
    length: float


def letterbox(source: Size, target: Size, anchor: str) -> Placement:
    """Place the whole source inside the target, keeping its aspect ratio.

    Sizes round as in the training code that each anchor comes from: YOLOX's for top-left, and
    Ultralytics' for center.
    """
    ratio = min(target[0] / source[0], target[1] / source[1])
    if anchor == "top-left":
        width, height = (max(1, int(side * ratio)) for side in source)
        return Placement(0, 0, width, height, ratio)
    width, height = (max(1, round(side * ratio)) for side in source)
    return Placement((target[0] - width) // 2, (target[1] - height) // 2, width, height)


def center_crop(source: Size, target: Size, fraction: float, rounding: Rounding) -> Placement:
    """Place the source, in its proportions, so that the target shows `fraction` of it at most.

    torchvision rounds the offset to the nearest pixel, and transformers rounds it down.
    """
    width, height = (int(side / fraction) for side in target)
    if width * source[1] >= height * source[0]:
        height = width * source[1] // source[0]
    else:
        width = height * source[0] // source[1]
    return _centred(width, height, target, rounding)


def stretch_crop(target: Size, fraction: float, rounding: Rounding) -> Placement:
    """Stretch any source so that the target shows `fraction` of each of its sides."""
    return _centred(int(target[0] / fraction), int(target[1] / fraction), target, rounding)


def _centred(width: int, height: int, target: Size, rounding: Rounding) -> Placement:
    x, y = rounding((width - target[0]) / 2), rounding((height - target[1]) / 2)
    return Placement(-x, -y, width, height)


def long_strip_crop(source: Size, target: Size) -> tuple[int, int, int, int] | None:
    """Return the middle of a very long strip as a box, or None for a picture of ordinary shape.

    Enlarging all of such a strip for a centre crop would exhaust memory.
    """
    x = (source[0] - max(1, _MAX_ASPECT * source[1] * target[0] // target[1])) // 2
    y = (source[1] - max(1, _MAX_ASPECT * source[0] * target[1] // target[0])) // 2
    x, y = max(x, 0), max(y, 0)
    return (x, y, source[0] - x, source[1] - y) if x or y else None


def short_side_size(
    source: Size, short_side: int, long_side: int, multiple_of: int, rounding: Rounding = round
) -> Size:
    """Return the source's size with its short side at `short_side`, or less to fit `long_side`.

    Whole pixels are found as in transformers' DETR processor. Rounded down to a multiple, they are
    YOLOS's; the nearest multiple is taken of the exact size, as DPT's processor does.
    """
    short, long = sorted(source)
    exact = long_side * short / long if long / short * short_side > long_side else short_side
    sides: tuple[float, float] = exact, exact * long / short
    if multiple_of == 1 or rounding is not round:
        is_kept = round(exact) == short and long <= long_side
        sides = (short, long) if is_kept else (round(exact), int(sides[1]))
    short, long = (_to_multiple(side, multiple_of, long_side, rounding) for side in sides)
    return (short, long) if source[0] < source[1] else (long, short)


def nearest_side_size(
    source: Size, side: int, long_side: int, multiple_of: int, rounding: Rounding = round
) -> Size:
    """Return the source's size with the side that changes less at `side`, as DPT's processor does.

    So a large picture's short side is brought to that length, and a small picture's long side.
    """
    scale = min(side / source[1], side / source[0], key=lambda scale: abs(1 - scale))
    scale = min(scale, long_side / max(source))
    width, height = (_to_multiple(scale * own, multiple_of, long_side, rounding) for own in source)
    return width, height


def _to_multiple(side: float, multiple_of: int, limit: int, rounding: Rounding) -> int:
    return multiple_of * max(1, min(rounding(side / multiple_of), limit // multiple_of))
