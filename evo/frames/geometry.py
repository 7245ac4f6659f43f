"""Where a picture lands in the model's input."""

from typing import NamedTuple

Size = tuple[int, int]
_MAX_ASPECT = 16


class Placement(NamedTuple):
    """The source is resized to `width` by `height`, and its top left corner put at `x`, `y`.

    The corner is negative where the input shows only part of the source.
    """

    x: int
    y: int
    width: int
    height: int
    ratio: float | None = None  # to map coordinates by, in place of the rounded sizes


class Extent(NamedTuple):
    """The part of one side of an array that a picture fills, in pixels, which need not be whole."""

    start: float
    length: float


def letterbox(source: Size, target: Size, anchor: str) -> Placement:
    """Each anchor follows the training code that it comes from: YOLOX's, or Ultralytics'."""
    ratio = min(target[0] / source[0], target[1] / source[1])
    if anchor == "top-left":
        width, height = (max(1, int(side * ratio)) for side in source)
        return Placement(0, 0, width, height, ratio)
    width, height = (max(1, round(side * ratio)) for side in source)
    return Placement((target[0] - width) // 2, (target[1] - height) // 2, width, height)


def center_crop(source: Size, target: Size, fraction: float) -> Placement:
    """Sizes round as in torchvision's Resize and CenterCrop."""
    width, height = (int(side / fraction) for side in target)
    if width * source[1] >= height * source[0]:
        height = width * source[1] // source[0]
    else:
        width = height * source[0] // source[1]
    x, y = round((width - target[0]) / 2), round((height - target[1]) / 2)
    return Placement(-x, -y, width, height)


def middle(source: Size, target: Size) -> tuple[int, int, int, int] | None:
    """The box to keep of a strip so long that enlarging all of it would exhaust memory."""
    x = (source[0] - max(1, _MAX_ASPECT * source[1] * target[0] // target[1])) // 2
    y = (source[1] - max(1, _MAX_ASPECT * source[0] * target[1] // target[0])) // 2
    x, y = max(x, 0), max(y, 0)
    return (x, y, source[0] - x, source[1] - y) if x or y else None
