"""`Engine.map`: a bounded window of frames between a source and its consumer."""

import contextvars
import queue
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future
from typing import NamedTuple

from evo.engine.processors import Input
from evo.engine.result import Result, Timing
from evo.scheduling.board import cancellation
from evo.scheduling.workers import join

_PARTING = 0.2  # seconds to wait for a reader that may be blocked in its source


class _End(NamedTuple):
    frames: int
    error: BaseException | None


class Window:
    """Reads on the consumer's thread, which suits a source that never blocks."""

    _deferred: type[BaseException] = Exception  # raised after the earlier results; not Ctrl-C

    def __init__(
        self,
        start: Callable[[Input, int], Future[Result]],
        source: Iterator[Input],
        size: int,
        ordered: bool,
        check_process: Callable[[], None],
    ) -> None:
        self._check_process = check_process
        self._start = start
        self._source = source
        self._size = size
        self._ordered = ordered
        self._inbox = queue.SimpleQueue[Future[Result] | _End]()
        self._started: dict[Future[Result], int] = {}
        self._count = 0
        self._exhausted = self._abandoned = False

    def results(self, raising: bool) -> Iterator[Result]:
        """If the source raises, so does this, after the results of all earlier frames."""
        try:
            self._check_process()
            self._make_room(self._size)
            taken, end = 0, None
            while end is None or taken < end.frames:
                item = self._inbox.get()
                if isinstance(item, _End):
                    end = item
                    continue
                result = _result_of(item, self._started[item])
                del self._started[item]
                if result.error and raising:
                    raise result.error
                taken += 1
                self._make_room(1)
                yield result
                self._check_process()
            if end.error:
                raise end.error
        finally:
            self._abandoned = True
            self._cancel_started()
            self.wake()

    def wake(self) -> None:
        """Let the reader find that the engine has closed or the consumer has gone."""

    def _make_room(self, frames: int) -> None:
        for _ in range(frames):
            if not self._read():
                return

    def _read(self) -> bool:
        """Start one more frame, if there is one."""
        if self._exhausted or self._abandoned:
            return False
        try:
            future = self._start(next(self._source), self._count)
        except self._deferred as error:
            self._exhausted = True
            self._inbox.put(_End(self._count, None if isinstance(error, StopIteration) else error))
            return False
        self._started[future] = self._count
        self._count += 1
        if self._ordered:
            self._inbox.put(future)
        else:
            future.add_done_callback(self._inbox.put)
        return True

    def _cancel_started(self) -> None:
        for future in list(self._started):
            future.cancel()


class ThreadedWindow(Window):
    """Reads on a thread of its own, or a finished result would wait while the source blocked."""

    _deferred = BaseException
    _reader: threading.Thread | None = None
    _room: threading.Semaphore

    def wake(self) -> None:
        if self._reader and self._reader.is_alive():
            self._room.release()
            join([self._reader], _PARTING)

    def _make_room(self, frames: int) -> None:
        if self._reader:
            self._room.release(frames)
            return
        self._room = threading.Semaphore(frames)
        run = contextvars.copy_context().run
        self._reader = threading.Thread(target=run, args=[self._serve], name="evo-map", daemon=True)
        self._reader.start()

    def _serve(self) -> None:
        while self._room.acquire() and self._read():
            pass
        if self._abandoned:
            self._cancel_started()


def _result_of(future: Future[Result], index: int) -> Result:
    try:
        error = future.exception()
    except CancelledError:
        error = cancellation()
    return Result({}, None, None, False, index, Timing(), error) if error else future.result()
