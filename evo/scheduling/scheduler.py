"""Binds requests to devices, and sees each to its end.

One lock guards the SchedulerState and what bindings.py describes. Whenever it is free:

- A request that has not ended is in one queue of its engine, or has one attempt that is not
  abandoned.
- A request ends once, in `SchedulerState.end`.
- The attempts on a device hold no more units than it has, unless it has just shrunk.
- A call that several attempts share goes on while any of them is not abandoned.
- No queued request could start: every change is followed by `SchedulerState.advance`.

Neither a model nor a user's callback ever runs under the lock.
"""

import logging
import queue
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import TypeVar, cast

from evo._util.tensors import Tensors
from evo.backends.preparation import this_thread
from evo.errors import FrameError
from evo.scheduling import recovery
from evo.scheduling.batching import Batch
from evo.scheduling.bindings import Attempt, Device, DeviceBinding, EngineQueue, Request
from evo.scheduling.fair_pool import FairPool
from evo.scheduling.machine import Machine
from evo.scheduling.reentrancy import holds_lock
from evo.scheduling.state import SchedulerState
from evo.scheduling.thread_pool import Job, ThreadPool
from evo.scheduling.watchdog import Watchdog

# A call stops only between layers. A caller with a short timeout wants it kept to the second, so
# its thread stays free to return while a worker sits out the layer.
_INLINE_MIN_TIMEOUT_S = 10.0

T = TypeVar("T")

log = logging.getLogger("evo")


class Scheduler:
    """The queues and threads that a runtime's engines share."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._state = SchedulerState(
            self._execute, lambda job: self.workers.spawn(job), lambda: self.watchdog.wake()
        )
        self.started = False

    def start_threads(self, machine: Machine) -> None:
        """Call before adding the first engine. Calls abandoned earlier still hold their units."""
        self.workers = ThreadPool("evo-worker")
        self.workers.spawn(lambda: None)  # so that there is one, even if no more can be started
        self.preprocess_pool = FairPool(machine.threads, self.workers, lambda: self.watchdog.wake())
        self.per_core_pool = FairPool(machine.cores, self.workers, lambda: self.watchdog.wake())
        ticks = self.check_deadlines, self.preprocess_pool.tick, self.per_core_pool.tick
        self.watchdog = Watchdog(ticks)
        self.started = True

    def stop_threads(self) -> list[threading.Thread]:
        """Call after removing the last engine. Return the threads, which are about to end."""
        self.started = False
        self.watchdog.stop()
        return [self.watchdog.thread, *self.workers.stop()]

    @holds_lock
    def add(self, engine: EngineQueue) -> None:
        with self._lock:
            for binding in engine.bindings:
                binding.update_widths()
            self._state.devices.update(engine.devices)
            self._state.engines.add(engine)

    @holds_lock
    def remove(self, engine: EngineQueue) -> None:
        """Forget an engine whose requests have all finished, and let go of its models."""
        self._change(lambda: recovery.cancel(self._state, engine, running=True))  # its probes
        with self._lock:
            self._state.engines.discard(engine)
            if all(other.devices != engine.devices for other in self._state.engines):
                self._state.cursors.pop(engine.devices, None)
            for binding in engine.bindings:
                del binding.runner
                binding.batch_runner = None

    def report_outage(
        self, engine: EngineQueue, binding: DeviceBinding, reason: str, feed: Tensors
    ) -> None:
        """Record that a device is down, and probe it with the likes of `feed`."""
        self._change(lambda: recovery.report_outage(self._state, engine, binding, reason, feed))

    @holds_lock
    def resize(self, device: Device, units: int | None = None, lent: int | None = None) -> None:
        """Change how many units a device has, or has lent. Calls that are running keep theirs."""
        with self._lock:
            device.units = units or device.units
            device.lent = device.lent if lent is None else lent
            for engine in self._state.engines:
                for binding in engine.bindings:
                    binding.update_widths()
        self._change(self._state.advance)

    @holds_lock
    def submit(self, request: Request, inline: bool) -> None:
        """Queue a request. When it has ended and freed its stream, a worker calls its `on_end`.

        With `inline`, this thread makes the call itself if the CPU can start it at once.
        """
        inline = inline and request.engine.timeout >= _INLINE_MIN_TIMEOUT_S
        try:
            with self._lock:
                attempt = self._state.enqueue(request, inline)
            if attempt:
                self._execute(attempt)
        except BaseException as error:  # such as Ctrl-C, at any point above
            self._withdraw(request, error)
            raise

    def run(self, request: Request) -> None:
        """Queue a request, and wait until it has ended."""
        try:
            self.submit(request, inline=True)
            if request in request.engine.live:
                self._add_waiter(request).get()
        except BaseException as error:
            self._withdraw(request, error)
            raise

    def remove_cancelled(self, engine: EngineQueue) -> None:
        """End the queued requests whose futures have been cancelled."""
        self._change(lambda: recovery.remove_cancelled(self._state, engine))

    @holds_lock
    def cancel(self, engine: EngineQueue, running: bool) -> None:
        """End the engine's queued requests and any that come later; with `running`, all."""
        self._change(lambda: recovery.cancel(self._state, engine, running))
        for pool in self.preprocess_pool, self.per_core_pool:
            pool.flush(engine)

    def check_deadlines(self) -> float:
        """Time out late calls and start probes. Return when to do so again."""
        return self._change(lambda: recovery.check_deadlines(self._state))

    @holds_lock
    def _change(self, change: Callable[[], T]) -> T:
        """Make a change under the lock. If it raises, repair the state, so no request is lost."""
        with self._lock:
            try:
                return change()
            except Exception:
                log.exception("Evo's scheduler failed, and is trying again")
                recovery.repair(self._state)
                return change()
            except BaseException:  # Ctrl-C
                recovery.repair(self._state)
                raise

    @holds_lock
    def _add_waiter(self, request: Request) -> "queue.SimpleQueue[None]":
        """Return a queue that gets an item when the request has ended."""
        with self._lock:
            request.waiter = queue.SimpleQueue()
            if request not in request.engine.live:
                request.waiter.put(None)
            return request.waiter

    def _withdraw(self, request: Request, error: BaseException) -> None:
        self._change(lambda: recovery.withdraw(self._state, request, error))

    @holds_lock
    def _execute(self, attempt: Attempt) -> Job | None:
        """Make a call. Return a worker's next job, so that its stream never stands idle."""
        if attempt.called_at is not None:  # it was spawned twice, around an interrupt
            return None
        if attempt.batch_size > 1:
            return self._execute_batch(cast(Batch, attempt.call))
        request, outputs, error = attempt.request, None, None
        attempt.called_at = perf_counter()
        try:
            this_thread.clock = _AttemptClock(self._lock, self._state, (attempt,))
            outputs = attempt.call.run()
        except BaseException as raised:
            if request.reply is None and attempt.inline and not isinstance(raised, Exception):
                raise  # Ctrl-C, or an exit from a signal handler, on the caller's own thread
            error = raised
        finally:
            this_thread.clock = None

        on_end = None
        with self._lock:
            try:
                ended = self._record_answer(attempt, outputs, error)
                if ended and request.completes_in_place and attempt.binding.runner.inline:
                    on_end = self._state.jobs.pop()
                next_job = self._state.advance(keep_one=not attempt.inline)
            except Exception as fault:  # in Evo's own bookkeeping, which must not lose the frame
                self._drop_call([attempt], request, fault)
                next_job = None
        if on_end:
            on_end()
        return next_job

    def _execute_batch(self, batch: Batch) -> Job | None:
        """Do what `_execute` does, for a call that several requests share. It is never inline."""
        called_at, error = perf_counter(), None
        for attempt in batch.attempts:
            attempt.called_at = called_at
        try:
            this_thread.clock = _AttemptClock(self._lock, self._state, batch.attempts)
            batch.run()
        except BaseException as raised:
            error = raised
        finally:
            this_thread.clock = None

        on_ends = []
        with self._lock:
            attempts, outputs = batch.take_results()
            try:
                for index, attempt in enumerate(attempts):
                    ended = self._record_answer(attempt, None if error else outputs[index], error)
                    if (
                        ended
                        and attempt.request.completes_in_place
                        and attempt.binding.runner.inline
                    ):
                        on_ends.append(self._state.jobs.pop())
                next_job = self._state.advance(keep_one=True)
            except Exception as fault:
                self._drop_call(attempts, attempt.request, fault)
                next_job = None
        for on_end in on_ends:
            try:
                on_end()
            except Exception:  # which must not cost the other frames their results
                log.exception("Evo failed as it finished a frame")
        return next_job

    def _drop_call(self, attempts: Sequence[Attempt], request: Request, fault: Exception) -> None:
        """Free a returned call's stream, fail one request, and queue any others of it again."""
        log.error("Evo failed as it ended a call", exc_info=fault)
        attempts[0].binding.device.running.difference_update(attempts)
        self._state.abandoned.difference_update(attempts)
        recovery.withdraw(self._state, request, fault)

    def _record_answer(
        self, attempt: Attempt, outputs: Tensors | None, error: BaseException | None
    ) -> bool:
        """Free the stream and move the request on. Return whether its device has ended it."""
        now = perf_counter()
        attempt.succeeded = error is None and not attempt.abandoned_at
        self._state.release(attempt, now)
        if attempt.abandoned_at:
            return False
        if error and (attempt.batch_size > 1 or not isinstance(error, FrameError)):
            recovery.fail(self._state, attempt, str(error) or repr(error), now)
            return False
        attempt.request.outputs = outputs
        self._state.answered(attempt, error, now)
        return attempt.request not in attempt.request.engine.live


@dataclass(slots=True)
class _AttemptClock:
    """Lets a call suspend its deadline while it does one-off work."""

    _lock: threading.Lock
    _state: SchedulerState
    _attempts: Sequence[Attempt]

    def pause(self) -> None:
        with self._lock:
            for attempt in self._attempts:
                attempt.paused_at = perf_counter()

    def resume(self) -> None:
        with self._lock:
            for attempt in self._attempts:
                recovery.resume(self._state, attempt, perf_counter())
