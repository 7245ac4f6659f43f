"""`Engine.map`: keeps a window of requests under way between a source and its consumer."""

import contextvars
import queue
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple

from evo.engine.executor import Executor, Staging
from evo.engine.result import Result, Timing
from evo.models.processors import Input
from evo.scheduling.bindings import Request
from evo.scheduling.reply import Reply
from evo.scheduling.thread_pool import join
from evo.scheduling.window import Window

_READER_JOIN_TIMEOUT_S = 0.2  # it may be blocked in its source


class _EndOfSource(NamedTuple):
    frames: int
    error: BaseException | None


_Inbox = queue.SimpleQueue[Result | _EndOfSource]


class _InboxReply(Reply):
    """Puts a request's outcome in its map's inbox, as a Result even if it failed."""

    def __init__(self, on_cancel: Callable[[], None], inbox: _Inbox, index: int) -> None:
        super().__init__(on_cancel)
        self._inbox = inbox
        self._index = index

    def _deliver(self, outcome: object) -> None:
        if not isinstance(outcome, Result):
            assert isinstance(outcome, BaseException)
            outcome = Result({}, None, None, False, self._index, Timing(), outcome)
        self._inbox.put(outcome)


class MapIterator:
    """Reads its source on the consumer's thread, which suits one that never blocks."""

    _deferred_errors: type[BaseException] = Exception  # raised after the earlier results

    def __init__(
        self,
        executor: Executor,
        source: Iterator[Input],
        stage: Staging,
        window: Window,
        ordered: bool,
    ) -> None:
        self._executor = executor
        self._source = source
        self._stage = stage
        self._window = window
        self._ordered = ordered
        self._inbox = _Inbox()
        self._unread: dict[int | None, Request] = {}  # by index
        self._finished: dict[int | None, Result] = {}  # by their place in the results
        self._count = 0  # of the results taken
        self._end: _EndOfSource | None = None
        self._next = self._new_request(0)
        self._stopped = False  # whether no more frames are to be read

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
            self._stopped = True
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
                self._finished[item.index if self._ordered else self._count] = item
        result = self._finished.pop(self._count)
        self._window.release(self._unread.pop(result.index))
        self._count += 1
        return result

    def _read_ahead(self) -> None:
        while not self._stopped and self._window.reserve(self._next):
            self._start_next()

    def _start_next(self) -> None:
        """Read one frame, for which there is room, and start it."""
        request = self._next
        assert request.index is not None
        self._unread[request.index] = request  # first, so that it can be cancelled from now on
        try:
            self._executor.stage(request, next(self._source), self._stage)
            self._executor.start(request)
        except self._deferred_errors as error:
            self._stopped = True
            failure = None if isinstance(error, StopIteration) else error
            self._inbox.put(_EndOfSource(request.index + request.admitted, failure))
        else:
            self._next = self._new_request(request.index + 1)

    def _new_request(self, index: int) -> Request:
        reply = _InboxReply(self._executor.on_cancel, self._inbox, index)
        return self._executor.new_request(reply, self._window, index)

    def _cancel_unread(self) -> None:
        for request in list(self._unread.values()):
            if request.reply and request.status is None:
                request.reply.cancel()


class ThreadedMapIterator(MapIterator):
    """Reads on a thread of its own, or a finished result would wait while the source blocked."""

    _deferred_errors = BaseException
    _reader: threading.Thread | None = None

    def stop_reader(self) -> None:
        if self._reader and self._reader.is_alive():
            self._window.remove_bound()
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
