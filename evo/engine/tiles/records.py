"""Moves a tile's records into the whole picture, and joins the parts of one object."""

import copy
import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np

from evo._util.tensors import Array
from evo.engine.tiles.cutting import Area
from evo.errors import FrameError
from evo.frames.geometry import Size
from evo.tasks.context import Box
from evo.tasks.lazy_mask import LazyMask, MaskGrid

Part = tuple[Any, Area]  # a record, and the tile in whose pixels it is

_UNIT_CORNERS = np.array([(-0.5, -0.5), (0.5, -0.5), (0.5, 0.5), (-0.5, 0.5)])


def checked_records(value: Any) -> list[Any]:
    """Return a task's value if it is a list of records that can be merged, or raise FrameError."""

    def is_record(record: Any) -> bool:
        has_fields = all(hasattr(record, name) for name in ("box", "score", "class_id"))
        return has_fields and (hasattr(record, "_replace") or dataclasses.is_dataclass(record))

    if isinstance(value, list) and all(map(is_record, value)):
        return value
    raise FrameError(
        "With tiles, a task must return a list of named tuples or dataclasses that have a box, a "
        f"score and a class_id, not {value!r:.60}."
    )


def in_picture(parts: Sequence[Part], box: Box, score: float, size: Size) -> Any:
    """Return the first part's record with this box and score, and the shape of all the parts."""
    record = parts[0][0]
    changes: dict[str, Any] = {"box": box, "score": score}
    if hasattr(record, "lazy_mask"):
        changes["lazy_mask"] = _PlacedMask(parts, box, size)
    if hasattr(record, "keypoints"):
        changes["keypoints"] = _surest_keypoints(parts)
    if hasattr(record, "corners"):
        changes |= _turned_box(parts)
    if dataclasses.is_dataclass(record):
        return dataclasses.replace(record, **changes)  # type: ignore[type-var]
    return record._replace(**changes)


def _surest_keypoints(parts: Sequence[Part]) -> Array:
    """Return each keypoint from the part that is most confident of it."""
    points = np.stack([record.keypoints for record, _ in parts])
    points[:, :, :2] += np.array([tile[:2] for _, tile in parts], points.dtype)[:, None]
    if points.shape[2] < 3:
        return np.array(points[0])
    return np.array(points[points[:, :, 2].argmax(axis=0), np.arange(points.shape[1])])


def _turned_box(parts: Sequence[Part]) -> dict[str, Any]:
    """Return the fields of the smallest oriented box around the parts' corners."""
    points = np.concatenate([np.add(record.corners, tile[:2]) for record, tile in parts])
    if len(parts) == 1 or not hasattr(parts[0][0], "angle"):
        return {"corners": points[: len(points) // len(parts)]}
    centre, sides, degrees = cv2.minAreaRect(points.astype(np.float32))
    angle = (math.radians(degrees + 90 * (sides[0] < sides[1])) + math.pi / 2) % math.pi
    angle -= math.pi / 2
    axes = np.array([(math.cos(angle), math.sin(angle)), (-math.sin(angle), math.cos(angle))])
    return {"corners": (_UNIT_CORNERS * sorted(sides)[::-1]) @ axes + centre, "angle": angle}


class _PlacedMask(LazyMask):
    """The masks of an object's parts, each where its tile lies. They are still made on demand."""

    def __init__(self, parts: Sequence[Part], box: Box, size: Size) -> None:
        self.grid, self.box = MaskGrid(size, (1, 1), (0, 0)), box
        # A copy holds only its box's logits, and not the tile's megabytes of prototypes.
        self._parts = [(copy.copy(record.lazy_mask), tile[:2]) for record, tile in parts]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)

    def compute_crop(self) -> Array:
        left, top, right, bottom = self.bounds
        crop = np.zeros((bottom - top, right - left), bool)
        for mask, (x, y) in self._parts:
            x1, y1, x2, y2 = np.add(mask.bounds, (x - left, y - top) * 2).clip(min=0)
            target = crop[y1:y2, x1:x2]
            target |= mask.compute_crop()[: target.shape[0], : target.shape[1]]
        return crop
