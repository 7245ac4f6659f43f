"""A request's ordinary course: queued, started on a device, answered and ended.

The scheduler's lock is held throughout. health.py and recovery.py deal with what goes wrong.
"""

import logging
import math
from collections import OrderedDict, deque
from collections.abc import Callable
from functools import partial
from time import perf_counter

from evo.errors import EngineClosedError
from evo.scheduling import batching, health, placement
from evo.scheduling.bindings import Attempt, Device, DeviceBinding, EngineQueue, Request
from evo.scheduling.thread_pool import Job

# The watchdog looks at a running call this many times before its deadline. That is how it tells
# a process that was suspended from a device that is slow.
CHECKS_PER_TIMEOUT = 4

log = logging.getLogger("evo")


class SchedulerState:
    """The engines' queues, whose turn it is, and the jobs that are due to go to workers.

    `execute` makes a call, `spawn` gives a job to a worker, and `wake_watchdog` does as it says.
    """

    def __init__(
        self,
        execute: Callable[[Attempt], Job | None],
        spawn: Callable[[Job], None],
        wake_watchdog: Callable[[], None],
    ) -> None:
        self._execute = execute
        self._spawn = spawn
        self._wake_watchdog = wake_watchdog
        self.engines: set[EngineQueue] = set()
        self.devices: set[Device] = set()
        self.ready_engines = OrderedDict[EngineQueue, None]()  # the longest unserved first
        self.cursors: placement.Cursors = {}
        self.jobs = deque[Job]()
        self.abandoned: set[Attempt] = set()
        self.alarm = math.inf  # when the watchdog is next due

    def enqueue(self, request: Request, inline: bool) -> Attempt | None:
        """Queue a request. With `inline`, return its attempt if this thread is to make the call."""
        engine, attempt = request.engine, None
        first = engine.bindings[0]
        engine.live[request] = None
        request.queued_at = perf_counter()
        nothing_to_choose = not self.ready_engines and len(engine.bindings) == 1
        width = first.free_width() if nothing_to_choose else 0
        if engine.cancels(request) or request.cancelled:
            self.end(request, cancellation())
        elif request.error:  # it failed in preprocessing
            self.end(request, request.error)
        elif width:
            attempt = self._start(request, first, width, inline)
        else:
            self._add_to_queue(request)
            attempt = self._start_waiting(request if inline else None)
        if self.jobs:
            self._spawn_jobs()
        return attempt

    def advance(self, keep_one: bool = False) -> Job | None:
        """Start what can start, and give the jobs to workers. With `keep_one`, return one."""
        if self.ready_engines:
            self._start_waiting()
        elif not self.jobs:
            return None
        kept = self.jobs.pop() if keep_one and self.jobs else None
        self._spawn_jobs()
        return kept

    def retry(self, request: Request) -> None:
        """Queue a request ahead of those that no device has seen."""
        request.engine.retry_queue.append(request)
        self.update_ready(request.engine)

    def update_ready(self, engine: EngineQueue) -> None:
        """Record which devices an engine now waits for. It keeps its turn, if it has one."""
        for binding in engine.bindings:
            if engine.waits_for(binding):
                binding.device.waiting.add(engine)
            else:
                binding.device.waiting.discard(engine)
        if engine.queue or engine.retry_queue:
            self.ready_engines[engine] = None
        else:
            self.ready_engines.pop(engine, None)

    def release(self, attempt: Attempt, now: float) -> None:
        """Give an attempt's stream back. Twice is harmless."""
        running = attempt.binding.device.running
        self.abandoned.discard(attempt)
        if attempt in running:
            running.remove(attempt)
            attempt.request.engine.observer.call_ended(attempt, now)

    def answered(self, attempt: Attempt, error: BaseException | None, now: float) -> None:
        """Move a request on after its device has worked, even if only to refuse a bad frame."""
        request, binding = attempt.request, attempt.binding
        engine, seconds = request.engine, now - (attempt.called_at or now)
        request.answered_by = binding
        if binding.failing:
            health.record_answer(binding, request.is_probe)
        if not (binding.probe_feed or error):  # a frame that failed may have been too large
            binding.probe_feed = health.zeros_like(request.feed)
        if request.is_probe:
            binding.measure(seconds, now, reset=True)
            self.update_ready(engine)
        elif not error:
            request.inference_seconds += seconds
            request.backend += f",{attempt.backend}" if request.backend else attempt.backend
            if attempt.call.modelled is not None:
                request.modelled_seconds = (request.modelled_seconds or 0) + attempt.call.modelled
            if seconds < engine.timeout:  # or else the process was suspended meanwhile
                binding.measure(seconds / attempt.batch_size, now)
        goes_on = engine.is_split and not request.is_probe and binding is not engine.bindings[-1]
        if goes_on and request.outputs is not None:
            request.feed, request.outputs, request.queued_at = request.outputs, None, now
            request.pinned = engine.bindings[engine.bindings.index(binding) + 1]
            self.retry(request)
            if self.abandoned:
                self.wake_by(now)
        else:
            self.end(request, error)

    def end(self, request: Request, error: BaseException | None) -> None:
        """Hand a request back to whoever queued it, with its outputs or this error."""
        request.error, request.feed = error, {}
        if request.is_probe and request.pinned:
            request.pinned.probing = False
        elif request.waiter:
            request.waiter.put(None)
        elif request.on_end:
            self.jobs.append(request.call_on_end)
        request.engine.live.pop(request, None)

    def end_queued(
        self, engine: EngineQueue, error_for: Callable[[Request], BaseException | None]
    ) -> None:
        """End each of an engine's queued requests for which `error_for` gives an error."""
        for requests in engine.retry_queue, engine.queue:
            for request in list(requests):
                if error := error_for(request):
                    requests.remove(request)
                    self.end(request, error)
        self.update_ready(engine)

    def end_stranded(self, engine: EngineQueue) -> None:
        """Fail the queued requests that have no device left to try."""

        def error_for(request: Request) -> BaseException | None:
            has_device = any(map(request.may_use, engine.bindings))
            return None if has_device else health.no_device_left(request)

        self.end_queued(engine, error_for)

    def wake_by(self, when: float) -> None:
        """Have the watchdog look by this time. It is mostly due sooner, so few frames wake it."""
        if when < self.alarm:
            self.alarm = when
            self._wake_watchdog()

    def _add_to_queue(self, request: Request) -> None:
        engine = request.engine
        if request.pinned and not engine.is_split:
            self.retry(request)
            self.end_stranded(engine)
            return
        request.pinned = engine.bindings[0] if engine.is_split else None
        engine.queue.append(request)
        if engine.policy == "earliest-finish" and len(engine.bindings) > 1 and not engine.is_split:
            health.refresh_estimates(engine, request.feed, request.queued_at)
        self.update_ready(engine)
        if self.abandoned:  # which may leave it no stream to wait for
            self.wake_by(request.queued_at)

    def _start_waiting(self, inline_request: Request | None = None) -> Attempt | None:
        """Start every request that can start, taking one from each engine in turn.

        Only an arriving request runs inline. The thread of one that has waited is asleep, and the
        stream would stand idle while it woke.
        """
        reserved: set[Device] = set()
        inline_attempt = None
        while chosen := self._next_placement(reserved):
            request, binding, width = chosen
            if binding.batch_runner and self._start_batch(request, binding, width):
                continue
            attempt = self._start(request, binding, width, inline=request is inline_request)
            inline_attempt = inline_attempt or attempt
        return inline_attempt

    def _next_placement(self, reserved: set[Device]) -> placement.Placement | None:
        """Take a request from the first engine in turn that can start one."""
        wanted: set[Device] = set()
        for device in self.devices:
            if device.waiting:
                (reserved if device.is_full() else wanted).add(device)
        for engine in self.ready_engines:
            # Stopping here keeps a frame's cost independent of how many engines are waiting.
            if wanted <= reserved:
                break
            if reserved.issuperset(engine.devices):
                continue
            try:
                chosen = placement.take(engine, reserved, self.cursors)
            except Exception as error:
                self._fail_queue(engine, error)
                return self._next_placement(reserved)
            if chosen:
                self.ready_engines.move_to_end(engine)
                self.update_ready(engine)
                return chosen
        return None

    def _fail_queue(self, engine: EngineQueue, error: Exception) -> None:
        log.error("Evo could not choose a device, so the waiting frames fail", exc_info=error)
        self.end_queued(engine, lambda _: error)

    def _start(
        self, request: Request, binding: DeviceBinding, units: int, inline: bool
    ) -> Attempt | None:
        """Give a request a stream. Return the attempt if this thread is to make the call."""
        if request.reply and not request.reply.start():
            self.end(request, cancellation())
            return None
        now, runner, timeout = perf_counter(), binding.runner, request.engine.timeout
        try:
            call = runner.call(request.feed, units, timeout)
        except Exception as error:
            call = health.FailedCall(error)
        deadline = math.inf if runner.self_timed else now + timeout
        share, inline = units / binding.device.units, inline and runner.inline
        attempt = Attempt(request, binding, call, units, share, now, deadline, inline)
        binding.device.running.add(attempt)
        if not runner.self_timed:
            self.wake_by(now + timeout / CHECKS_PER_TIMEOUT)
        if attempt.inline:
            return attempt
        self.jobs.append(partial(self._execute, attempt))
        return None

    def _start_batch(self, leader: Request, binding: DeviceBinding, units: int) -> bool:
        """Give one stream to a request and those that can share its call, if there are any."""
        riders = batching.take_riders(leader, binding, self.ready_engines)
        if not riders:
            return False
        members = []
        for request, own_binding in (leader, binding), *riders:
            if request.reply and not request.reply.start():
                self.end(request, cancellation())
            else:
                members.append((request, own_binding))
        for engine in {request.engine for request, _ in riders}:
            self.update_ready(engine)
        if len(members) == 1:
            self._start(*members[0], units, inline=False)
        elif members:
            now = perf_counter()
            attempts = batching.create_batch(members, units, now).attempts
            binding.device.running.update(attempts)
            shortest_timeout = min(attempt.deadline for attempt in attempts) - now
            self.wake_by(now + shortest_timeout / CHECKS_PER_TIMEOUT)
            self.jobs.append(partial(self._execute, attempts[0]))
        return True

    def _spawn_jobs(self) -> None:
        while self.jobs:
            # In this order, Ctrl-C can make a job run twice, which is harmless, but not lose it.
            self._spawn(self.jobs[0])
            self.jobs.popleft()


def cancellation() -> EngineClosedError:
    return EngineClosedError("The engine was closed before this frame was done.")
