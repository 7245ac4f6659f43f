"""The choice of the frames that `max_fps` keeps."""

import contextlib
import math

from evo.frames.frame import Frame
from evo.frames.sources.source import FrameGenerator, LazyFrame

_TOLERANCE = 0.4  # of a frame's interval, so that jitter does not move a frame to another period


class RateLimit:
    """Divides time into periods of 1 / max_fps, and keeps the first frame of each."""

    def __init__(self, max_fps: float, interval: float) -> None:
        """`interval` is the usual time between the source's frames."""
        self._max_fps = max_fps
        self._tolerance = _TOLERANCE * min(interval, 1 / max_fps)
        self._last_period: int | None = None

    def period_of(self, time: float) -> int:
        """Return the number of the period that a time falls in."""
        return math.floor((time + self._tolerance) * self._max_fps)

    def admit(self, time: float) -> bool:
        """Return whether to keep the frame at this time. Times must come in order."""
        previous, self._last_period = self._last_period, self.period_of(time)
        return previous != self._last_period


def limit_rate(frames: FrameGenerator, max_fps: float | None, fps: float) -> FrameGenerator:
    """Yield the frames, leaving out those over `max_fps`. Frames without a time come at `fps`."""
    limit = RateLimit(max_fps, 1 / fps) if max_fps else None
    with contextlib.closing(frames):
        for position, content in enumerate(frames):
            if limit and isinstance(content, Frame):
                time = position / fps if content.time is None else content.time
                if not limit.admit(time):
                    yield LazyFrame(position, time)
                    continue
            yield content
