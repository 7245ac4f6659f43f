"""Placing captions so that they stay in the picture, and cover no caption or small object."""

import bisect
import unicodedata
from collections.abc import Iterable, Sequence

import cv2
import numpy as np

from evo._util.tensors import Array
from evo._util.text import escape_unprintable
from evo.tasks.drawing import fonts
from evo.tasks.drawing.colors import Bgr, contrasting

Rectangle = tuple[int, int, int, int]  # x1, y1, x2, y2

_MAX_LENGTH = 200  # characters; no picture has room for more
_MIN_FONT_SIZE = 12
_SMALL_BOX_LINES = 3  # a box that is fewer lines tall than this could be hidden by a caption
_MAX_OVERSIZED_CAPTIONS = 20


def caption(label: str, score: float) -> str:
    """Return text such as "tabby 87%", or "age 34.5" for a score that is no probability.

    Of a label that lists synonyms, only the first is used.
    """
    number = f"{score:.0%}" if 0 <= score < 1.005 else f"{score:.4g}"
    return f"{label.partition(',')[0]} {number}"


def font_size(width: int, height: int) -> int:
    """Return a size of text that can be read when the whole picture is on a screen."""
    return max(_MIN_FONT_SIZE, round(float(np.sqrt(width * height)) / 55))


class CaptionLayout:
    """Writes captions on a BGR picture, each in the first place that is still free."""

    def __init__(self, picture: Array) -> None:
        self._picture = picture
        self._height, self._width = picture.shape[:2]
        self._size = font_size(self._width, self._height)
        self._line_height = fonts.line_height(self._size)
        self._taken = np.zeros((self._height, self._width), bool)
        self._next_line_top = 0

    def protect(self, boxes: Iterable[Rectangle]) -> None:
        """Keep captions off those of the boxes that are small enough to be hidden by one."""
        limit = _SMALL_BOX_LINES * self._line_height
        for x1, y1, x2, y2 in boxes:
            if y2 - y1 < limit and x2 - x1 < 2 * limit:
                self._taken[max(y1, 0) : max(y2, 0), max(x1, 0) : max(x2, 0)] = True

    def write_in_corner(self, text: str, color: Bgr) -> None:
        """Write the next line in the top left corner, if the picture is tall enough."""
        top = self._next_line_top
        self._next_line_top += self._line_height
        if top == 0 or self._next_line_top <= self._height:
            self._write(self._fit(text), 0, top, color)

    def write_captions(self, captions: Sequence[tuple[Rectangle, str, Bgr]]) -> None:
        """Write the captions of boxes, in order.

        In a crowd, captions far wider than their boxes are left out, as nobody could tell whose
        they were. A line's caption has a box of no width, and is always tried.
        """
        is_oversized = [
            0 < x2 - x1 < 0.6 * fonts.line_width(self._fit(text), self._size)
            for (x1, _, x2, _), text, _ in captions
        ]
        is_crowd = sum(is_oversized) > _MAX_OVERSIZED_CAPTIONS
        for (box, text, color), oversized in zip(captions, is_oversized, strict=True):
            if not (is_crowd and oversized):
                self._write_beside(box, text, color)

    def _write_beside(self, box: Rectangle, text: str, color: Bgr) -> None:
        """Write a caption against an edge of a box, unless every such place is taken."""
        x1, y1, x2, y2 = box
        if x2 < 0 or y2 < 0 or x1 > self._width or y1 > self._height:
            return
        text = self._fit(text)
        width, height = fonts.line_width(text, self._size), self._line_height
        rows = y1 - height, y1, y2, y2 - height  # above, inside the top, below, inside the bottom
        places = [(x, y) for y in rows for x in (x1, x2 - width)]
        places += [(x2, y1), (x1 - width, y1)]
        for x, y in places:
            left = max(0, min(x, self._width - width))
            top = max(0, min(y, self._height - height))
            if not self._taken[top : top + height, left : left + width].any():
                self._write(text, left, top, color)
                return

    def _fit(self, text: str) -> str:
        """Return text as one line no wider than the picture, keeping a score at its end."""
        if not (text.isascii() and text.isprintable()):
            text = escape_unprintable(unicodedata.normalize("NFC", " ".join(text.split())))
        if len(text) <= _MAX_LENGTH and fonts.line_width(text, self._size) <= self._width:
            return text
        last_word = text.rpartition(" ")[2]
        for ending in f"... {last_word}", "...", "":
            length = self._count_fitting(text, ending)
            if length > len(ending):
                return text[:length].rstrip() + ending
        return text[:1]

    def _count_fitting(self, text: str, ending: str) -> int:
        """Return how many of the text's first characters fit on a line, with `ending` added."""
        return bisect.bisect_right(
            range(1, min(len(text), _MAX_LENGTH)),
            self._width,
            key=lambda length: fonts.line_width(text[:length] + ending[:_MAX_LENGTH], self._size),
        )

    def _write(self, text: str, left: int, top: int, color: Bgr) -> None:
        ink = fonts.render(text, self._size)[: self._height - top, : self._width - left]
        area = np.s_[top : top + ink.shape[0], left : left + ink.shape[1]]
        # One matrix takes no ink to the background, and full ink to the text's colour.
        slopes = np.subtract(contrasting(color), color) / 255
        self._picture[area] = cv2.transform(ink, np.column_stack([slopes, color]))
        self._taken[area] = True
