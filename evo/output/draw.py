"""`evo.draw`, which gives a copy of a frame with a task's value drawn on it."""

import os
from typing import Any

import numpy as np
from PIL import Image

from evo._util.tensors import Array
from evo.engine.result import Result
from evo.errors import ConfigError, FrameError
from evo.frames import images
from evo.frames.frame import Frame
from evo.tasks.drawing import Canvas
from evo.tasks.embed import Embed
from evo.tasks.map_values import UNSEEN_CLASS
from evo.tasks.pixel_map import PixelMap
from evo.tasks.task import Task, as_task

Picture = Frame | Image.Image | bytes | str | os.PathLike[str]

_MAX_CLASS = 65_534  # larger whole numbers are measurements


def draw(frame: Picture, value: Any, *, task: Task | None = None) -> Frame:
    """Return a new BGR Frame, with the same index and time, that has `value` drawn on it.

    frame: a Frame, a PIL image, encoded bytes or a path.
    value: what any task returned, one of its records, or a Result.
    task: the task whose `draw` method to use. A PixelMap's adds the names of its classes.
    """
    if not isinstance(task, Task | None):
        raise ConfigError(f"task is an instance of evo.Task, not {task!r}.")
    source = _to_frame(frame)
    picture = np.ascontiguousarray(source.to_array("bgr"))
    canvas = Canvas(picture)
    value = value.value if isinstance(value, Result) else value
    task = as_task(task)
    if isinstance(value, np.ndarray) and type(task).draw is Task.draw:
        _draw_array(canvas, value)
    else:
        task.draw(canvas, value)
    canvas.finish()
    return Frame(picture, "bgr", index=source.index, time=source.time)


def _draw_array(canvas: Canvas, array: Array) -> None:
    """Draw a bare array as the task would whose value it looks like, or else write its shape."""
    is_numeric = array.dtype.kind in "biuf"
    if array.ndim < 2:
        Embed().draw(canvas, array)
    elif is_numeric and array.shape == (canvas.height, canvas.width) and np.isfinite(array).any():
        if array.dtype.kind in "iu" and array.min() >= UNSEEN_CLASS and array.max() <= _MAX_CLASS:
            PixelMap().draw(canvas, array.astype(np.int32))
        else:
            PixelMap().draw(canvas, np.where(np.isfinite(array), array, np.nan).astype(np.float32))
    else:
        canvas.draw_text(f"{array.dtype} {array.shape}")


def _to_frame(picture: object) -> Frame:
    if isinstance(picture, Frame):
        return picture
    if isinstance(picture, str | os.PathLike):
        return images.read_image(picture)
    if isinstance(picture, bytes | bytearray | memoryview):
        return images.decode_image(bytes(picture))
    if isinstance(picture, Image.Image):
        return images.from_pil(picture)
    if isinstance(picture, np.ndarray):
        raise FrameError(
            'An array does not say what its channels are; pass evo.Frame(array, "bgr"), or '
            '"rgb" or "gray".'
        )
    raise FrameError(
        f"draw takes a Frame, a PIL image, encoded bytes or a path, not {type(picture).__name__}."
    )
