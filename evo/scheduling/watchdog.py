"""One thread that sleeps until something is due."""

import logging
import math
import queue
import threading
from collections.abc import Callable
from time import perf_counter

Chore = Callable[[], None]

log = logging.getLogger("evo")


class Watchdog:
    """Calls `tick`, which returns when it next wants calling, and runs chores in between."""

    def __init__(self, tick: Callable[[], float]) -> None:
        self._tick = tick
        self._inbox = queue.SimpleQueue[Chore | None]()
        self.thread = threading.Thread(target=self._serve, name="evo-watchdog", daemon=True)
        self.thread.start()

    def post(self, chore: Chore = lambda: None) -> None:
        """Run `chore`, then tick. Takes no lock, so even the garbage collector may call it."""
        self._inbox.put(chore)

    def stop(self) -> None:
        self._inbox.put(None)

    def _serve(self) -> None:
        while True:
            wait = max(0, self._tick() - perf_counter())
            try:
                chore = self._inbox.get(timeout=None if wait == math.inf else wait)
            except queue.Empty:
                continue
            if chore is None:
                return
            try:
                chore()
            except Exception:  # every timeout depends on this thread
                log.exception("A chore failed on Evo's watchdog")
            del chore
