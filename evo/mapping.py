"""`Engine.map`: a bounded window of frames between a source and its consumer.

A thread of its own reads the source. If the consumer did, a finished result would wait while the
source blocked for its next frame.
"""

import contextvars
import queue
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future
from typing import NamedTuple

from evo.result import Result, Timing
from evo.scheduling.scheduler import cancellation
from evo.scheduling.workers import join
from evo.stages import Input

_PARTING = 0.2  # seconds to wait for a reader that may be blocked in its source


class _End(NamedTuple):
    frames: int
    error: BaseException | None


class Window:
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
        self._ordered = ordered
        self._room = threading.Semaphore(size)
        self._inbox = queue.SimpleQueue[Future[Result] | _End]()
        self._started: dict[Future[Result], int] = {}
        self._abandoned = False
        self._reader = threading.Thread(
            target=contextvars.copy_context().run, args=[self._read], name="evo-map", daemon=True
        )

    def results(self, raising: bool) -> Iterator[Result]:
        """If the source raises, so does this, after the results of all earlier frames."""
        self._reader.start()
        try:
            taken, end = 0, None
            while end is None or taken < end.frames:
                self._check_process()
                item = self._inbox.get()
                if isinstance(item, _End):
                    end = item
                    continue
                result = _result_of(item, self._started[item])
                del self._started[item]
                if result.error and raising:
                    raise result.error
                taken += 1
                self._room.release()
                yield result
            if end.error:
                raise end.error
        finally:
            self._abandoned = True
            self._cancel_started()
            self.wake()

    def wake(self) -> None:
        """Let the reader find that the engine has closed or the consumer has gone."""
        self._room.release()
        if self._reader.is_alive():
            join([self._reader], _PARTING)

    def _read(self) -> None:
        index, error = 0, None
        try:
            while self._room.acquire() and not self._abandoned:
                future = self._start(next(self._source), index)
                self._started[future] = index
                index += 1
                if self._ordered:
                    self._inbox.put(future)
                else:
                    future.add_done_callback(self._inbox.put)
        except StopIteration:
            pass
        except BaseException as caught:
            error = caught
        self._inbox.put(_End(index, error))
        if self._abandoned:
            self._cancel_started()

    def _cancel_started(self) -> None:
        for future in list(self._started):
            future.cancel()


def _result_of(future: Future[Result], index: int) -> Result:
    try:
        error = future.exception()
    except CancelledError:
        error = cancellation()
    return Result({}, None, None, False, index, Timing(), error) if error else future.result()
