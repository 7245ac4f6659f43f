"""Draws a value on a picture, and keeps the captions apart for the browser to write.

Text that is drawn on the picture shrinks with it, and cannot be read on a phone.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from evo._util.tensors import Array
from evo.cameras.snapshots import encode_jpeg
from evo.output.draw import Picture, draw
from evo.tasks.drawing import Canvas
from evo.tasks.drawing.colors import Color, contrasting, to_bgr, to_rgb
from evo.tasks.task import Task

_MAX_CAPTIONS = 60
_MAX_LENGTH = 200


def draw_for_page(picture: Picture, value: Any, task: Task) -> tuple[bytes, list[dict[str, Any]]]:
    """Return a JPEG, and each caption's text, colours and place in fractions of the picture."""
    if isinstance(value, np.ndarray) and type(task).draw is Task.draw:  # which `draw` makes out
        return encode_jpeg(draw(picture, value).planes[0]), []
    pixels = np.array(draw(picture, None).planes[0])
    canvas = _CaptionlessCanvas(pixels)
    task.draw(canvas, value)
    canvas.finish()
    return encode_jpeg(pixels), canvas.captions


class _CaptionlessCanvas(Canvas):
    def __init__(self, picture: Array) -> None:
        super().__init__(picture)
        self.captions: list[dict[str, Any]] = []

    def draw_box(self, box: Sequence[float], caption: str = "", color: Color = 0) -> None:
        super().draw_box(box, "", color)
        self._keep(caption, min(box[0], box[2]), min(box[1], box[3]), color)

    def draw_line(
        self, points: ArrayLike, caption: str = "", color: Color = 0, closed: bool = False
    ) -> None:
        super().draw_line(points, "", color, closed)
        rows = np.asarray(points, np.float64).reshape(-1, 2)
        if len(path := rows[np.isfinite(rows).all(axis=1)]):
            x, y = path[path[:, 1].argmin()]
            self._keep(caption, x, y, color)

    def draw_text(self, text: str, color: Color = 0) -> None:
        for line in str(text).splitlines():
            self._keep(line, 0, 0, color)

    def _keep(self, text: str, x: float, y: float, color: Color) -> None:
        if text and len(self.captions) < _MAX_CAPTIONS:
            self.captions.append(
                {
                    "text": str(text)[:_MAX_LENGTH],
                    "at": [float(x) / self.width, float(y) / self.height],
                    "background": to_rgb(color),
                    "color": contrasting(to_bgr(color)),
                }
            )
