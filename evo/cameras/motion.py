"""Skipping inference while a camera's picture does not change."""

from typing import Any

import cv2
import numpy as np

from evo._util.tensors import Array
from evo.frames.frame import Frame
from evo.frames.sources.settings import DEFAULT_FPS

_CELLS = 80  # along the longer side; each is the mean of many pixels, which removes sensor noise
_SAMPLES_PER_CELL = 4  # along each side
_MIN_DIFFERENCE = 16  # grey levels, for a cell to count as changed
_MIN_CHANGED_CELLS = 3
_MIN_CHANGED_SHARE = 0.15  # of a known object's box; less is a gesture, which leaves it where it is
_MAX_BOX_SHARE = 0.33  # of the picture; a larger box, such as a table's, must not hide newcomers
_SETTLING_FRAMES = 2  # inferred after the last change, so that no answer rests on one frame
_REFRESH_INTERVAL_S = 5.0  # in case something too faint to notice has changed


class MotionGate:
    """Decides, for each of one source's frames in order, whether it can be skipped.

    A frame is compared with the last one that had changed, so even a slow change adds up.
    `can_skip` and `remember` may each have a thread of their own.
    """

    def __init__(self, fps: float = DEFAULT_FPS) -> None:
        """`fps` is the pace of frames that have no time, such as a folder's images."""
        self._fps = fps
        self._reference: Array | None = None
        self._size = 0, 0  # of the last frame; boxes from a frame of another size cannot be reused
        self._inferred_at = 0.0
        self._frames_since_change = 0
        self._recent_values: list[Any] = []

    def can_skip(self, frame: Frame) -> bool:
        cells = _cells(frame)
        now = (frame.index or 0) / self._fps if frame.time is None else frame.time
        last_size, self._size = self._size, (frame.width, frame.height)
        if self._size != last_size or self._has_changed(cells, cells.shape[1] / frame.width):
            self._reference, self._frames_since_change = cells, 0
        else:
            self._frames_since_change += 1
        has_settled = self._frames_since_change > _SETTLING_FRAMES and bool(self._recent_values)
        if has_settled and now - self._inferred_at < _REFRESH_INTERVAL_S:
            return True
        self._inferred_at = now
        return False

    def remember(self, value: Any) -> None:
        """Note the value of a frame that was inferred."""
        self._recent_values = [*self._recent_values[-_SETTLING_FRAMES:], value]

    def still_value(self) -> Any:
        """Return the value to reuse for a skipped frame.

        The last few inferred frames show the same scene, but a detector may miss an object in any
        one of them. Reusing that one would lose a person who stands still, so the one with the
        most confidence in all is reused.
        """
        return max(reversed(self._recent_values), key=_total_score)

    def _has_changed(self, cells: Array, cells_per_pixel: float) -> bool:
        if self._reference is None or self._reference.shape != cells.shape:
            return True
        differences = np.atleast_3d(cv2.absdiff(cells, self._reference))
        changed: Array = differences.max(axis=2) >= _MIN_DIFFERENCE
        if np.count_nonzero(changed) < _MIN_CHANGED_CELLS:
            return False
        elsewhere = changed.copy()
        for record in _records(self.still_value() if self._recent_values else None):
            x1, y1, x2, y2 = (max(0, int(edge * cells_per_pixel)) for edge in record.box)
            box = np.s_[y1 : y2 + 1, x1 : x2 + 1]
            if np.count_nonzero(changed[box]) > _MIN_CHANGED_SHARE * changed[box].size:
                return True
            if changed[box].size < _MAX_BOX_SHARE * changed.size:
                elsewhere[box] = False
        return bool(np.count_nonzero(elsewhere) >= _MIN_CHANGED_CELLS)


def _records(value: Any) -> list[Any]:
    """Return the records in a value that have a box."""
    return [record for record in value if hasattr(record, "box")] if isinstance(value, list) else []


def _total_score(value: Any) -> float:
    return float(sum(getattr(record, "score", 0.0) for record in _records(value)))


def _cells(frame: Frame) -> Array:
    """Return a tiny copy of the frame's first plane: its luma, or its colours."""
    scale = _CELLS / max(frame.width, frame.height)
    width, height = max(1, round(frame.width * scale)), max(1, round(frame.height * scale))
    # Averaging every pixel of a large frame would cost as much as a small model.
    sampled_size = width * _SAMPLES_PER_CELL, height * _SAMPLES_PER_CELL
    sampled = cv2.resize(frame.planes[0], sampled_size, interpolation=cv2.INTER_LINEAR)
    return cv2.resize(sampled, (width, height), interpolation=cv2.INTER_AREA)
