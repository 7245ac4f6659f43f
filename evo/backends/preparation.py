"""Keeps one-off work inside a call, such as creating a session, out of the call's time.

A backend wraps the work in `with preparing():`. The scheduler stores the call's clock in a
thread-local, so neither the backend nor a wrapper around it has to pass anything along.
"""

import contextlib
import threading
from collections.abc import Iterator
from typing import Protocol


class Clock(Protocol):
    """The scheduler's timer for one call."""

    def pause(self) -> None: ...

    def resume(self) -> None: ...


class _ThisThread(threading.local):
    clock: Clock | None = None  # of the call that the thread is making


this_thread = _ThisThread()


@contextlib.contextmanager
def preparing() -> Iterator[None]:
    """Stop the clock of the call that this thread is making, if there is one.

    The time spent inside counts as queueing: not against `device_timeout`, nor as inference.
    Enter it before taking a lock that another thread may hold while it prepares. It can be nested.
    """
    clock = this_thread.clock
    if clock is None:
        yield
        return
    this_thread.clock = None
    try:
        clock.pause()
        yield
    finally:
        this_thread.clock = clock
        clock.resume()
