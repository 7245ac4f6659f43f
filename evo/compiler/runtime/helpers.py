"""The threads that help a caller with its frame in latency mode. They sleep between frames."""

import contextlib
import queue
import threading
import weakref
from collections.abc import Callable

THREAD_NAME = "evo-kernels"

_Task = Callable[[], None]


class Helpers:
    """Serves one call at a time. The threads end when this object is dropped."""

    def __init__(self, count: int) -> None:
        self._inboxes: list[queue.SimpleQueue[_Task | None]] = []
        weakref.finalize(self, _dismiss, self._inboxes)
        # A call does the work of a helper that never comes, so having too few is only slower.
        with contextlib.suppress(RuntimeError):
            for _ in range(count):
                inbox = queue.SimpleQueue[_Task | None]()
                threading.Thread(target=_serve, args=[inbox], name=THREAD_NAME, daemon=True).start()
                self._inboxes.append(inbox)

    def start(self, tasks: list[_Task]) -> None:
        """Hand each helper a task, and return at once."""
        for inbox, task in zip(self._inboxes, tasks, strict=False):
            inbox.put(task)


def _serve(inbox: queue.SimpleQueue[_Task | None]) -> None:
    while task := inbox.get():
        task()
        del task  # it holds the frame's arrays


def _dismiss(inboxes: list[queue.SimpleQueue[_Task | None]]) -> None:
    for inbox in inboxes:
        inbox.put(None)
