"""The one thread that sleeps until something is due."""

import logging
import math
import queue
import threading
from collections.abc import Callable, Sequence
from time import perf_counter

from evo.scheduling.reentrancy import holds_lock

Callback = Callable[[], None]

_RETRY_DELAY_S = 0.2

log = logging.getLogger("evo")


class Watchdog:
    """Calls each of `ticks`, which returns when it next wants calling, and runs posted callbacks.

    Every timeout depends on this thread, so it logs any exception and goes on.
    """

    def __init__(self, ticks: Sequence[Callable[[], float]]) -> None:
        self._ticks = ticks
        self._inbox = queue.SimpleQueue[Callback | None]()
        self._stopped = False
        self.thread = threading.Thread(target=self._serve, name="evo-watchdog", daemon=True)
        self.thread.start()

    def post(self, callback: Callback) -> None:
        """Run a callback soon. It takes no lock, so a signal handler or a finaliser may call it."""
        if not self._stopped:
            self._inbox.put(callback)

    def wake(self) -> None:
        """Tick now."""
        self.post(lambda: None)

    def stop(self) -> None:
        self._stopped = True
        self._inbox.put(None)

    @holds_lock  # closing an engine needs this thread, so a finaliser here must not wait for that
    def _serve(self) -> None:
        while True:
            wait = max(0, min(map(_tick, self._ticks)) - perf_counter())
            try:
                callback = self._inbox.get(timeout=None if wait == math.inf else wait)
            except queue.Empty:
                continue
            if callback is None:
                return
            try:
                callback()
            except BaseException:
                log.exception("A callback failed on Evo's watchdog")
            del callback  # or it would keep its engine's memory until the next one


def _tick(tick: Callable[[], float]) -> float:
    try:
        return tick()
    except BaseException:
        log.exception("A check failed on Evo's watchdog")
        return perf_counter() + _RETRY_DELAY_S
