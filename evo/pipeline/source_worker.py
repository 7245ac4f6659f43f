"""The reading and processing of one source of a pipeline.

Each source has a reader thread and `in_flight` slots. A frame takes a slot before its step starts,
and frees it when the consumer takes its item. That bounds memory, keeps a live frame fresh, and
stops one source from crowding out another. One lock per source guards its queue of pending items
and its counters.
"""

import os
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np

from evo.frames.frame import Frame
from evo.frames.sources import Source, open_source
from evo.frames.sources.opening import UnopenedSource
from evo.frames.sources.source import OnDemandSource, ReadResult, interrupt, read_next
from evo.pipeline.items import Item, SourceStats
from evo.scheduling.reentrancy import holds_lock
from evo.scheduling.stats import Histogram
from evo.scheduling.thread_pool import ThreadPool

SourceLike = str | os.PathLike[str] | int | UnopenedSource | Iterable[Any]
Step = Callable[[Any], Any]
Finish = Callable[[Item], Any]


@dataclass(frozen=True)
class Stages:
    """What a pipeline does with each frame of one source.

    step: runs on several frames at once.
    finish: runs on each item that has no error, in order and one at a time, and gives its value.
    skip: runs on each frame in order, before its step. If it is true, the step's value is None.
    """

    step: Step
    finish: Finish | None = None
    skip: Callable[[Any], bool] | None = None


@dataclass(eq=False)
class PendingItem:
    """A frame, or a source's error, that has been read and not yet delivered."""

    read: ReadResult
    index: int | None
    value: Any = None
    error: BaseException | None = None
    done: bool = False  # whether its step has returned
    skipped: bool = False


class SourceWorker:
    """Reads one source, runs the step on its frames, and publishes the results in order.

    `publish` is called with `(worker, pending item)`, and with `(worker, None)` at the end.
    """

    def __init__(
        self,
        name: str,
        origin: SourceLike,
        stages: Stages,
        in_flight: int,
        publish: Callable[[Any], None],
    ) -> None:
        self.name = name
        self.reader = threading.Thread(target=self._run_reader, name="evo-source", daemon=True)
        self._origin = origin
        self._source = origin if isinstance(origin, Source) else None
        self._stages = stages
        self._publish = publish
        self._step_pool = ThreadPool("evo-step", limit=in_flight)
        self._free_slots = queue.SimpleQueue[None]()  # a semaphore that a finaliser may release
        for _ in range(in_flight):
            self._free_slots.put(None)
        self._lock = threading.RLock()  # so that a signal handler may read the stats
        self._pending = deque[PendingItem | None]()  # None is the source's end
        self._stopped = False
        self._publishing = False  # whether some thread is taking items from the head of the queue
        self._delivered = self._skipped = self._errors = 0
        self._lag = Histogram()
        self._started_at = self._last_delivered_at = perf_counter()

    @property
    def source(self) -> Source | None:
        """The source, once it has been opened."""
        return self._source

    @holds_lock
    def deliver(self, pending: PendingItem) -> Item:
        """Turn a finished pending item into an Item, count it, and free its slot."""
        read, has_frame = pending.read, pending.index is not None
        with self._lock:
            self._errors += pending.error is not None
            if has_frame:
                self._delivered += 1
                self._skipped += pending.skipped
                self._last_delivered_at = perf_counter()
                self._lag.add(self._last_delivered_at - read.time)
        self._free_slots.put(None)
        frame = read.content if has_frame else None
        # The error's traceback refers to `pending`, and a cycle would keep the frame in memory.
        error, pending.error = pending.error, None
        return Item(self.name, pending.index, frame, pending.value, error, read.dropped)

    @holds_lock
    def stats(self) -> SourceStats:
        source = self._source
        produced, dropped = (source.produced, source.dropped) if source else (0, 0)
        with self._lock:
            running = self.reader.is_alive() and not self._stopped
            seconds = (perf_counter() if running else self._last_delivered_at) - self._started_at
            rate = self._delivered / seconds if self._delivered else 0.0
            lag = self._lag.percentiles()
            return SourceStats(
                produced, self._delivered, dropped, self._errors, rate, lag, self._skipped
            )

    def stop(self) -> None:
        """Tell the reader to stop. This takes no lock, so the garbage collector may call it."""
        self._stopped = True
        self._free_slots.put(None)

    def shut_down(self) -> list[threading.Thread]:
        """After `stop`, wake a reader that waits for its camera, and return the step threads."""
        if self._source and not self.reader.ident:
            self._source.close()
        elif self._source:
            interrupt(self._source)  # its reader closes it, so cameras are waited for together
        with self._lock:
            return self._step_pool.stop()

    def _run_reader(self) -> None:
        """On the reader thread: open the source, read it to its end, and publish that end."""
        self._started_at = perf_counter()
        try:
            with self._source or _open(self._origin) as source:
                self._source = source
                self._read_frames(source)
        except BaseException as error:
            self._enqueue(ReadResult(error, perf_counter()), None)
        with self._lock:
            self._step_pool.stop()
            self._pending.append(None)
        self._publish_finished()

    def _read_frames(self, source: Source) -> None:
        """Read frames as slots become free: a file one ahead, a camera just in time."""
        position = 0
        while not self._stopped:
            if source.live:
                self._free_slots.get()
            read = None if self._stopped else read_next(source)
            if read is None:
                return
            if not source.live:
                self._free_slots.get()
            frame_index = read.content.index if isinstance(read.content, Frame) else None
            self._enqueue(read, position if frame_index is None else frame_index)
            position += 1

    def _enqueue(self, read: ReadResult, index: int | None) -> None:
        """Queue a frame and start its step, or queue an error as already finished."""
        if isinstance(read.content, BaseException):
            pending = PendingItem(read, None, error=read.content, done=True)
        else:
            skip = self._stages.skip
            pending = PendingItem(read, index, skipped=bool(skip and skip(read.content)))
        with self._lock:
            if self._stopped:
                return
            self._pending.append(pending)
            if not pending.done:
                self._step_pool.spawn(partial(self._run_step, pending))
                return
        self._publish_finished()

    def _run_step(self, pending: PendingItem) -> None:
        if not pending.skipped:
            _call(pending, "step", self._stages.step, pending.read.content)
        pending.done = True
        self._publish_finished()

    def _publish_finished(self) -> None:
        """Finish and publish the items at the head of the queue, unless another thread is at it."""
        is_publisher = False
        while True:
            with self._lock:
                if self._publishing and not is_publisher:
                    return
                is_ready = bool(self._pending) and (not self._pending[0] or self._pending[0].done)
                self._publishing = is_publisher = is_ready
                if not is_ready:
                    return
                pending = self._pending.popleft()
            if pending and self._stages.finish and pending.error is None and not self._stopped:
                read = pending.read
                item = Item(
                    self.name, pending.index, read.content, pending.value, None, read.dropped
                )
                _call(pending, "then", self._stages.finish, item)
            self._publish((self, pending))


def _call(pending: PendingItem, name: str, function: Callable[[Any], Any], argument: Any) -> None:
    """Store what a user's function returns as the item's value, or what it raises as its error."""
    try:
        pending.value = function(argument)
    except StopIteration as error:  # raised again, it would pass for the pipeline's end
        pending.value, pending.error = None, RuntimeError(f"{name} raised StopIteration")
        pending.error.__cause__ = error
    except BaseException as error:
        pending.value, pending.error = None, error


def _open(origin: SourceLike) -> Source:
    if isinstance(origin, UnopenedSource):
        return origin.open()
    if isinstance(origin, str | os.PathLike | int):
        return open_source(origin)
    return OnDemandSource(type(origin).__name__, (_copy_buffers(frame) for frame in origin))


def _copy_buffers(frame: Any) -> Any:
    """Copy the arrays and Frames in a value, because camera libraries reuse their buffers."""
    if type(frame) is dict:
        return {name: _copy_buffers(part) for name, part in frame.items()}
    if type(frame) in (tuple, list):
        return type(frame)(map(_copy_buffers, frame))
    return frame.copy() if isinstance(frame, np.ndarray | Frame) else frame
