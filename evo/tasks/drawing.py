"""The canvas on which tasks and their records draw."""

import colorsys
from collections.abc import Sequence

import cv2
import numpy as np
from numpy.typing import ArrayLike

from evo._util.tensors import Array

# A number, such as a class or a track's id, which picks from a palette. Or red, green and blue.
Color = int | Sequence[int]

_FONT = cv2.FONT_HERSHEY_SIMPLEX
_MASK_OPACITY = 0.45


def caption(label: str, score: float) -> str:
    """Return text such as "tabby 87%". Of a label that lists synonyms, only the first is used."""
    return f"{label.partition(',')[0]} {score:.0%}"


def to_rgb(color: Color) -> tuple[int, ...]:
    """Return a colour's red, green and blue, from 0 to 255."""
    if not isinstance(color, int | np.integer):
        return tuple(map(int, color))
    hue = color * 0.618 % 1  # the golden ratio keeps neighbouring classes apart
    return tuple(round(255 * channel) for channel in colorsys.hsv_to_rgb(hue, 0.7, 1)[::-1])


class Canvas:
    """A picture to draw on, in the frame's pixels. Captions are placed last, above all else."""

    def __init__(self, picture: Array) -> None:
        """Draw on a BGR array in place."""
        self._picture = picture
        self.height, self.width = picture.shape[:2]
        self._scale = max(0.4, max(self.height, self.width) / 1600)
        self._thickness = max(1, round(3 * self._scale))
        self._captions: list[tuple[str, int, int, Color]] = []
        self._text_lines = 0

    def draw_box(self, box: Sequence[float], caption: str = "", color: Color = 0) -> None:
        """Outline a box of x1, y1, x2, y2, with a caption."""
        x1, y1, x2, y2 = map(round, box)
        cv2.rectangle(self._picture, (x1, y1), (x2, y2), to_rgb(color)[::-1], self._thickness)
        self._captions.append((caption, x1, y1, color))

    def draw_mask(self, mask: ArrayLike, origin: Sequence[int] = (0, 0), color: Color = 0) -> None:
        """Tint the pixels where `mask` is true. Its top left pixel lies at `origin`, an x and y."""
        x, y = origin
        inside = np.asarray(mask, bool)
        region = self._picture[y : y + inside.shape[0], x : x + inside.shape[1]]
        tint = np.array(to_rgb(color)[::-1]) * _MASK_OPACITY
        region[inside] = region[inside] * (1 - _MASK_OPACITY) + tint

    def draw_points(self, points: ArrayLike, color: Color = 0) -> None:
        """Put a dot on each x, y."""
        for x, y in np.reshape(points, (-1, 2)).round().astype(int).tolist():
            cv2.circle(self._picture, (x, y), 2 * self._thickness, to_rgb(color)[::-1], cv2.FILLED)

    def draw_line(
        self, points: ArrayLike, caption: str = "", color: Color = 0, closed: bool = False
    ) -> None:
        """Draw a line through each x, y in turn, and back to the first if `closed`."""
        path = np.reshape(points, (-1, 2)).round().astype(np.int32)
        cv2.polylines(self._picture, [path], closed, to_rgb(color)[::-1], self._thickness)
        self._captions.append((caption, *path[0].tolist(), color))

    def draw_overlay(self, image: ArrayLike, opacity: ArrayLike = 0.5) -> None:
        """Blend an RGB image over the whole picture. `opacity` is one number, or one a pixel."""
        weights = np.asarray(opacity, np.float32)[..., None]
        self._picture[:] = self._picture * (1 - weights) + np.asarray(image)[..., ::-1] * weights

    def draw_text(self, text: str, color: Color = 0) -> None:
        """Write a line in the top left corner, below any earlier ones."""
        self._text_lines += 1
        self._captions.append((text, 0, round(self._text_lines * 36 * self._scale), color))

    def finish(self) -> None:
        """Place the captions. Whoever made the canvas calls this, once."""
        for text, x, y, color in self._captions:
            if text:
                (width, height), _ = cv2.getTextSize(text, _FONT, self._scale, 1)
                y = max(y, height)
                fill = to_rgb(color)[::-1]
                cv2.rectangle(self._picture, (x, y - height), (x + width, y), fill, cv2.FILLED)
                cv2.putText(self._picture, text, (x, y), _FONT, self._scale, (0, 0, 0))
