"""A pool that starts a thread whenever none is idle.

A fixed pool would deadlock as soon as users' callbacks waited for other frames. The threads are
daemons, so that a hung device cannot keep the process alive. No lock is taken under the pool's.
"""

import logging
import math
import queue
import threading
import time
from collections.abc import Callable
from typing import TypeAlias

from evo.scheduling import host_pools
from evo.scheduling.reentrancy import holds_lock

Job: TypeAlias = Callable[[], "Job | None"]
"""A job may return another, which its thread runs next without a hand-off."""

log = logging.getLogger("evo")


class ThreadPool:
    """Runs jobs on threads called `name`. Past `limit` threads, a job waits for one."""

    def __init__(self, name: str, limit: float = math.inf) -> None:
        self._name = name
        self._limit = limit
        self._jobs = queue.SimpleQueue[Job | None]()
        self._lock = threading.Lock()
        self._threads: list[threading.Thread] = []
        self._spare = 0  # idle threads, less queued jobs

    @holds_lock
    def spawn(self, job: Job) -> None:
        """Queue a job, and start a thread if none is idle."""
        with self._lock:
            self._spare -= 1  # first, so that Ctrl-C can only make a thread too many
            self._jobs.put(job)
            if self._spare < 0 and len(self._threads) < self._limit:
                self._start_thread()

    @holds_lock
    def stop(self) -> list[threading.Thread]:
        """Let each thread end once the jobs have run out, and return the threads."""
        with self._lock:
            self._jobs.put(None)
            return list(self._threads)

    def _start_thread(self) -> None:
        thread = threading.Thread(target=self._serve, name=self._name, daemon=True)
        try:
            thread.start()
        except RuntimeError:  # the system allows no more, so the job waits for one that exists
            if not self._threads:
                raise
        else:
            self._threads.append(thread)
            self._spare += 1

    def _serve(self) -> None:
        host_pools.limit_this_thread()
        job: Job | None
        while (job := self._jobs.get()) is not None:
            try:
                while job is not None:
                    job = job()
            except BaseException:  # the thread is still counted on, so it has to live
                log.exception("A job failed on one of Evo's threads")
                job = None
            with self._lock:
                self._spare += 1
        self._jobs.put(None)  # for the next thread


def join(threads: list[threading.Thread], timeout: float) -> None:
    """Wait for threads that are about to end, but not for ever on one that is stuck."""
    deadline = time.monotonic() + timeout
    for thread in threads:
        if thread is not threading.current_thread():
            thread.join(max(0, deadline - time.monotonic()))
