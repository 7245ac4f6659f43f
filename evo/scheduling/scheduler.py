"""Binds frames to devices, and sees each to its end.

One lock guards everything in state.py. Whenever it is free:

- A job that has not ended is in one queue of its client, or has one attempt that is not abandoned.
- A job ends once, in `_end`.
- The attempts on a device hold no more units than it has, unless it has just shrunk.
- No queued job could start: every change is followed by `_advance`.

Neither a model nor a user's code ever runs under the lock.
"""

import math
import queue
import threading
from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Any

from evo.errors import EngineClosedError, FrameError
from evo.scheduling import health, placement
from evo.scheduling.crew import Crew
from evo.scheduling.state import Attempt, Client, Device, Job, Lane, Promise
from evo.scheduling.stats import DeviceStats
from evo.scheduling.watchdog import Watchdog
from evo.scheduling.workers import Task, Workers
from evo.tensors import Tensors

# A call stops only between layers. A caller with a short timeout wants it kept to the second, so
# its thread stays free to return while a worker sits out the layer.
_PUNCTUAL_BELOW = 10.0


class Scheduler:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._clients: set[Client] = set()
        self._turns: dict[Client, None] = {}  # those with queued jobs, the longest unserved first
        self._cursors: placement.Cursors = {}
        self._ready: list[Task] = []
        self._abandoned: set[Attempt] = set()
        self._alarm = math.inf
        self.started = False

    def start_threads(self, cores: int) -> None:
        """Before the first client. Calls abandoned by earlier ones still hold their units."""
        self.workers = Workers("evo-worker")
        self.crew = crew = Crew(cores, self.workers, lambda: self.watchdog.post())
        self.watchdog = Watchdog(lambda: min(self._tick(), crew.tick()))
        self.started = True

    def add(self, client: Client) -> None:
        with self._lock:
            for lane in client.lanes:
                lane.replan()
            self._clients.add(client)

    def remove(self, client: Client) -> None:
        """Forget a client whose frames have all ended, and let go of its models."""
        with self._lock:
            self._cancel(client, running=True)  # its probes
            client.closed = perf_counter()
            self._clients.discard(client)
            self._turns.pop(client, None)
            if all(other.devices != client.devices for other in self._clients):
                self._cursors.pop(client.devices, None)
            for lane in client.lanes:
                del lane.runner

    def stop_threads(self) -> list[threading.Thread]:
        """After the last client. Returns the threads, which are about to end."""
        self.started = False
        self.watchdog.stop()
        return [self.watchdog.thread, *self.workers.stop()]

    def resize(self, device: Device, units: int) -> None:
        with self._lock:
            device.units = units
            for client in self._clients:
                for lane in client.lanes:
                    lane.replan()
            self._advance()

    def run(
        self,
        client: Client,
        feed: Tensors,
        only: Lane | None = None,
        promise: Promise[Any] | None = None,
    ) -> Job:
        """See a frame to its end. If it can start at once, the CPU runs it on this thread."""
        job = Job(client, feed, promise, only=only)
        try:
            with self._lock:
                lent = self._enqueue(job, lending=client.timeout >= _PUNCTUAL_BELOW)
            if lent:
                self._execute(lent)
            if job in client.live:
                self._await(job)
        except BaseException as interrupt:  # Ctrl-C, at any point above
            with self._lock:
                self._withdraw(job, interrupt)
            raise
        return job

    def start(
        self, client: Client, feed: Tensors, promise: Promise[Any], then: Callable[[Job], None]
    ) -> None:
        """Queue a frame. When it has ended and freed its stream, a worker calls `then`."""
        job = Job(client, feed, promise=promise, then=then)
        try:
            with self._lock:
                self._enqueue(job)
        except BaseException:  # Ctrl-C
            with self._lock:
                self._repair()
            raise

    def sweep(self, client: Client) -> None:
        """End the queued jobs whose promises have been cancelled."""
        with self._lock:
            self._end_queued(client, lambda job: cancellation() if job.cancelled else None)
            self._advance()

    def cancel(self, client: Client, running: bool) -> None:
        """End the client's queued jobs and any that come later; with `running`, the others too."""
        with self._lock:
            self._cancel(client, running)

    def stats(self, client: Client) -> dict[str, DeviceStats]:
        with self._lock:
            now = client.closed or perf_counter()
            return {lane.name: lane.stats(now - client.opened, now) for lane in client.lanes}

    def _await(self, job: Job) -> None:
        with self._lock:
            if job not in job.client.live:
                return
            job.waiter = queue.SimpleQueue()
        job.waiter.get()

    def _execute(self, attempt: Attempt) -> Task | None:
        """Make the call. A worker gets its next task back, so that its stream never stands idle."""
        if attempt.begun:  # handed out twice, around an interrupt
            return None
        job, outputs, error, attempt.begun = attempt.job, None, None, True
        started = perf_counter()
        try:
            outputs = attempt.call.run()
        except Exception as caught:
            error = caught
        now = perf_counter()
        with self._lock:
            self._release(attempt, now)
            if attempt.abandoned:
                pass
            elif error and not isinstance(error, FrameError):
                self._fail(attempt, str(error) or repr(error), now)
            else:
                job.outputs = outputs
                self._answered(attempt, error, started, now)
            if not self._turns and not self._ready:
                return None
            self._place()
            kept = self._ready.pop() if self._ready and not attempt.borrowed else None
            self._hand_out()
            return kept

    def _tick(self) -> float:
        """Act on every deadline that has passed, and return the next."""
        with self._lock:
            now, self._alarm = perf_counter(), -math.inf
            for client in self._clients:
                self._time_out(client, now)
            due = (self._check_lane(c, lane, now) for c in self._clients for lane in c.lanes)
            self._alarm = min(due, default=math.inf)
            self._advance()
            return self._alarm

    # Everything below runs under the lock.

    def _enqueue(self, job: Job, lending: bool = False) -> Attempt | None:
        """If the caller is `lending` its thread, it may be given the call to make."""
        client = job.client
        if client.chained:
            job.only = client.lanes[0]
        client.live[job] = None
        if client.refusing or job.cancelled:
            self._end(job, cancellation())
        elif not self._turns and len(client.lanes) == 1 and (width := client.lanes[0].vacancy()):
            lent = self._begin(job, client.lanes[0], width, lending)  # there is nothing to choose
            if lent:
                return lent
        elif job.only and not client.chained:
            client.urgent.append(job)
            self._turns[client] = None
            self._end_stranded(client)
        else:
            client.fresh.append(job)
            self._turns[client] = None
            if client.policy == "earliest-finish" and len(client.lanes) > 1 and not job.only:
                health.refresh_estimates(client, job.feed, job.queued)
            if self._abandoned:
                self._wake_by(job.queued)
        lent = self._place(lender=job if lending else None)
        self._hand_out()
        return lent

    def _advance(self) -> None:
        self._place()
        self._hand_out()

    def _place(self, lender: Job | None = None) -> Attempt | None:
        """Start every job that can start, one a client in turn.

        Only an arriving job lends its caller's thread: one that had gone to sleep would leave the
        stream idle while it woke.
        """
        reserved: set[Device] = set()
        turns, lent = list(self._turns), None
        for client in turns:
            taken = placement.take(client, reserved, self._cursors, self._turns)
            if taken or not (client.fresh or client.urgent):
                del self._turns[client]
            if taken:
                lent = self._begin(*taken, lending=taken[0] is lender) or lent
                if client.fresh or client.urgent:
                    self._turns[client] = None
                    turns.append(client)
        return lent

    def _hand_out(self) -> None:
        while self._ready:
            self.workers.spawn(self._ready[0])
            del self._ready[0]

    def _begin(self, job: Job, lane: Lane, units: int, lending: bool) -> Attempt | None:
        """Returns the attempt if it is the caller's to make."""
        if job.promise and not job.promise.claim():
            self._end(job, cancellation())
            return None
        now, runner, timeout = perf_counter(), lane.runner, job.client.timeout
        deadline = math.inf if runner.self_timed else now + timeout
        call, share = runner.call(job.feed, units, timeout), units / lane.device.units
        attempt = Attempt(job, lane, call, units, share, now, deadline, lending and runner.inline)
        lane.device.running.add(attempt)
        self._wake_by(deadline)
        if attempt.borrowed:
            return attempt
        self._ready.append(partial(self._execute, attempt))
        return None

    def _release(self, attempt: Attempt, now: float) -> None:
        attempt.lane.device.running.discard(attempt)
        attempt.lane.busy += attempt.share * (now - attempt.started)
        self._abandoned.discard(attempt)
        if attempt.job.client.spans is not None:
            attempt.job.client.spans.append((attempt.lane, attempt.started, now))

    def _answered(
        self, attempt: Attempt, error: Exception | None, started: float, now: float
    ) -> None:
        """The device worked, even if only to refuse a bad frame."""
        job, lane, client = attempt.job, attempt.lane, attempt.job.client
        job.lane = lane
        if job.probe:
            health.take_back(lane)
            lane.measure(now - started, now, probe=True)
        elif not error:
            job.record(lane, started, now, attempt.call.modelled)
        if client.chained and job.outputs is not None and lane is not client.lanes[-1]:
            job.feed, job.outputs = job.outputs, None
            job.only = client.lanes[client.lanes.index(lane) + 1]
            client.urgent.append(job)
            self._turns[client] = None
            if self._abandoned:
                self._wake_by(now)
        else:
            self._end(job, error)

    def _fail(self, attempt: Attempt, reason: str, now: float) -> None:
        """The device is at fault: send the frame elsewhere."""
        job, lane, client = attempt.job, attempt.lane, attempt.job.client
        feed, job.failures[lane] = job.feed, reason
        if job.probe or client.refusing:
            self._end(job, health.no_device_left(job))
        else:
            client.urgent.append(job)
            self._turns[client] = None
        if not (job.probe and lane.set_aside):
            lane.errors += 1
        if not health.set_aside(client, lane, reason, feed, now):
            lane.measure(now - attempt.started, now, probe=True)  # frames must not wait for one
        self._wake_by(now)
        self._end_stranded(client)

    def _time_out(self, client: Client, now: float) -> None:
        for attempt in self._attempts(client):
            if attempt.deadline <= now and not attempt.abandoned:
                self._abandon(attempt)
                self._fail(attempt, f"no answer within device_timeout={client.timeout:g}", now)

    def _check_lane(self, client: Client, lane: Lane, now: float) -> float:
        """Probe the lane if that is due, and return when it next needs a look."""
        if lane.probe_at <= now:
            health.queue_probe(client, lane, client.blank)
            self._turns[client] = None
        deadlines = [each.deadline for each in lane.device.running if not each.abandoned]
        return min(self._check_blocked(client, lane, now), lane.probe_at, *deadlines)

    def _check_blocked(self, client: Client, lane: Lane, now: float) -> float:
        """Frames must not wait for ever behind a call that could not be stopped."""
        jobs = [job for job in (*client.urgent, *client.fresh) if not job.probe]
        if lane.set_aside or not jobs:
            return math.inf
        if (limit := health.give_up_at(lane, client.timeout)) > now:
            return limit
        reason = "stuck in an earlier call that cannot be stopped"
        if not health.set_aside(client, lane, reason, jobs[0].feed, now):
            for job in jobs:
                job.failures[lane] = reason
        self._end_stranded(client)
        return math.inf

    def _abandon(self, attempt: Attempt) -> None:
        attempt.abandoned = perf_counter()
        self._abandoned.add(attempt)
        attempt.call.stop()
        self._wake_by(attempt.abandoned)

    def _cancel(self, client: Client, running: bool) -> None:
        client.refusing = True
        self._end_queued(client, lambda job: cancellation() if running or not job.lane else None)
        for attempt in self._attempts(client):
            if running and not attempt.abandoned:
                self._abandon(attempt)
                self._end(attempt.job, cancellation())
        self._advance()

    def _withdraw(self, job: Job, interrupt: BaseException) -> None:
        """The job's caller has gone, and will make no call that it was given."""
        for attempt in self._attempts(job.client):
            if attempt.job is job and attempt.borrowed:
                self._release(attempt, perf_counter())
            elif attempt.job is job:
                self._abandon(attempt)
        self._end_queued(job.client, lambda each: interrupt if each is job else None)
        job.client.live.pop(job, None)
        self._repair()

    def _repair(self) -> None:
        """Ctrl-C may strike a thread as it moves anyone's job. Queue again what it dropped."""
        for client in self._clients:
            placed = {*client.fresh, *client.urgent}
            for attempt in self._attempts(client):
                if not attempt.begun and not attempt.job.probe:  # perhaps never handed out
                    self._abandon(attempt)
                    self._release(attempt, attempt.started)
                elif not attempt.abandoned:
                    placed.add(attempt.job)
            client.urgent += [job for job in client.live if job not in placed]
            self._turns[client] = None
        self._advance()

    def _end_stranded(self, client: Client) -> None:
        def error(job: Job) -> BaseException | None:
            return None if any(map(job.may_use, client.lanes)) else health.no_device_left(job)

        self._end_queued(client, error)

    def _end_queued(self, client: Client, error_for: Callable[[Job], BaseException | None]) -> None:
        for jobs in client.urgent, client.fresh:
            for job in list(jobs):
                if error := error_for(job):
                    jobs.remove(job)
                    self._end(job, error)

    def _end(self, job: Job, error: BaseException | None) -> None:
        job.error, job.feed = error, {}
        if job.probe:
            job.probe.probing = False
        elif job.waiter:
            job.waiter.put(None)
        elif job.then:
            self._ready.append(job.report)
        job.client.live.pop(job, None)

    def _wake_by(self, when: float) -> None:
        """Deadlines mostly lie beyond the alarm already set, so most frames wake nobody."""
        if when < self._alarm:
            self._alarm = when
            self.watchdog.post()

    @staticmethod
    def _attempts(client: Client) -> list[Attempt]:
        return [each for lane in client.lanes for each in lane.device.running if each.lane is lane]


def cancellation() -> EngineClosedError:
    return EngineClosedError("The engine was closed before this frame was done.")
