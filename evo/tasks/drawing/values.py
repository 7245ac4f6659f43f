"""How values are drawn when their task does not say: records, and arrays of one value a pixel."""

from collections.abc import Mapping
from typing import Any

import cv2
import numpy as np

from evo._util.tensors import Array
from evo.tasks.drawing.canvas import Canvas
from evo.tasks.drawing.captions import caption
from evo.tasks.drawing.colors import to_rgb

_PALETTE = np.array([to_rgb(number) for number in range(256)], np.uint8)
_MATTE_COLOR = 1


def get_field(record: Any, name: str) -> Any:
    """Return a field of a record, which is an object or a dict, or None if it has no such field."""
    return record.get(name) if isinstance(record, Mapping) else getattr(record, name, None)


def is_record(value: Any) -> bool:
    """Return whether a value draws itself, or has a box that can be drawn."""
    if hasattr(value, "draw"):
        return True
    box = get_field(value, "box")
    return isinstance(box, list | tuple | np.ndarray) and len(box) == 4


def draw_record(canvas: Canvas, record: Any) -> None:
    """Let a record draw itself, or else outline its box with its `id`, `label` and `score`."""
    if hasattr(record, "draw"):
        record.draw(canvas)
        return
    label, score = get_field(record, "label"), get_field(record, "score")
    text = "" if label is None else str(label)
    if score is not None:
        text = caption(text, score)
    color = get_field(record, "class_id")
    identity = get_field(record, "id")
    if identity is not None:
        text, color = f"#{identity} {text}", identity
    if not isinstance(color, int | np.integer):
        color = 0
    canvas.draw_box(get_field(record, "box"), text.strip(), color)


def draw_array(canvas: Canvas, array: Array) -> None:
    """Draw an array of the frame's size as classes, a matte or depth. Of others, write the shape.

    Whole numbers are classes, of which 0 is left clear. Fractions from 0 to 1 are a matte. Any
    other numbers are coloured from blue at the lowest to red at the highest.
    """
    if array.shape != (canvas.height, canvas.width) or array.dtype.kind not in "biuf":
        canvas.draw_text(f"{array.dtype} {array.shape}")
    elif array.dtype.kind == "b":
        canvas.draw_mask(array, color=_MATTE_COLOR)
    elif array.dtype.kind in "iu":
        colors = np.take(_PALETTE, array.astype(np.uint8), axis=0)
        canvas.draw_overlay(colors, (array != 0) * np.float32(0.5))
    elif array.min() >= 0 and array.max() <= 1:
        tint = np.tile(_PALETTE[_MATTE_COLOR], (*array.shape, 1))
        canvas.draw_overlay(tint, array * 0.6)
    else:
        _draw_heat_map(canvas, array)


def _draw_heat_map(canvas: Canvas, array: Array) -> None:
    is_finite = np.isfinite(array)
    if not is_finite.any():
        return
    values = np.where(is_finite, array, array[is_finite].min()).astype(np.float32)
    levels = ((values - values.min()) * (255 / (np.ptp(values) or 1))).round().astype(np.uint8)
    colors = cv2.cvtColor(cv2.applyColorMap(levels, cv2.COLORMAP_TURBO), cv2.COLOR_BGR2RGB)
    canvas.draw_overlay(colors, is_finite * np.float32(0.7))
