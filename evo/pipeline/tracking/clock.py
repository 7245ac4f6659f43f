"""Checks the times that a tracker, a zone or a line is given."""

import math
import numbers

from evo.errors import FrameError


class Clock:
    """Remembers the last frame's time, and refuses one that is missing or goes back."""

    def __init__(self, owner: str) -> None:
        self._owner = owner
        self.now: float | None = None

    def advance(self, time: float | None) -> tuple[float, float]:
        """Return a frame's time, and the seconds since the frame before."""
        if not isinstance(time, float | numbers.Real) or not math.isfinite(time):
            raise FrameError(
                f"A {self._owner} needs each frame's time in seconds, not {time!r:.40}. For frames "
                "that have none, pass their index divided by the frame rate."
            )
        now = float(time)
        if self.now is not None and now < self.now:
            raise FrameError(
                f"Time went back from {self.now:g} s to {now:g} s. Give a {self._owner} the "
                "frames of one source, in order, as Pipeline's `then` does."
            )
        seconds, self.now = 0.0 if self.now is None else now - self.now, now
        return now, seconds
