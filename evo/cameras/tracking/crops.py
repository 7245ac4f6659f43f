"""Runs other engines on the parts of a frame that show objects."""

from typing import Any

from evo._util.tensors import Array
from evo.engine.engine import Engine, resolved_model
from evo.errors import ConfigError, warn
from evo.frames.frame import Frame

_EDGE = 0.01  # of the picture's side; a box so near its edge is probably cut off
_MAX_COVERED = 0.15  # of a box's area, by another box


def checked_engine(role: str, engine: object) -> Engine:
    """Return an engine that takes pictures and has a task, or raise ConfigError."""
    if not isinstance(engine, Engine):
        raise ConfigError(f"{role} takes an evo.Engine, not {engine!r:.60}.")
    resolved = resolved_model(engine)
    if resolved.preprocessor is None:
        raise ConfigError(f"The engine for {role} cannot take crops. {resolved.why_no_recipe}")
    if task_of(engine) is None:
        raise ConfigError(f"The engine for {role} has no task; give it a postprocess.")
    return engine


def task_of(engine: Engine) -> object:
    return resolved_model(engine).postprocess


def has_pixels(box: Array, frame: Frame) -> bool:
    """Return whether a box holds enough of the frame to be cropped."""
    x1, y1, x2, y2 = box
    return bool(min(x2, frame.width) - max(x1, 0) >= 2 and min(y2, frame.height) - max(y1, 0) >= 2)


def is_cut_off(box: Array, frame: Frame) -> bool:
    """Return whether an object is partly beyond the picture's left or right edge.

    The top and the bottom do not count, since many cameras never see anyone's head or feet.
    """
    margin = _EDGE * frame.width
    return bool(box[0] < margin or box[2] > frame.width - margin)


def is_covered(row: int, boxes: Array) -> bool:
    """Return whether the crop of one of a frame's boxes shows much of another."""
    box = boxes[row]
    sides = boxes[:, 2:].clip(max=box[2:]) - boxes[:, :2].clip(min=box[:2])
    shared = sides.clip(min=0).prod(axis=1)
    shared[row] = 0
    return bool(shared.max() > _MAX_COVERED * (box[2:] - box[:2]).prod())


def run_on_crops(role: str, engine: Engine, frame: Frame, boxes: Array) -> dict[int, Any]:
    """Return the engine's value for each box, by its position. One that fails gets a warning."""
    if not len(boxes):
        return {}
    values = {}
    crops = [frame.crop(box.tolist()) for box in boxes]
    for position, result in enumerate(engine.map(crops, errors="yield")):
        if result.error is None:
            values[position] = result.value
        else:
            warn(f"The engine for {role} failed on a crop, which is left out: {result.error}")
    return values
