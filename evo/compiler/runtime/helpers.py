"""The threads that help callers with their frames in latency mode. They sleep between frames.

All programs share them, so there are only as many as have been needed at one time. A helper is
either in `_idle` or borrowed by one call, and list operations are atomic, so there is no lock.
"""

import contextlib
import os
import queue
import threading
from collections.abc import Callable, Iterator, Sequence


class _Helper:
    def __init__(self) -> None:
        self.inbox = queue.SimpleQueue[Callable[[], None] | None]()
        self.thread = threading.Thread(target=self._serve, name="evo-kernels", daemon=True)
        self.thread.start()

    def _serve(self) -> None:
        while job := self.inbox.get():
            job()
            del job  # it holds the frame's arrays


_idle: list[_Helper] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)


@contextlib.contextmanager
def helped_by(jobs: Sequence[Callable[[], None]]) -> Iterator[None]:
    """Start each job on a thread of its own, without waiting for any of them.

    A call does the work of a helper that never comes, so failing to start one is only slower.
    """
    borrowed = []
    try:
        with contextlib.suppress(RuntimeError):
            for job in jobs:
                borrowed.append(helper := _take_idle() or _Helper())
                helper.inbox.put(job)
        yield
    finally:
        _idle.extend(reversed(borrowed))  # so that each gets the same part of the next frame


def dismiss_idle() -> list[threading.Thread]:
    """End the helpers that no call has borrowed, and return their threads."""
    threads = []
    while helper := _take_idle():
        helper.inbox.put(None)
        threads.append(helper.thread)
    return threads


def _take_idle() -> _Helper | None:
    try:
        return _idle.pop()
    except IndexError:
        return None
