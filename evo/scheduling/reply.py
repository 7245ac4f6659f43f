"""How a request that runs on workers is cancelled, and how its caller learns the outcome.

Starting, cancelling and publishing race through `dict.setdefault`, which is atomic. So the
scheduler never waits for a future's lock, which a caller's thread may hold.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from operator import attrgetter
from typing import Any


class Reply:
    """Takes one request's outcome. It can be cancelled until a device starts the request."""

    def __init__(self, on_cancel: Callable[[], None]) -> None:
        self._on_cancel = on_cancel
        self._winners: dict[str, object] = {}  # of each race, by its name

    @property
    def cancel_requested(self) -> bool:
        return self._winners.get("decision") == "cancelled"

    @property
    def has_started(self) -> bool:
        return self._winners.get("decision") == "started"

    def start(self) -> bool:
        """Make it too late to cancel. Return False if it has been cancelled already."""
        return self._winners.setdefault("decision", "started") == "started"

    def cancel(self) -> bool:
        """Cancel the request. Return False if it is too late."""
        if self._winners.setdefault("decision", "cancelled") != "cancelled":
            return False
        self._on_cancel()
        return True

    def publish(self, outcome: object, cancel: bool) -> None:
        """Deliver a result or an exception, only once. With `cancel`, first try to cancel."""
        token = object()
        if self._winners.setdefault("publisher", token) is token:
            if cancel:
                self._winners.setdefault("decision", "cancelled")
            self._deliver(outcome)

    def locked_by_this_thread(self) -> bool:
        """Whether `publish` would wait for a lock that this thread holds further up its stack."""
        return False

    def _deliver(self, outcome: object) -> None:
        raise NotImplementedError


class _Condition(threading.Condition):
    """A Condition that takes its lock in C. In Python, Ctrl-C could leave it held for good."""

    __enter__ = property(attrgetter("_lock.__enter__"))
    __exit__ = property(attrgetter("_lock.__exit__"))

    def held_by_this_thread(self) -> bool:
        return bool(self._is_owned())  # type: ignore[attr-defined]


class FutureReply(Reply, Future[Any]):
    """The future that `submit` returns."""

    _condition: _Condition

    def __init__(self, on_cancel: Callable[[], None]) -> None:
        Reply.__init__(self, on_cancel)
        Future.__init__(self)
        self._condition = _Condition()

    def running(self) -> bool:
        return self.has_started and not self.done()

    def cancel(self) -> bool:
        return Reply.cancel(self) and Future.cancel(self)

    def locked_by_this_thread(self) -> bool:
        return self._condition.held_by_this_thread()

    def _deliver(self, outcome: object) -> None:
        if not self.start():
            Future.cancel(self)
            self.set_running_or_notify_cancel()  # which wakes `concurrent.futures.wait`
        elif isinstance(outcome, BaseException):
            self.set_exception(outcome)
        else:
            self.set_result(outcome)
