"""A frame's ordinary course: queued, bound to a device, answered and ended.

The scheduler's lock is held throughout.
"""

import math
from collections.abc import Callable
from functools import partial
from time import perf_counter

from evo.errors import EngineClosedError
from evo.scheduling import health, placement
from evo.scheduling.state import Attempt, Client, Device, Job, Lane
from evo.scheduling.workers import Task


class Board:
    """`execute` makes a call, `spawn` gives a task to a worker, and `wake` rouses the watchdog."""

    def __init__(
        self,
        execute: Callable[[Attempt], Task | None],
        spawn: Callable[[Task], None],
        wake: Callable[[], None],
    ) -> None:
        self._execute, self._spawn, self._wake = execute, spawn, wake
        self.clients: set[Client] = set()
        self.turns: dict[Client, None] = {}  # those with queued jobs, the longest unserved first
        self.cursors: placement.Cursors = {}
        self.ready: list[Task] = []
        self.abandoned: set[Attempt] = set()
        self.alarm = math.inf

    def enqueue(self, job: Job, lending: bool = False) -> Attempt | None:
        """If the caller is `lending` its thread, it may be given the call to make."""
        client = job.client
        if client.chained:
            job.only = client.lanes[0]
        client.live[job] = None
        if client.refusing or job.cancelled:
            self.end(job, cancellation())
        elif not self.turns and len(client.lanes) == 1 and (width := client.lanes[0].vacancy()):
            lent = self._begin(job, client.lanes[0], width, lending)  # there is nothing to choose
            if lent:
                return lent
        elif job.only and not client.chained:
            client.urgent.append(job)
            self.turns[client] = None
            self.end_stranded(client)
        else:
            client.fresh.append(job)
            self.turns[client] = None
            if client.policy == "earliest-finish" and len(client.lanes) > 1 and not job.only:
                health.refresh_estimates(client, job.feed, job.queued)
            if self.abandoned:
                self.wake_by(job.queued)
        lent = self._place(lender=job if lending else None)
        self._hand_out()
        return lent

    def advance(self, keep_one: bool = False) -> Task | None:
        """Start what can start, and hand out the work but for one task that a worker may keep."""
        if not self.turns and not self.ready:
            return None
        self._place()
        kept = self.ready.pop() if keep_one and self.ready else None
        self._hand_out()
        return kept

    def _place(self, lender: Job | None = None) -> Attempt | None:
        """Start every job that can start, one a client in turn.

        Only an arriving job lends its caller's thread: one that had gone to sleep would leave the
        stream idle while it woke.
        """
        reserved: set[Device] = set()
        turns, lent = list(self.turns), None
        for client in turns:
            taken = placement.take(client, reserved, self.cursors, self.turns)
            if taken or not (client.fresh or client.urgent):
                del self.turns[client]
            if taken:
                lent = self._begin(*taken, lending=taken[0] is lender) or lent
                if client.fresh or client.urgent:
                    self.turns[client] = None
                    turns.append(client)
        return lent

    def _hand_out(self) -> None:
        while self.ready:
            self._spawn(self.ready[0])
            del self.ready[0]

    def _begin(self, job: Job, lane: Lane, units: int, lending: bool) -> Attempt | None:
        """Returns the attempt if it is the caller's to make."""
        if job.promise and not job.promise.claim():
            self.end(job, cancellation())
            return None
        now, runner, timeout = perf_counter(), lane.runner, job.client.timeout
        deadline = math.inf if runner.self_timed else now + timeout
        call, share = runner.call(job.feed, units, timeout), units / lane.device.units
        attempt = Attempt(job, lane, call, units, share, now, deadline, lending and runner.inline)
        lane.device.running.add(attempt)
        self.wake_by(deadline)
        if attempt.borrowed:
            return attempt
        self.ready.append(partial(self._execute, attempt))
        return None

    def release(self, attempt: Attempt, now: float) -> None:
        attempt.lane.device.running.discard(attempt)
        attempt.lane.busy += attempt.share * (now - attempt.started)
        self.abandoned.discard(attempt)
        if attempt.job.client.spans is not None:
            attempt.job.client.spans.append((attempt.lane, attempt.started, now))

    def answered(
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
            self.turns[client] = None
            if self.abandoned:
                self.wake_by(now)
        else:
            self.end(job, error)

    def end_stranded(self, client: Client) -> None:
        def error(job: Job) -> BaseException | None:
            return None if any(map(job.may_use, client.lanes)) else health.no_device_left(job)

        self.end_queued(client, error)

    def end_queued(self, client: Client, error_for: Callable[[Job], BaseException | None]) -> None:
        for jobs in client.urgent, client.fresh:
            for job in list(jobs):
                if error := error_for(job):
                    jobs.remove(job)
                    self.end(job, error)

    def end(self, job: Job, error: BaseException | None) -> None:
        job.error, job.feed = error, {}
        if job.probe:
            job.probe.probing = False
        elif job.waiter:
            job.waiter.put(None)
        elif job.then:
            self.ready.append(job.report)
        job.client.live.pop(job, None)

    def wake_by(self, when: float) -> None:
        """Deadlines mostly lie beyond the alarm already set, so most frames wake nobody."""
        if when < self.alarm:
            self.alarm = when
            self._wake()


def cancellation() -> EngineClosedError:
    return EngineClosedError("The engine was closed before this frame was done.")
