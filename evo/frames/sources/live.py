"""Sources that do not wait for their reader.

A thread reads the camera into a mailbox, which holds at most one frame and one error, each the
newest of its kind. A frame that is replaced there is counted as dropped.
"""

import contextlib
import logging
import threading
import weakref
from collections.abc import Callable, Iterator
from time import perf_counter

from evo.errors import FrameError
from evo.frames.frame import Frame
from evo.frames.sources.source import Arrival, Readings, Source

FIRST_RETRY, LONGEST_RETRY = 0.25, 8.0
_MOST_DAMAGED = 300  # frames in a row: longer than cameras go between key frames

log = logging.getLogger("evo")


class Live(Source):
    live = True

    def __init__(self, name: str, read: Callable[[threading.Event], Readings]) -> None:
        """`read` is given the event that says that the source has closed."""
        self.name = name
        self._mailbox = mailbox = _Mailbox()
        # The thread holds the mailbox alone, so a source that is dropped unclosed still stops.
        weakref.finalize(self, mailbox.closed.set)
        self._thread = threading.Thread(
            target=mailbox.fill, args=[read(mailbox.closed)], name="evo-camera", daemon=True
        )
        self._thread.start()

    @property
    def produced(self) -> int:
        return self._mailbox.produced

    @property
    def dropped(self) -> int:
        return self._mailbox.dropped

    def __next__(self) -> Frame:
        """Once a camera has worked, an outage is logged and waited out rather than raised."""
        while True:
            try:
                return super().__next__()
            except FrameError as error:
                if not self.produced:
                    raise
                log.warning("%s", error)

    def close(self) -> None:
        self._mailbox.close()
        self._thread.join(0.3)  # a read from a stalled camera ends only at its timeout

    def _take(self) -> Arrival | None:
        return self._mailbox.take()


class _Mailbox:
    def __init__(self) -> None:
        self.closed = threading.Event()
        self.produced = self.dropped = self._reported = 0
        self._changed = threading.Condition()
        self._held: dict[bool, Arrival] = {}  # by whether it is a frame; the older first
        self._ended = False

    def fill(self, readings: Readings) -> None:
        try:
            with contextlib.closing(readings):
                for content in readings:
                    if self.closed.is_set():
                        break
                    self._put(content)
        except Exception as error:
            self._put(error)
        finally:
            with self._changed:
                self._ended = True
                self._changed.notify_all()

    def take(self) -> Arrival | None:
        with self._changed:
            self._changed.wait_for(lambda: self._held or self._ended or self.closed.is_set())
            if self.closed.is_set() or not self._held:
                return None
            arrival = self._held.pop(next(iter(self._held)))
            dropped, self._reported = self.dropped - self._reported, self.dropped
            return arrival._replace(dropped=dropped)

    def close(self) -> None:
        with self._changed:
            self.closed.set()
            self._changed.notify_all()

    def _put(self, content: Frame | Exception) -> None:
        is_frame = isinstance(content, Frame)
        with self._changed:
            replaced = self._held.pop(is_frame, None)
            self.produced += is_frame
            self.dropped += is_frame and replaced is not None
            self._held[is_frame] = Arrival(content, perf_counter())
            self._changed.notify()


def paced(readings: Readings, fps: float, closed: threading.Event) -> Readings:
    """A recording at a camera's pace: by its timestamps, or else at `fps`."""
    origin = None
    with contextlib.closing(readings):
        for index, content in enumerate(readings):
            if isinstance(content, Frame):
                due = index / fps if content.time is None else content.time
                origin = perf_counter() - due if origin is None else origin
                if closed.wait(origin + due - perf_counter()):
                    return
            yield content


def reconnecting(name: str, connect: Callable[[], Readings], closed: threading.Event) -> Readings:
    """A camera's frames, and an error for each outage and failed retry, until it is closed.

    Indices and times run on across an outage, though each connection counts from 0.
    """
    index, delay, origin = 0, FIRST_RETRY, None
    while not closed.is_set():
        offset, problem = None, f"The stream {name} has ended."
        try:
            with contextlib.closing(connect()) as readings:
                for frame in _undamaged(readings):
                    origin = origin or perf_counter()
                    if offset is None:
                        offset = perf_counter() - origin - (frame.time or 0)
                    frame.index, frame.time = index, offset + (frame.time or 0)
                    index, delay = index + 1, FIRST_RETRY
                    yield frame
        except FrameError as error:
            problem = str(error)
        yield FrameError(f"{problem} Reconnecting in {delay:g} s.")
        closed.wait(delay)
        delay = min(2 * delay, LONGEST_RETRY)


def _undamaged(readings: Readings) -> Iterator[Frame]:
    """Joining between key frames, or losing a packet, spoils a few frames. That is no outage."""
    damaged = 0
    for content in readings:
        if isinstance(content, Frame):
            damaged = 0
            yield content
        elif (damaged := damaged + 1) > _MOST_DAMAGED:
            raise content
