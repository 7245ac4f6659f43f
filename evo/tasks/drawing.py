"""Drawing boxes and captions on a BGR picture, in place."""

import colorsys
from collections.abc import Sequence

import cv2

from evo._util.tensors import Array

_FONT = cv2.FONT_HERSHEY_SIMPLEX
_BLACK = (0, 0, 0)


def caption(label: str, score: float) -> str:
    """Return text such as "tabby 87%". Of a label that lists synonyms, only the first is used."""
    return f"{label.partition(',')[0]} {score:.0%}"


def class_color(class_id: int) -> list[float]:
    """Return the BGR colour in which a class is drawn."""
    hue = class_id * 0.618 % 1  # the golden ratio keeps neighbouring classes apart
    return [255 * channel for channel in colorsys.hsv_to_rgb(hue, 0.7, 1)]


def draw_text(picture: Array, text: str, class_id: int = 0, line: int = 0) -> None:
    """Write `text` in the top left corner, `line` lines down."""
    _, height = _caption_size(picture, text)
    _draw_caption(picture, text, 0, line * height, class_id)


def draw_box(picture: Array, box: Sequence[float], text: str, class_id: int = 0) -> None:
    """Outline a box of x1, y1, x2, y2, and write `text` above it."""
    x1, y1, x2, y2 = map(round, box)
    thickness = max(1, round(3 * _font_scale(picture)))
    cv2.rectangle(picture, (x1, y1), (x2, y2), class_color(class_id), thickness)
    width, height = _caption_size(picture, text)
    if x2 - x1 >= width / 2:  # in a crowd of small boxes, captions would hide what they name
        x = max(0, min(x1, picture.shape[1] - width))
        _draw_caption(picture, text, x, max(0, y1 - height), class_id)


def _font_scale(picture: Array) -> float:
    return max(0.4, float(max(picture.shape)) / 1600)


def _caption_size(picture: Array, text: str) -> tuple[int, int]:
    scale = _font_scale(picture)
    (width, _), _ = cv2.getTextSize(text, _FONT, scale, 1)
    (_, height), _ = cv2.getTextSize("Ag", _FONT, scale, 1)
    return width + 4, height + 6


def _draw_caption(picture: Array, text: str, x: int, y: int, class_id: int) -> None:
    width, height = _caption_size(picture, text)
    cv2.rectangle(picture, (x, y), (x + width, y + height), class_color(class_id), cv2.FILLED)
    origin = (x + 2, y + height - 4)
    cv2.putText(picture, text, origin, _FONT, _font_scale(picture), _BLACK, 1, cv2.LINE_AA)
