"""Reading and drawing records of any type, a user's own included."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from evo.tasks.drawing.canvas import Canvas
from evo.tasks.drawing.captions import caption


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
