"""One source's way through a pipeline.

Each source has a thread that reads it and `in_flight` places. A frame takes a place before its
step starts, and gives it back when the consumer takes its item. That bounds memory, keeps a live
frame fresh, and leaves no source able to crowd out another. One lock for each source guards its
line of unfinished items and its counts.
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
from evo.frames.sources.source import Arrival, Recording
from evo.pipeline.items import Item, SourceStats
from evo.scheduling.stats import Histogram
from evo.scheduling.workers import Workers

Origin = str | os.PathLike[str] | int | Iterable[Any]
Step = Callable[[Any], Any]


@dataclass(eq=False)
class Place:
    arrival: Arrival
    index: int | None
    value: Any = None
    error: BaseException | None = None
    done: bool = False


class Track:
    def __init__(
        self, name: str, origin: Origin, step: Step, in_flight: int, publish: Callable[[Any], None]
    ) -> None:
        self.name = name
        self.reader = threading.Thread(target=self._read, name="evo-source", daemon=True)
        self._origin = origin
        self._source = origin if isinstance(origin, Source) else None
        self._step = step
        self._publish = publish
        self._steppers = Workers("evo-step", limit=in_flight)
        self._places = queue.SimpleQueue[None]()  # a semaphore that a finaliser may release
        for _ in range(in_flight):
            self._places.put(None)
        self._lock = threading.Lock()
        self._line = deque[Place | None]()  # None is the source's end
        self._stopped = False
        self._delivered = self._errors = 0
        self._lag = Histogram()
        self._began = self._latest = perf_counter()

    def deliver(self, place: Place) -> Item:
        arrival, has_frame = place.arrival, place.index is not None
        with self._lock:
            self._errors += place.error is not None
            if has_frame:
                self._delivered += 1
                self._latest = perf_counter()
                self._lag.add(self._latest - arrival.time)
        self._places.put(None)
        frame = arrival.content if has_frame else None
        return Item(self.name, place.index, frame, place.value, place.error, arrival.dropped)

    def stats(self) -> SourceStats:
        source = self._source
        produced, dropped = (source.produced, source.dropped) if source else (0, 0)
        with self._lock:
            running = self.reader.is_alive() and not self._stopped
            seconds = (perf_counter() if running else self._latest) - self._began
            rate = self._delivered / seconds if self._delivered else 0.0
            lag = self._lag.percentiles()
            return SourceStats(produced, self._delivered, dropped, self._errors, rate, lag)

    def stop(self) -> None:
        """Takes no lock, so the garbage collector may call it."""
        self._stopped = True
        self._places.put(None)

    def release(self) -> list[threading.Thread]:
        """After `stop`: wake a reader that waits for its camera, and return the steps' threads."""
        if self._source and (self._source.live or not self.reader.ident):
            self._source.close()
        with self._lock:
            return self._steppers.stop()

    def _read(self) -> None:
        self._began = perf_counter()
        try:
            with self._source or _opened(self._origin) as source:
                self._source = source
                self._follow(source)
        except BaseException as error:
            self._admit(Arrival(error, perf_counter()), None)
        with self._lock:
            self._steppers.stop()
            self._line.append(None)
            self._flush()

    def _follow(self, source: Source) -> None:
        """A file is read one frame ahead. A camera is not asked until there is a place."""
        position = 0
        while not self._stopped:
            if source.live:
                self._places.get()
            if self._stopped or (arrival := source._take()) is None:
                return
            if not source.live:
                self._places.get()
            own = arrival.content.index if isinstance(arrival.content, Frame) else None
            self._admit(arrival, position if own is None else own)
            position += 1

    def _admit(self, arrival: Arrival, index: int | None) -> None:
        if isinstance(arrival.content, BaseException):
            place = Place(arrival, None, error=arrival.content, done=True)
        else:
            place = Place(arrival, index)
        with self._lock:
            if not self._stopped:
                self._line.append(place)
                if not place.done:
                    self._steppers.spawn(partial(self._run, place))
                self._flush()

    def _run(self, place: Place) -> None:
        try:
            place.value = self._step(place.arrival.content)
        except StopIteration as error:  # raised again, it would pass for the pipeline's end
            place.error = RuntimeError("step raised StopIteration")
            place.error.__cause__ = error
        except BaseException as error:
            place.error = error
        with self._lock:
            place.done = True
            self._flush()

    def _flush(self) -> None:
        while self._line and (self._line[0] is None or self._line[0].done):
            self._publish((self, self._line.popleft()))


def _opened(origin: Origin) -> Source:
    if isinstance(origin, str | os.PathLike | int):
        return open_source(origin)
    return Recording(type(origin).__name__, (_copied(frame) for frame in origin))


def _copied(frame: Any) -> Any:
    """Camera libraries reuse their buffer for the next frame, while a step still reads this one."""
    if type(frame) is dict:
        return {name: _copied(each) for name, each in frame.items()}
    if type(frame) in (tuple, list):
        return type(frame)(map(_copied, frame))
    return frame.copy() if isinstance(frame, np.ndarray | Frame) else frame
