"""The lock for a provider that allows one run at a time in the whole process."""

import contextlib
import math
import threading
import time
from collections.abc import Iterator

from evo.backends.preparation import preparing

_RECHECK_S = 0.1


class RunLock:
    """A lock whose waiting counts as queueing, and not against `device_timeout`.

    That holds only while the run ahead is within its own timeout. Behind a run that has hung, the
    waiting is timed again, so that those frames can move to another device.
    """

    def __init__(self) -> None:
        self.for_loading = self._lock = threading.Lock()
        self._overdue_at = math.inf

    @contextlib.contextmanager
    def for_run(self, timeout: float) -> Iterator[None]:
        """Hold the lock for a run that should end within `timeout` seconds."""
        if not (self._lock.acquire(blocking=False) or self._acquire_untimed()):
            self._lock.acquire()
        try:
            self._overdue_at = time.monotonic() + timeout
            yield
        finally:
            self._overdue_at = math.inf
            self._lock.release()

    def _acquire_untimed(self) -> bool:
        """Wait with the call's clock stopped. Return False as soon as the holder is overdue."""
        with preparing():
            while time.monotonic() < self._overdue_at:
                if self._lock.acquire(timeout=_RECHECK_S):
                    return True
        return False
