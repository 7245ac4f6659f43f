"""The interface of what `open_source` returns, and its implementation for files."""

import abc
from collections.abc import Generator, Iterator
from time import perf_counter
from typing import Any, NamedTuple, Self

from evo.errors import FrameError
from evo.frames.frame import Frame

FrameGenerator = Generator[Frame | FrameError, None, None]
"""A generator of frames that yields its errors, so that reading can go on after one."""


class ReadResult(NamedTuple):
    """The outcome of one read from a source."""

    content: Any  # a frame, or the exception that came in its place
    time: float  # by perf_counter
    dropped: int = 0  # frames skipped since the previous read


class Source(Iterator[Frame]):
    """An iterator of Frames, and a context manager. It can go on after raising a FrameError."""

    live = False
    name: str  # without its password

    @property
    @abc.abstractmethod
    def produced(self) -> int:
        """The number of frames read so far."""

    @property
    def dropped(self) -> int:
        """The number of frames replaced by a newer one before they were read."""
        return 0

    def __repr__(self) -> str:
        return f"<live source {self.name}>" if self.live else f"<source {self.name}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __next__(self) -> Frame:
        result = read_next(self)
        if result is None:
            raise StopIteration
        if isinstance(result.content, Exception):
            raise result.content
        frame: Frame = result.content
        return frame

    @abc.abstractmethod
    def close(self) -> None:
        """Stop reading, and release the file or connection."""

    @abc.abstractmethod
    def __evo_read__(self) -> ReadResult | None:
        """Implement `read_next`. The name keeps it out of a source's public methods."""


def read_next(source: Source) -> ReadResult | None:
    """Wait for a source's next frame or error, and return None at its end.

    Unlike `next(source)`, this returns errors, camera outages included, and the time of arrival.
    """
    return source.__evo_read__()


class OnDemandSource(Source):
    """A source that reads a frame only when asked, and so never drops one."""

    def __init__(self, name: str, frames: Generator[Any, None, None]) -> None:
        self.name = name
        self._frames = frames
        self._produced = 0

    @property
    def produced(self) -> int:
        return self._produced

    def close(self) -> None:
        self._frames.close()

    def __evo_read__(self) -> ReadResult | None:
        for content in self._frames:
            self._produced += not isinstance(content, Exception)
            return ReadResult(content, perf_counter())
        return None
