"""`Pipeline`, which runs one function on the frames of several sources at once."""

import queue
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Self

import numpy as np

from evo._util import checks
from evo._util.signals import is_interrupt
from evo._util.text import redacted
from evo.errors import ConfigError
from evo.pipeline.items import Item, PipelineStats
from evo.pipeline.source_worker import Finish, PendingItem, SourceLike, SourceWorker, Stages, Step
from evo.scheduling.reentrancy import check_not_interrupting, held_by_this_thread, holds_request
from evo.scheduling.thread_pool import join

_READER_JOIN_TIMEOUT_S = 1.0  # a reader may be blocked in its source


class Pipeline(Iterator[Item]):
    """Runs `step(frame)` on each frame of each source, and yields Items, in order within a source.

    sources: by name, each what `open_source` takes or returns, or any iterable.
    in_flight: the frames of one source under way at once; 1 makes a stateful step safe.
    errors: "raise" ends the pipeline at the first error; "yield" gives it as an Item and goes on.
    then: given a source's name, returns a function of an Item. That runs on the source's items in
        order and one at a time, while steps overlap, and what it returns becomes the item's value.
        Items with an error go past it.
    """

    def __init__(
        self,
        sources: Mapping[str, SourceLike],
        step: Step,
        in_flight: int = 2,
        errors: str = "raise",
        *,
        then: Callable[[str], Finish] | None = None,
    ) -> None:
        if not isinstance(sources, Mapping):
            raise ConfigError("sources must map names to sources, as in {'door': 'clip.mp4'}")
        for name, source in sources.items():
            if _is_picture(source):
                raise ConfigError(f"The source {name!r} is one picture; put it in a list.")
        iterators = [id(source) for source in sources.values() if isinstance(source, Iterator)]
        if len(set(iterators)) < len(iterators):
            raise ConfigError("Two names have the same iterator; open a source for each.")
        if not callable(step):
            raise ConfigError(f"step must be a function of one frame, not {type(step).__name__}")
        checks.whole_number("in_flight", in_flight, 1, 1024)
        self._raise_errors = checks.choice("errors", errors, ("raise", "yield")) == "raise"
        self._finished = queue.SimpleQueue[tuple[SourceWorker, PendingItem | None] | None]()
        self._workers = [
            SourceWorker(
                name,
                origin,
                self._stages_for(name, step, then),
                self._in_flight_for(name, in_flight),
                self._finished.put,
            )
            for name, origin in sources.items()
        ]
        self._unfinished = len(self._workers)
        self._started = self._closed = False

    def __enter__(self) -> Self:
        self._start()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._close(_READER_JOIN_TIMEOUT_S / 4 if is_interrupt(kind) else None)

    def __next__(self) -> Item:
        while True:
            item = self._take()
            if isinstance(item, Item):
                return item
            if item is None:
                raise StopIteration
            self._on_source_end(item.name)

    def _take(self) -> Item | SourceWorker | None:
        """Wait for an item, or for the worker of a source that has ended. None follows the last."""
        check_not_interrupting()
        self._start()
        while self._unfinished and not self._closed:
            finished = self._finished.get()
            if finished is None:  # closed by another thread
                break
            worker, pending = finished
            if pending is None:
                self._unfinished -= 1
                return worker
            item = worker.deliver(pending)
            if item.error and self._raise_errors:
                self.close()
                item.error.add_note(f"In the pipeline's source {redacted(str(item.source))!r}.")
                raise item.error
            return item
        self.close()
        return None

    def __del__(self) -> None:
        for worker in getattr(self, "_workers", ()):
            worker.stop()

    def stats(self) -> PipelineStats:
        """Return each source's counts, frame rate and lag so far."""
        return PipelineStats({worker.name: worker.stats() for worker in self._workers})

    def close(self) -> None:
        """Stop reading, and wait for the steps that are running. Their items are not delivered."""
        self._close(None)

    def _stages_for(self, name: str, step: Step, then: Callable[[str], Finish] | None) -> Stages:
        """Return what is to be done with one source's frames."""
        if then is None:
            return Stages(step)
        finish = then(name) if callable(then) else None
        if not callable(finish):
            raise ConfigError(
                "then must take a source's name and return a function of an Item, as in "
                "then=lambda source: finish"
            )
        return Stages(step, finish)

    def _in_flight_for(self, name: str, in_flight: int) -> int:
        """Return how many of one source's frames may be under way at once."""
        return in_flight

    def _on_source_end(self, name: str) -> None:
        """Let a subclass act, on the consumer's thread, after a source's last item was taken."""

    def _close(self, timeout: float | None) -> None:
        self._closed = True
        self._finished.put(None)
        for worker in self._workers:
            worker.stop()
        if not held_by_this_thread():  # or a step may wait for what this thread holds
            self._join(timeout)

    @holds_request
    def _join(self, timeout: float | None) -> None:
        step_threads = [thread for worker in self._workers for thread in worker.shut_down()]
        join(
            [worker.reader for worker in self._workers if worker.reader.ident],
            timeout or _READER_JOIN_TIMEOUT_S,
        )
        if threading.current_thread() not in step_threads:  # two steps must not wait for each other
            join(step_threads, timeout or threading.TIMEOUT_MAX)

    def _start(self) -> None:
        if not self._started and not self._closed:
            self._started = True
            for worker in self._workers:
                worker.reader.start()


def _is_picture(source: object) -> bool:
    """Return whether this is one image array, which would iterate as a series of rows."""
    if not isinstance(source, np.ndarray) or source.dtype != np.uint8:
        return False
    return source.ndim > 1 and source.shape[2:] in ((), (1,), (3,), (4,))
