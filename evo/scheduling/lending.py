"""Lends one of the CPU's threads to a background compile, so that the two stay within the budget.

A budget of one thread has none to spare. There the compile and the frames take turns.
"""

import contextlib
import threading
from collections.abc import Iterator
from time import perf_counter
from typing import Protocol

from evo.scheduling.bindings import Device
from evo.scheduling.scheduler import Scheduler

_POLL_S, _SLOW_POLL_S = 0.002, 0.1
_MAX_TURN_S = 0.25  # the longest that a frame waits for the only thread


class Borrower(Protocol):
    """Work that another thread can suspend."""

    def pause(self) -> None: ...

    def resume(self) -> None: ...


@contextlib.contextmanager
def lending(scheduler: Scheduler, cpu: Device, borrower: Borrower) -> Iterator[None]:
    """While the block lasts, let the borrower run only on a thread that no frame is using."""
    is_done = threading.Event()

    def take_turns() -> None:
        while not is_done.is_set():
            try:
                scheduler.resize(cpu, lent=1)
                _take_turn(cpu, borrower, is_done)
            finally:
                scheduler.resize(cpu, lent=0)

    borrower.pause()
    thread = threading.Thread(target=take_turns, name="evo-lender", daemon=True)
    thread.start()
    try:
        yield
    finally:
        is_done.set()
        thread.join()


def _take_turn(cpu: Device, borrower: Borrower, is_done: threading.Event) -> None:
    """Wait for the lent thread. Keep it until a frame has no other, and as long as the wait was."""
    asked_at = perf_counter()
    while _threads_at_work(cpu) >= cpu.units:
        if is_done.wait(_POLL_S):
            return
    borrower.resume()
    is_done.wait(min(perf_counter() - asked_at, _MAX_TURN_S))
    while not is_done.wait(_SLOW_POLL_S if cpu.units > 1 else _POLL_S):
        if cpu.units == 1 and cpu.waiting:
            borrower.pause()
            return


def _threads_at_work(cpu: Device) -> int:
    """Count the threads of calls, except those that may be waiting for this very compile."""
    return sum(attempt.units for attempt in list(cpu.running) if attempt.paused_at is None)
