"""Runs several owners' jobs in turn, a fixed number at a time, on a ThreadPool's threads.

A thread goes from one job straight to the next, whoever's it is. With threads for each engine,
every frame would wake one, and a core would stand idle until the system had placed it.

A thread that is long over one job stops counting, and no owner has more than `size` jobs running,
so one engine's stalled file holds up no other engine. Only the ThreadPool's lock is taken under
this pool's.
"""

import math
import threading
from collections import OrderedDict, deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from time import perf_counter

from evo.scheduling.reentrancy import holds_lock
from evo.scheduling.thread_pool import Job, ThreadPool

_STALLED_AFTER_S = 0.2


@dataclass(eq=False, slots=True)
class _Worker:
    busy_since: float
    owner: object = None  # of its current job


class FairPool:
    def __init__(self, size: int, threads: ThreadPool, request_tick: Callable[[], None]) -> None:
        self.size = size
        self._threads = threads
        self._request_tick = request_tick
        self._lock = threading.Lock()
        self._backlogs = OrderedDict[object, deque[Job]]()  # the longest unserved first
        self._active: set[_Worker] = set()
        self._stalled: set[_Worker] = set()
        self._ticking = False

    @holds_lock
    def add(self, owner: object, job: Job) -> None:
        """Queue a job, and start a worker if there are too few."""
        with self._lock:
            # In this order, Ctrl-C can only cause a worker or a tick too many.
            if not self._ticking:
                self._request_tick()
                self._ticking = True
            if owner in self._backlogs:
                self._backlogs[owner].append(job)
            else:
                self._backlogs[owner] = deque([job])
            if len(self._active) < self.size:
                self._start_worker()

    @holds_lock
    def flush(self, owner: object) -> None:
        """Run an owner's backlog now, out of turn. Its jobs are cancelled, so they are quick."""
        with self._lock:
            if backlog := self._backlogs.get(owner):
                self._threads.spawn(partial(_run_all, backlog))
                del self._backlogs[owner]

    def tick(self) -> float:
        """Replace the workers that have stalled, and return when to look again."""
        with self._lock:
            now = perf_counter()
            self._stalled.update(
                worker for worker in self._active if now - worker.busy_since > _STALLED_AFTER_S
            )
            self._active -= self._stalled
            while len(self._active) < self.size and self._next_owner():
                self._start_worker()
            self._ticking = bool(self._backlogs or self._active)
            return now + _STALLED_AFTER_S if self._ticking else math.inf

    def _start_worker(self) -> None:
        worker = _Worker(perf_counter())
        self._threads.spawn(partial(self._work, worker))
        self._active.add(worker)

    def _work(self, worker: _Worker) -> None:
        try:
            while job := self._take(worker):
                job()
        except BaseException:  # this thread logs it, and the worker goes on with another
            self._threads.spawn(partial(self._work, worker))
            raise

    @holds_lock
    def _take(self, worker: _Worker) -> Job | None:
        with self._lock:
            self._active.discard(worker)
            self._stalled.discard(worker)
            owner = self._next_owner() if len(self._active) < self.size else None
            if not owner:
                return None
            backlog = self._backlogs.pop(owner)
            job = backlog.popleft()
            if backlog:
                self._backlogs[owner] = backlog
            worker.busy_since, worker.owner = perf_counter(), owner
            self._active.add(worker)
            return job

    def _next_owner(self) -> object:
        running = [worker.owner for worker in (*self._active, *self._stalled)]
        return next((owner for owner in self._backlogs if running.count(owner) < self.size), None)


def _run_all(jobs: deque[Job]) -> None:
    while jobs:
        jobs.popleft()()
