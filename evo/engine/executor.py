"""A frame's way from acceptance to its one ending: a result, an error or a cancellation."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from functools import partial
from time import perf_counter

from evo.engine.processors import Input, Prepared, Processors
from evo.engine.result import Result, Timing
from evo.errors import EngineClosedError, FrameError
from evo.scheduling.ledger import Ledger
from evo.scheduling.scheduler import Scheduler
from evo.scheduling.state import Client, Job, Lane, Promise
from evo.scheduling.workers import Workers


class _Holding(threading.local):
    frame = False


_holding = _Holding()


def in_callback() -> bool:
    """Whether this thread is in a postprocess or a done-callback, and so holds up a frame.

    Such a thread must never wait for room in an engine, or for one to drain.
    """
    return _holding.frame


class Flights:
    def __init__(
        self,
        stages: Processors,
        ledger: Ledger,
        scheduler: Scheduler,
        client: Client,
        decoders: Workers,
    ) -> None:
        self._decoders = decoders  # the engine's own, so that its backlog delays no other
        self._stages = stages
        self._ledger = ledger
        self._scheduler = scheduler
        self._crew = scheduler.crew
        self._client = client
        names, lanes = ",".join(lane.name for lane in client.lanes), client.lanes
        self._chain = (names, any(lane.simulated for lane in lanes)) if client.chained else None
        plain = not (client.chained or stages.runs_users_code)
        self._cpu = next((lane for lane in lanes if lane.name == "CPU" and plain), None)

    def run(self, x: Input, raw_on: Lane | None = None) -> Result:
        """Every stage on the caller's thread: no hand-off, and no copy of `x`.

        `raw_on` picks the device, and leaves out postprocess.
        """
        ticket, ending, was_holding = object(), "failed", _holding.frame
        try:
            self._ledger.accept(ticket)
            prepared = self._stages.prepare(x)
            job = self._scheduler.run(self._client, prepared.feed, raw_on)
            if isinstance(job.error, EngineClosedError):
                ending = "cancelled"
            _holding.frame = True
            result = self._result(job, prepared, None, postprocess=raw_on is None)
            _holding.frame = was_holding
            self._ledger.settle(ticket, "completed")
            return result
        except BaseException:  # not `finally`, which Ctrl-C could cut short
            _holding.frame = was_holding
            self._ledger.settle(ticket, ending)
            raise

    def start(self, x: Input, index: int | None = None, limited: bool = False) -> Future[Result]:
        """Accept a frame, and return once `x` is no longer needed."""
        return self._start(lambda: self._stages.detach(x), index, limited)

    def start_lent(self, x: Input, index: int) -> Future[Result]:
        """Accept a map's frame that nobody will overwrite."""
        if len(self._client.lanes) == 1 and self._spares_hand_offs():
            return self._start(lambda: x, index, limited=False, whole=True)
        return self._start(lambda: self._stages.lend(x), index, limited=False)

    def _spares_hand_offs(self) -> bool:
        """Whether a map's frame does best to stay on the thread that runs it on the CPU.

        Where every core has a stream, no stage can overlap another, and hand-offs only cost.
        """
        return self._cpu is not None and len(self._cpu.widths) >= self._crew.size

    def start_detached(self, x: Input | Prepared | FrameError) -> Future[Result]:
        """Accept what `Processors.snapshot` made of a frame."""
        return self._start(lambda: x, None, limited=False)

    def _start(
        self,
        stage: Callable[[], Input | Prepared | Exception],
        index: int | None,
        limited: bool,
        whole: bool = False,
    ) -> Future[Result]:
        promise: Promise[Result] = Promise()
        promise.add_done_callback(partial(_sweep_if_cancelled, self._scheduler, self._client))
        try:
            self._ledger.accept(promise, limited and not _holding.frame)
            try:
                staged = stage()
            except Exception as error:
                staged = error
            if isinstance(staged, Exception):
                self._land(promise, staged)
            elif isinstance(staged, Prepared):
                self._queue(promise, index, staged)
            elif whole:
                self._crew.add(self, partial(self._carry, promise, index, staged))
            else:
                self._decoders.spawn(partial(self._prepare, promise, index, staged))
            return promise
        except BaseException:  # the engine is closed, or Ctrl-C
            self._ledger.settle(promise)
            promise.cancel()
            raise

    def _prepare(self, promise: Promise[Result], index: int | None, x: Input) -> None:
        if prepared := self._prepared(promise, x):
            self._queue(promise, index, prepared)

    def _carry(self, promise: Promise[Result], index: int | None, x: Input) -> None:
        """Every stage on this thread. The promise is a map's, so no user's callback runs here."""
        if prepared := self._prepared(promise, x):
            job = self._scheduler.run(self._client, prepared.feed, promise=promise)
            self._finish(promise, index, prepared, job)

    def _prepared(self, promise: Promise[Result], x: Input) -> Prepared | None:
        """On one of a few threads, which must not be lent to done-callbacks."""
        try:
            unwanted = promise.cancelled() or self._client.refusing
            return Prepared({}, None, None, 0) if unwanted else self._stages.prepare(x)
        except Exception as error:
            self._scheduler.workers.spawn(partial(self._land, promise, error))
            return None

    def _queue(self, promise: Promise[Result], index: int | None, prepared: Prepared) -> None:
        then = partial(self._finish, promise, index, prepared)
        brief = index is not None and self._spares_hand_offs()
        self._scheduler.start(self._client, prepared.feed, promise, then, brief)

    def _finish(
        self, promise: Promise[Result], index: int | None, prepared: Prepared, job: Job
    ) -> None:
        _holding.frame = True  # for good: this is one of Evo's own threads
        if isinstance(job.error, EngineClosedError):
            self._land(promise, job.error, "cancelled")
            return
        try:
            result = self._result(job, prepared, index)
        except (StopIteration, CancelledError, asyncio.CancelledError) as error:
            # A future cannot carry these: its reader would hang, or take it for cancelled.
            failure = RuntimeError(f"postprocess raised {type(error).__name__}")
            failure.__cause__ = error
            self._land(promise, failure)
        except BaseException as error:
            self._land(promise, error)
        else:
            self._land(promise, result, "completed")

    def _result(
        self, job: Job, prepared: Prepared, index: int | None, postprocess: bool = True
    ) -> Result:
        if job.error:
            raise job.error
        assert job.outputs is not None and job.lane is not None
        for name in self._stages.echoed:  # or it would still be the caller's own array
            job.outputs[name] = job.outputs[name].copy()
        started = perf_counter()
        value = self._stages.value(job.outputs, prepared) if postprocess else None
        seconds = perf_counter() - started
        timing = Timing(job.waited, prepared.seconds, job.worked, seconds, job.modelled)
        device, simulated = self._chain or (job.lane.name, job.lane.simulated)
        return Result(job.outputs, value, device, simulated, index, timing)

    def _land(
        self, promise: Promise[Result], outcome: Result | BaseException, ending: str = "failed"
    ) -> None:
        """Publish, and only then settle: `close` returns when every future is done."""
        was_holding, _holding.frame = _holding.frame, True
        try:
            wanted = ending == "cancelled" or promise.claim()
            self._ledger.count(promise, ending if wanted else "cancelled")
            if ending == "cancelled":
                promise.cancel()
            if promise.claim():
                if isinstance(outcome, Result):
                    promise.set_result(outcome)
                else:
                    promise.set_exception(outcome)
        finally:
            _holding.frame = was_holding
            self._ledger.settle(promise)


def _sweep_if_cancelled(scheduler: Scheduler, client: Client, future: Future[Result]) -> None:
    # Through the watchdog, since the garbage collector cancels the futures of an abandoned map,
    # and may do so on a thread that holds the scheduler's lock.
    if future.cancelled():
        scheduler.watchdog.post(partial(scheduler.sweep, client))
