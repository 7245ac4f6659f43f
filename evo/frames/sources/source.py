"""What `open_source` returns."""

import abc
from collections.abc import Generator, Iterator
from time import perf_counter
from typing import Any, NamedTuple, Self

from evo.errors import FrameError
from evo.frames.frame import Frame

Readings = Generator[Frame | FrameError, None, None]
"""A reader yields its errors rather than raising them, so that it can go on afterwards."""


class Arrival(NamedTuple):
    content: Any  # a frame, or the exception that came in its place
    time: float  # by perf_counter
    dropped: int = 0  # frames skipped since the last arrival


class Source(Iterator[Frame]):
    """An iterator of Frames, and a context manager. It can go on after raising a FrameError."""

    live = False
    name: str  # without its password

    @property
    @abc.abstractmethod
    def produced(self) -> int:
        """The frames read so far."""

    @property
    def dropped(self) -> int:
        return 0

    def __repr__(self) -> str:
        return f"<{'live ' * self.live}source {self.name}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __next__(self) -> Frame:
        arrival = self._take()
        if arrival is None:
            raise StopIteration
        if isinstance(arrival.content, Exception):
            raise arrival.content
        frame: Frame = arrival.content
        return frame

    @abc.abstractmethod
    def close(self) -> None: ...

    @abc.abstractmethod
    def _take(self) -> Arrival | None:
        """Wait for the next frame or error. None is the end."""


class Recording(Source):
    """Reads a frame when one is asked for, so it never drops one."""

    def __init__(self, name: str, readings: Generator[Any, None, None]) -> None:
        self.name = name
        self._readings = readings
        self._produced = 0

    @property
    def produced(self) -> int:
        return self._produced

    def close(self) -> None:
        self._readings.close()

    def _take(self) -> Arrival | None:
        for content in self._readings:
            self._produced += not isinstance(content, Exception)
            return Arrival(content, perf_counter())
        return None
