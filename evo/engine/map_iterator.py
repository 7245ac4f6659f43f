"""`Engine.map`: keeps a window of requests under way between a source and its consumer."""

import contextvars
import queue
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future
from typing import NamedTuple

from evo.engine.executor import Executor, Stage
from evo.engine.processors import Input
from evo.engine.result import Result, Timing
from evo.scheduling.reentrancy import holds_lock
from evo.scheduling.request import Request
from evo.scheduling.state import cancellation
from evo.scheduling.thread_pool import join
from evo.scheduling.window import Window

_READER_JOIN_TIMEOUT_S = 0.2  # it may be blocked in its source


class _EndOfSource(NamedTuple):
    frames: int
    error: BaseException | None


class MapIterator:
    """Reads its source on the consumer's thread, which suits one that never blocks."""

    _deferred_errors: type[BaseException] = Exception  # raised after the earlier results

    def __init__(
        self,
        executor: Executor,
        source: Iterator[Input],
        stage: Stage,
        window: Window,
        ordered: bool,
    ) -> None:
        self._executor = executor
        self._source = source
        self._stage = stage
        self._window = window
        self._ordered = ordered
        self._inbox = queue.SimpleQueue[Future[Result] | _EndOfSource]()
        self._unread: dict[Future[Result], Request] = {}
        self._finished: dict[int | None, Future[Result]] = {}  # by their place in the results
        self._count = 0  # of the results taken
        self._end: _EndOfSource | None = None
        self._next = executor.new_request(window, 0)
        self._stopped = False  # whether no more frames are to be read
        self._abandoned = False  # whether the consumer has gone

    def results(self, raising: bool, check_caller: Callable[[], object]) -> Iterator[Result]:
        """Yield the results. If the source raises, so does this, after those of earlier frames."""
        try:
            check_caller()
            self._read_ahead()
            while result := self._take_result():
                if result.error and raising:
                    raise result.error
                self._read_ahead()
                yield result
                check_caller()
        finally:
            self._abandoned = self._stopped = True
            self._cancel_unread()
            self.stop_reader()

    def stop_reader(self) -> None:
        """Let the reader's thread, if any, find that the engine or the consumer has gone."""

    def _take_result(self) -> Result | None:
        """Wait for the next result, and free its room. Return None after the last."""
        while self._count not in self._finished:
            if self._end and self._count == self._end.frames:
                if self._end.error:
                    raise self._end.error
                return None
            item = self._inbox.get()
            if isinstance(item, _EndOfSource):
                self._end = item
            else:
                self._finished[self._unread[item].index if self._ordered else self._count] = item
        future = self._finished.pop(self._count)
        request = self._unread.pop(future)
        self._window.release(request)
        self._count += 1
        return _result_of(future, request.index)

    def _read_ahead(self) -> None:
        while not self._stopped and self._window.reserve(self._next):
            self._start_next()

    def _start_next(self) -> None:
        """Read one frame, for which there is room, and start it."""
        request = self._next
        assert request.index is not None
        try:
            self._executor.stage(request, next(self._source), self._stage)
            future = self._executor.start(request)
        except self._deferred_errors as error:
            self._stopped = True
            failure = None if isinstance(error, StopIteration) else error
            self._inbox.put(_EndOfSource(request.index, failure))
            return
        self._unread[future] = request
        self._next = self._executor.new_request(self._window, request.index + 1)
        self._watch(future)

    @holds_lock  # the future's
    def _watch(self, future: Future[Result]) -> None:
        future.add_done_callback(self._inbox.put)

    def _cancel_unread(self) -> None:
        for future in list(self._unread):
            future.cancel()


class ThreadedMapIterator(MapIterator):
    """Reads on a thread of its own, or a finished result would wait while the source blocked."""

    _deferred_errors = BaseException
    _reader: threading.Thread | None = None

    def stop_reader(self) -> None:
        if self._reader and self._reader.is_alive():
            self._window.lift()
            join([self._reader], _READER_JOIN_TIMEOUT_S)

    def _read_ahead(self) -> None:
        if self._reader is None:
            run = contextvars.copy_context().run
            self._reader = threading.Thread(
                target=run, args=[self._read_all], name="evo-map", daemon=True
            )
            self._reader.start()

    def _read_all(self) -> None:
        while not self._stopped:
            self._window.wait_for_room(self._next)
            if not self._stopped:
                self._start_next()
        if self._abandoned:  # the last frame may have started since the others were cancelled
            self._cancel_unread()


def _result_of(future: Future[Result], index: int | None) -> Result:
    try:
        error = future.exception()
    except CancelledError:
        error = cancellation()
    return Result({}, None, None, False, index, Timing(), error) if error else future.result()
