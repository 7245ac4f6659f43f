"""Binds frames to devices, and sees each to its end.

One lock guards the Board and everything in state.py. Whenever it is free:

- A job that has not ended is in one queue of its client, or has one attempt that is not abandoned.
- A job ends once, in `Board.end`.
- The attempts on a device hold no more units than it has, unless it has just shrunk.
- No queued job could start: every change is followed by `Board.advance`.

Neither a model nor a user's code ever runs under the lock.
"""

import queue
import threading
from collections.abc import Callable
from time import perf_counter
from typing import Any

from evo._util.tensors import Tensors
from evo.backends.preparation import this_thread
from evo.errors import FrameError
from evo.scheduling import recovery
from evo.scheduling.board import Board, cancellation
from evo.scheduling.crew import Crew
from evo.scheduling.state import Attempt, Client, Device, Job, Lane, Promise
from evo.scheduling.stats import DeviceStats
from evo.scheduling.watchdog import Watchdog
from evo.scheduling.workers import Task, Workers

# A call stops only between layers. A caller with a short timeout wants it kept to the second, so
# its thread stays free to return while a worker sits out the layer.
_PUNCTUAL_BELOW = 10.0


class _AttemptClock:
    """Lets a call suspend its deadline while it does one-off work."""

    def __init__(self, lock: threading.Lock, board: Board, attempt: Attempt) -> None:
        self._lock, self._board, self._attempt = lock, board, attempt

    def pause(self) -> None:
        with self._lock:
            self._attempt.paused = perf_counter()

    def resume(self) -> None:
        with self._lock:
            recovery.resume(self._board, self._attempt, perf_counter())


class Scheduler:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._board = Board(
            self._execute, lambda task: self.workers.spawn(task), lambda: self.watchdog.post()
        )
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
            self._board.clients.add(client)

    def remove(self, client: Client) -> None:
        """Forget a client whose frames have all ended, and let go of its models."""
        with self._lock:
            recovery.cancel(self._board, client, running=True)  # its probes
            client.closed = perf_counter()
            self._board.clients.discard(client)
            self._board.turns.pop(client, None)
            if all(other.devices != client.devices for other in self._board.clients):
                self._board.cursors.pop(client.devices, None)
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
            for client in self._board.clients:
                for lane in client.lanes:
                    lane.replan()
            self._board.advance()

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
                lent = self._board.enqueue(job, lending=client.timeout >= _PUNCTUAL_BELOW)
            if lent:
                self._execute(lent)
            if job in client.live:
                self._await(job)
        except BaseException as interrupt:  # Ctrl-C, at any point above
            with self._lock:
                recovery.withdraw(self._board, job, interrupt)
            raise
        return job

    def start(
        self,
        client: Client,
        feed: Tensors,
        promise: Promise[Any],
        then: Callable[[Job], None],
        brief: bool,
    ) -> None:
        """Queue a frame. When it has ended and freed its stream, a worker calls `then`.

        If that is `brief`, the CPU's worker calls it before its next frame, and wakes no other.
        """
        job = Job(client, feed, promise, then, brief)
        try:
            with self._lock:
                self._board.enqueue(job)
        except BaseException:  # Ctrl-C
            with self._lock:
                recovery.repair(self._board)
            raise

    def sweep(self, client: Client) -> None:
        """End the queued jobs whose promises have been cancelled."""
        with self._lock:
            self._board.end_queued(client, lambda job: cancellation() if job.cancelled else None)
            self._board.advance()

    def cancel(self, client: Client, running: bool) -> None:
        """End the client's queued jobs and any that come later; with `running`, the others too."""
        with self._lock:
            recovery.cancel(self._board, client, running)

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
            this_thread.clock = _AttemptClock(self._lock, self._board, attempt)
            outputs = attempt.call.run()
        except Exception as caught:
            error = caught
        finally:
            this_thread.clock = None
        now, then = perf_counter(), None
        with self._lock:
            self._board.release(attempt, now)
            if attempt.abandoned:
                pass
            elif error and not isinstance(error, FrameError):
                recovery.fail(self._board, attempt, str(error) or repr(error), now)
            else:
                job.outputs = outputs
                if job.brief and attempt.lane.runner.inline:
                    then, job.then = job.then, None
                self._board.answered(attempt, error, started + attempt.preparation, now)
            following = self._board.advance(keep_one=not attempt.borrowed)
        if then:
            then(job)
        return following

    def _tick(self) -> float:
        with self._lock:
            return recovery.check_deadlines(self._board)
