"""The canvas on which tasks and their records draw."""

from collections.abc import Sequence

import cv2
import numpy as np
from numpy.typing import ArrayLike

from evo._util.tensors import Array
from evo.errors import FrameError
from evo.tasks.drawing.captions import CaptionLayout, Rectangle, font_size
from evo.tasks.drawing.colors import Bgr, Color, to_bgr

_MASK_OPACITY = 0.45
_MAX_COORDINATE = 2**20  # far outside any picture, and well inside OpenCV's integers


class Canvas:
    """A picture to draw on, in the frame's pixels. What falls outside it is cut off.

    Whatever the order of the calls, masks and overlays lie lowest, then boxes and lines, then
    points, then captions. Where boxes or captions compete for a place, the earlier one wins.
    """

    def __init__(self, picture: Array) -> None:
        """Draw on a BGR array in place."""
        self._picture = picture
        self.height: int = picture.shape[0]
        self.width: int = picture.shape[1]
        self._boxes: list[tuple[Rectangle, Bgr]] = []
        self._lines: list[tuple[Array, bool, Bgr]] = []
        self._points: list[tuple[Array, Bgr]] = []
        self._captions: list[tuple[Rectangle, str, Bgr]] = []
        self._corner_lines: list[tuple[str, Bgr]] = []

    def draw_box(self, box: Sequence[float], caption: str = "", color: Color = 0) -> None:
        """Outline a box of x1, y1, x2, y2, with a caption."""
        edges = np.asarray(box, np.float64)
        if edges.shape != (4,) or not np.isfinite(edges).all():
            raise FrameError(f"A box is four finite numbers, x1, y1, x2, y2; got {box!r}.")
        x1, y1, x2, y2 = _round_to_pixels(edges).tolist()
        rectangle = min(x1, x2), min(y1, y2), max(x1, x2), max(y1, y2)
        bgr = to_bgr(color)
        self._boxes.append((rectangle, bgr))
        if caption:
            self._captions.append((rectangle, str(caption), bgr))

    def draw_mask(self, mask: ArrayLike, origin: Sequence[int] = (0, 0), color: Color = 0) -> None:
        """Tint the pixels where `mask` is true. Its top left pixel lies at `origin`, an x and y."""
        inside = np.asarray(mask, bool)
        if inside.ndim != 2:
            raise FrameError(f"A mask has a height and a width; got the shape {inside.shape}.")
        x, y = map(round, origin)
        inside = inside[max(-y, 0) : max(self.height - y, 0), max(-x, 0) : max(self.width - x, 0)]
        if not inside.size:
            return
        left, top = max(x, 0), max(y, 0)
        region = self._picture[top : top + inside.shape[0], left : left + inside.shape[1]]
        tint = np.multiply(to_bgr(color), _MASK_OPACITY)
        tinted = cv2.transform(region, np.column_stack([np.eye(3) * (1 - _MASK_OPACITY), tint]))
        cv2.copyTo(tinted, inside.astype(np.uint8), region)

    def draw_points(self, points: ArrayLike, color: Color = 0) -> None:
        """Put a dot on each x, y. Points that are NaN are left out."""
        self._points.append((_finite_points(points), to_bgr(color)))

    def draw_line(
        self, points: ArrayLike, caption: str = "", color: Color = 0, closed: bool = False
    ) -> None:
        """Draw a line through each x, y in turn, and back to the first if `closed`.

        Points that are NaN are left out. The caption goes beside the highest point.
        """
        path, bgr = _finite_points(points), to_bgr(color)
        if not len(path):
            return
        self._lines.append((path, closed, bgr))
        if caption:
            highest = path[path[:, 1].argmin()]
            x, y = np.clip(highest, 0, (self.width, self.height)).tolist()
            self._captions.append(((x, y, x, y), str(caption), bgr))

    def draw_overlay(self, image: ArrayLike, opacity: ArrayLike = 0.5) -> None:
        """Blend an RGB image of bytes over the whole picture, stretching it to fit.

        `opacity` is from 0 to 1: one number, or one for each of the image's pixels.
        """
        pixels = np.asarray(image)
        weights = np.clip(np.nan_to_num(np.asarray(opacity, np.float32)), 0, 1)
        if pixels.shape[2:] != (3,) or pixels.dtype != np.uint8 or not pixels.size:
            raise FrameError(
                f"An overlay is uint8 of shape (height, width, 3); got {pixels.dtype} of shape "
                f"{pixels.shape}."
            )
        if weights.shape not in ((), pixels.shape[:2]):
            raise FrameError(
                f"opacity is one number, or of shape {pixels.shape[:2]}; got {weights.shape}."
            )
        above = self._stretch(cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR))
        if weights.ndim:
            weights = self._stretch(weights)
            self._picture[:] = cv2.blendLinear(above, self._picture, weights, 1 - weights)
        else:
            weight = float(weights)
            self._picture[:] = cv2.addWeighted(above, weight, self._picture, 1 - weight, 0)

    def draw_text(self, text: str, color: Color = 0) -> None:
        """Write text in the top left corner, below any that is there."""
        self._corner_lines += [(line, to_bgr(color)) for line in str(text).splitlines()]

    def finish(self) -> None:
        """Draw all that lies above the masks. Whoever made the canvas calls this, once."""
        picture = self._picture
        thickness = round(font_size(self.width, self.height) / 8)
        for (x1, y1, x2, y2), color in reversed(self._boxes):
            is_tiny = min(x2 - x1, y2 - y1) < 5 * thickness
            box_thickness = thickness // 2 if is_tiny else thickness
            cv2.rectangle(picture, (x1, y1), (x2, y2), color, box_thickness)
        for path, closed, color in reversed(self._lines):
            cv2.polylines(picture, [path], closed, color, thickness, cv2.LINE_AA)
        for points, color in reversed(self._points):
            for center in points.tolist():
                cv2.circle(picture, center, round(1.5 * thickness), color, cv2.FILLED, cv2.LINE_AA)
        layout = CaptionLayout(picture)
        for text, color in self._corner_lines:
            layout.write_in_corner(text, color)
        layout.protect(box for box, _ in self._boxes)
        layout.write_captions(self._captions)

    def _stretch(self, image: Array) -> Array:
        if image.shape[:2] == (self.height, self.width):
            return image
        return cv2.resize(image, (self.width, self.height), interpolation=cv2.INTER_NEAREST_EXACT)


def _finite_points(points: ArrayLike) -> Array:
    """Return rows of x, y as whole pixels, without those that are NaN or infinite."""
    rows = np.atleast_2d(np.asarray(points, np.float64))
    if rows.size and rows.shape[-1] != 2:
        raise FrameError(f"Points are rows of x, y; got the shape {rows.shape}.")
    rows = rows.reshape(-1, 2)
    return _round_to_pixels(rows[np.isfinite(rows).all(axis=1)])


def _round_to_pixels(coordinates: Array) -> Array:
    pixels: Array = coordinates.clip(-_MAX_COORDINATE, _MAX_COORDINATE).round().astype(np.int32)
    return pixels
