"""Computing where a resized picture lies in the model's input."""

from typing import NamedTuple

Size = tuple[int, int]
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


def center_crop(source: Size, target: Size, fraction: float) -> Placement:
    """Place the source so that it covers the target, rounding as torchvision's transforms do."""
    width, height = (int(side / fraction) for side in target)
    if width * source[1] >= height * source[0]:
        height = width * source[1] // source[0]
    else:
        width = height * source[0] // source[1]
    x, y = round((width - target[0]) / 2), round((height - target[1]) / 2)
    return Placement(-x, -y, width, height)


def long_strip_crop(source: Size, target: Size) -> tuple[int, int, int, int] | None:
    """Return the middle of a very long strip as a box, or None for a picture of ordinary shape.

    Enlarging all of such a strip for a centre crop would exhaust memory.
    """
    x = (source[0] - max(1, _MAX_ASPECT * source[1] * target[0] // target[1])) // 2
    y = (source[1] - max(1, _MAX_ASPECT * source[0] * target[1] // target[0])) // 2
    x, y = max(x, 0), max(y, 0)
    return (x, y, source[0] - x, source[1] - y) if x or y else None


def short_side_size(source: Size, short_side: int, long_side: int, multiple_of: int) -> Size:
    """Return the source's size with its short side at `short_side`, or less to fit `long_side`.

    Sizes round as in Hugging Face's image processors: as DETR's does, or to the nearest multiple
    as DPT's does.
    """
    short, long = sorted(source)
    exact = long_side * short / long if long / short * short_side > long_side else short_side
    if multiple_of > 1:
        most = long_side // multiple_of
        counts = (round(side / multiple_of) for side in (exact, exact * long / short))
        short, long = (multiple_of * max(1, min(count, most)) for count in counts)
    elif round(exact) != short or long > long_side:
        short, long = max(1, round(exact)), max(1, int(exact * long / short))
    return (short, long) if source[0] < source[1] else (long, short)
