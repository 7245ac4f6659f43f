"""The requests that an engine has admitted and not yet finished.

There is no lock, so a signal handler or the garbage collector may close an engine. Instead, each
method makes its own change before it reads the other's: a request that races with `close` is either
refused, or seen by the check for an empty set.
"""

import threading
from collections.abc import Callable

from evo.errors import EngineClosedError
from evo.scheduling.bindings import Request
from evo.scheduling.watchdog import Watchdog


class Admission:
    """Tracks the requests in flight, and calls `on_drained` once it is both closed and empty.

    That call is made on the watchdog's thread, where Ctrl-C cannot cut it short.
    """

    def __init__(self, watchdog: Watchdog, on_drained: Callable[[], None]) -> None:
        self._watchdog = watchdog
        self._on_drained: Callable[[], None] | None = on_drained
        self.in_flight: set[Request] = set()
        self.closed = False
        self.drained = threading.Event()

    def admit(self, request: Request) -> None:
        """Accept a request, or raise EngineClosedError. Call `release` in either case."""
        self.in_flight.add(request)
        if self.closed:
            raise closed_error()

    def release(self, request: Request) -> None:
        """Forget a request. Doing so twice is harmless, so clean-up after Ctrl-C needs no test."""
        self.in_flight.discard(request)
        if self.closed:
            self._watchdog.post(self._check_drained)

    def close(self) -> None:
        """Refuse all later requests."""
        self.closed = True
        self._watchdog.post(self._check_drained)

    def _check_drained(self) -> None:
        if not self.in_flight and self._on_drained:
            on_drained, self._on_drained = self._on_drained, None  # which refers to the engine
            try:
                on_drained()
            finally:
                self.drained.set()


def closed_error() -> EngineClosedError:
    return EngineClosedError("The engine is closed; open a new one.")
