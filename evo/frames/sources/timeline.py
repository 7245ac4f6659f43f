"""The times of a video's frames."""


class Timeline:
    """Turns timestamps into seconds since the first frame, which never go backwards."""

    def __init__(self, interval: float) -> None:
        self.origin: float | None = None  # the timestamp that stands for time 0
        self._interval = interval
        self._last = -interval

    @property
    def timestamp(self) -> float:
        """The last frame's time on the stream's own clock."""
        return self._last + (self.origin or 0)

    def advance(self, timestamp: float | None) -> float:
        """Return the next frame's time: one interval on, if its timestamp is missing or early."""
        if (
            timestamp is not None
            and self.origin is not None
            and timestamp - self.origin > self._last
        ):
            self._last = timestamp - self.origin
        else:
            self._last += self._interval
            self.origin = self.origin if timestamp is None else timestamp - self._last
        return self._last
