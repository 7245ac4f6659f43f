"""Keeps the time of a tracker, a zone or a line, and says when its patience has run out."""

import math
import numbers

from evo.errors import FrameError

SHORT_OUTAGE_S = 30.0  # after which someone in the same place is still on the same visit
_RECONNECT_S = 10.0  # from a camera's return to its first frame
_MIN_FRAMES = 3  # that patience lasts, however far apart they are


class Clock:
    """Follows the frames' times, and refuses one that is missing or goes back.

    now: the last frame's time.
    step: the seconds since the frame before it.
    watched: the seconds that count against patience. Nobody can be seen between two frames, so a
        gap counts for only a part of the patience, unless it is a long outage.
    after_long_outage: whether the last frame came so late that nobody can be said to have stayed.
    """

    def __init__(self, owner: str, patience: float) -> None:
        self._owner, self._patience = owner, patience
        self.now: float | None = None
        self.started_at = self.step = self.watched = 0.0
        self.after_long_outage = False

    def advance(self, time: float | None) -> float:
        """Take a frame's time, and return it as a float."""
        if not isinstance(time, float | numbers.Real) or not math.isfinite(time):
            raise FrameError(
                f"A {self._owner} needs each frame's time in seconds, not {time!r:.40}. For frames "
                "that have none, pass their index divided by the frame rate."
            )
        now = float(time)
        if self.now is None:
            self.now = self.started_at = now
        if now < self.now:
            raise FrameError(
                f"Time went back from {self.now:g} s to {now:g} s. Give a {self._owner} the "
                "frames of one source, in order, as Pipeline's `then` does."
            )
        step = now - self.now
        # A source that is always slow, such as a time-lapse, has no outage.
        longest = max(SHORT_OUTAGE_S + _RECONNECT_S, self._patience, _MIN_FRAMES * self.step)
        self.after_long_outage = self.now > self.started_at and step > longest
        self.watched += min(step, self._patience / _MIN_FRAMES or step)
        self.now, self.step = now, step
        return now

    def continue_from(self, other: "Clock") -> None:
        self.now, self.started_at = other.now, other.started_at
        self.step, self.watched = other.step, other.watched

    def has_given_up(self, watched_then: float) -> bool:
        """Return whether patience has run out for what was last seen at that value of `watched`."""
        return self.watched - watched_then > self._patience + 1e-9
