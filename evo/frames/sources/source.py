"""The interface of what `open_source` returns, and its implementation for files."""

import abc
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from time import perf_counter
from typing import Any, NamedTuple, Self

from evo.errors import FrameError
from evo.frames.frame import Frame


class DamagedFrameError(FrameError):
    """One frame of a video cannot be decoded, though later ones may be."""


@dataclass
class LazyFrame:
    """A frame whose pixels are made only if it is delivered. Without `load`, it is left out."""

    index: int
    time: float
    load: Callable[[], Frame] | None = None
    is_recorded: bool = False  # if so, even a live source waits for its consumer

    def to_frame(self) -> Frame | FrameError:
        """Make the pixels, and return the frame or the error that came in its place."""
        assert self.load
        try:
            frame = self.load()
        except FrameError as error:
            return error
        frame.index, frame.time = self.index, self.time
        return frame


FrameGenerator = Generator[Frame | LazyFrame | FrameError, None, None]
"""A generator of frames that yields its errors, so that reading can go on after one."""


class ReadResult(NamedTuple):
    """The outcome of one read from a source."""

    content: Any  # a frame, or the exception that came in its place
    time: float  # by perf_counter
    dropped: int = 0  # frames dropped since the previous read


class Source(Iterator[Frame]):
    """An iterator of Frames, and a context manager. It can go on after raising a FrameError."""

    live = False
    name: str  # of a URL, only the scheme, host and port

    @property
    @abc.abstractmethod
    def produced(self) -> int:
        """The number of frames so far, without those that `max_fps` leaves out."""

    @property
    def dropped(self) -> int:
        """The number of frames that were replaced by a newer one while unread."""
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

    def __evo_interrupt__(self) -> None:
        """Implement `interrupt`."""

    def __evo_utc_of__(self, time: float) -> float | None:
        """Implement `utc_of`."""
        return None


def read_next(source: Source) -> ReadResult | None:
    """Wait for a source's next frame or error, and return None at its end.

    Unlike `next(source)`, this returns errors, camera outages included, and the time of arrival.
    """
    return source.__evo_read__()


def interrupt(source: Source) -> None:
    """Make a live source stop and wake its consumer, without waiting as `close` does."""
    source.__evo_interrupt__()


def utc_of(source: Source, time: float) -> float | None:
    """Return the Unix time of a live source's `frame.time`, by this machine's clock.

    Return None for a source that is not live, or that has had no frame yet.
    """
    return source.__evo_utc_of__(time)


class OnDemandSource(Source):
    """A source that reads a frame only when asked, and so drops none."""

    def __init__(
        self,
        name: str,
        frames: Generator[Any, None, None],
        release: Callable[[], None] | None = None,
    ) -> None:
        """`release` frees what `frames` would free at their end, in case they never start."""
        self.name = name
        self._frames, self._release = frames, release
        self._produced = 0

    @property
    def produced(self) -> int:
        return self._produced

    def close(self) -> None:
        self._frames.close()
        if self._release:
            self._release()

    def __evo_read__(self) -> ReadResult | None:
        for content in self._frames:
            if isinstance(content, LazyFrame):
                if content.load is None:
                    continue
                content = content.to_frame()
            self._produced += not isinstance(content, Exception)
            return ReadResult(content, perf_counter())
        return None
