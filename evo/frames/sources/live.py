"""Live sources, which keep only their newest frame.

A thread reads the camera into a buffer that holds at most one frame and one error, each the
newest of its kind. A frame that is replaced there is counted as dropped, and its pixels are never
made. The frames of a stream that proves to be a recording wait for their turn instead.
"""

import contextlib
import logging
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from time import perf_counter

from evo.errors import FrameError
from evo.frames.frame import Frame
from evo.frames.sources.source import (
    DamagedFrameError,
    FrameGenerator,
    LazyFrame,
    ReadResult,
    Source,
)

_FIRST_RETRY_S, _MAX_RETRY_S = 0.25, 8.0
_MAX_DAMAGED_FRAMES = 300  # frames in a row: longer than cameras go between key frames
_CLOSE_WAIT_S = 0.3
_CLOCK_SAMPLES = 256
_MIN_STEP_S = 0.001  # between the last frame of a connection and the first of the next

log = logging.getLogger("evo")


class SourceEndedError(Exception):
    """Raised by a connection that proved to be a file and is over, so that it is not read again."""


class LiveSource(Source):
    """A source that is read on its own thread, whether or not the consumer keeps up."""

    live = True

    def __init__(self, name: str, read: Callable[[threading.Event], FrameGenerator]) -> None:
        """Start a thread that iterates over `read(closed)`, where `closed` is set on closing."""
        self.name = name
        self._loading = threading.Lock()  # a decoder serves one thread at a time
        self._buffer = buffer = _LatestFrameBuffer()
        # The thread holds the buffer alone, so a source that is dropped unclosed still stops.
        weakref.finalize(self, buffer.closed.set)
        self._thread = threading.Thread(
            target=buffer.fill, args=[read(buffer.closed)], name="evo-camera", daemon=True
        )
        self._thread.start()

    @property
    def produced(self) -> int:
        return self._buffer.produced

    @property
    def dropped(self) -> int:
        return self._buffer.dropped

    def __next__(self) -> Frame:
        """Return the newest frame. Once a camera has worked, log its outages and wait them out."""
        while True:
            try:
                return super().__next__()
            except FrameError as error:
                if not self.produced:
                    raise
                log.warning("%s", error)

    def close(self) -> None:
        self._buffer.close()
        # A read from a stalled camera ends only at its timeout, so that is not waited for.
        self._thread.join(max(self._buffer.last_arrival + _CLOSE_WAIT_S - perf_counter(), 0))

    def __evo_read__(self) -> ReadResult | None:
        dropped = damaged = 0
        while result := self._buffer.take():
            content = result.content
            dropped += result.dropped
            if isinstance(content, LazyFrame):
                with self._loading:
                    content = content.to_frame()
                if isinstance(content, DamagedFrameError) and damaged < _MAX_DAMAGED_FRAMES:
                    damaged += 1
                    self._buffer.count_dropped()
                    continue
            return ReadResult(content, result.time, dropped)
        return None

    def __evo_interrupt__(self) -> None:
        self._buffer.close()

    def __evo_utc_of__(self, time: float) -> float | None:
        offset = self._buffer.clock_offset()
        return None if offset is None else time + offset


class _LatestFrameBuffer:
    """Passes the newest frame and the newest error from the camera's thread to the consumer."""

    def __init__(self) -> None:
        self.closed = threading.Event()
        self.produced = self.dropped = self._dropped_reported = 0
        self._changed = threading.Condition()
        self._unread: dict[bool, ReadResult] = {}  # keyed by whether it is a frame; oldest first
        self._ended = False
        self.last_arrival = perf_counter()
        self._clock_offsets = deque[float](maxlen=_CLOCK_SAMPLES)

    def fill(self, frames: FrameGenerator) -> None:
        """Store each frame as it comes, until the frames end or the buffer is closed."""
        try:
            with contextlib.closing(frames):
                for content in frames:
                    if self.closed.is_set():
                        break
                    self._put(content)
        except Exception as error:
            self._put(error)
        finally:
            with self._changed:
                self._ended = True
                self._changed.notify_all()

    def take(self) -> ReadResult | None:
        """Wait for an unread frame or error, and return the older. Return None at the end."""
        with self._changed:
            self._changed.wait_for(lambda: self._unread or self._ended or self.closed.is_set())
            if self.closed.is_set() or not self._unread:
                return None
            result = self._unread.pop(next(iter(self._unread)))
            self._changed.notify_all()
            dropped, self._dropped_reported = self.dropped - self._dropped_reported, self.dropped
            return result._replace(dropped=dropped)

    def close(self) -> None:
        with self._changed:
            self.closed.set()
            self._unread.clear()
            self._changed.notify_all()

    def count_dropped(self) -> None:
        """Count a frame that was taken, and proved to be damaged."""
        with self._changed:
            self.dropped += 1

    def clock_offset(self) -> float | None:
        """Return Unix time minus frame time, going by the least delayed of the recent frames."""
        with self._changed:
            return min(self._clock_offsets, default=None)

    def _put(self, content: Frame | LazyFrame | Exception) -> None:
        is_frame = not isinstance(content, Exception)
        with self._changed:
            if not isinstance(content, Exception):
                self.last_arrival = perf_counter()
                if content.time is not None:
                    self._clock_offsets.append(time.time() - content.time)
            if isinstance(content, LazyFrame) and content.load is None:
                return
            if isinstance(content, LazyFrame) and content.is_recorded:
                # A source that is dropped unclosed sets `closed`, but wakes nobody.
                while self._unread and not self.closed.is_set():
                    self._changed.wait(_CLOSE_WAIT_S)
            replaced = self._unread.pop(is_frame, None)
            self.produced += is_frame
            self.dropped += is_frame and replaced is not None
            self._unread[is_frame] = ReadResult(content, perf_counter())
            self._changed.notify_all()


def pace_frames(
    frames: FrameGenerator, fps: float, closed: threading.Event, max_wait: float | None = None
) -> FrameGenerator:
    """Yield frames in real time, by their timestamps or else at `fps`.

    A jump in time of more than `max_wait` seconds is not waited out.
    """
    origin = None
    with contextlib.closing(frames):
        for index, content in enumerate(frames):
            if not isinstance(content, FrameError):
                due = index / fps if content.time is None else content.time
                if origin is None or (max_wait and origin + due - perf_counter() > max_wait):
                    origin = perf_counter() - due
                if closed.wait(origin + due - perf_counter()):
                    return
            yield content


def read_with_reconnects(
    name: str, connect: Callable[[threading.Event], FrameGenerator], closed: threading.Event
) -> FrameGenerator:
    """Yield a camera's frames until it is closed, and an error for each outage or failed retry.

    Indices and times run on across an outage, though each connection counts from 0.
    """
    index, delay, origin = 0, _FIRST_RETRY_S, None
    earliest = 0.0
    while not closed.is_set():
        offset, problem = None, f"The stream {name} has ended."
        try:
            with contextlib.closing(connect(closed)) as frames:
                for frame in _skip_damaged(frames):
                    if isinstance(frame, FrameError):
                        yield frame
                        continue
                    origin = origin or perf_counter()
                    if offset is None:
                        # Frames that came in a burst have put the time ahead of the clock.
                        start = max(perf_counter() - origin, earliest) if index else 0
                        offset = start - (frame.time or 0)
                    frame.index, frame.time = index, offset + (frame.time or 0)
                    earliest = frame.time + _MIN_STEP_S
                    index, delay = index + 1, _FIRST_RETRY_S
                    yield frame
        except SourceEndedError:
            return
        except FrameError as error:
            problem = str(error)
        yield FrameError(f"{problem} Reconnecting in {delay:g} s.")
        closed.wait(delay)
        delay = min(2 * delay, _MAX_RETRY_S)


def _skip_damaged(frames: FrameGenerator) -> FrameGenerator:
    """Skip damaged frames, and raise only after a long run of them.

    Joining between key frames, or losing a packet, spoils a few frames of a healthy stream.
    """
    damaged = 0
    for content in frames:
        if isinstance(content, DamagedFrameError):
            damaged += 1
            if damaged > _MAX_DAMAGED_FRAMES:
                raise content
        else:
            damaged = 0
            yield content
