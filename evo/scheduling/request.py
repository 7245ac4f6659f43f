"""A request: one frame, from its admission to its result, its error or its cancellation."""

import queue
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from operator import attrgetter
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Literal

from evo._util.tensors import Tensors

if TYPE_CHECKING:
    from evo.scheduling.bindings import DeviceBinding, EngineQueue
    from evo.scheduling.window import Window

Status = Literal["completed", "failed", "cancelled"]


class Request:
    """One frame. One thread owns it at a time, and the scheduler's lock does while it is queued."""

    # Set by the executor.
    future: "RequestFuture | None" = None  # None on the caller's thread
    window: "Window | None" = None  # the bound that it counts against
    index: int | None = None  # within its map
    input: Any = None  # as far as preprocessing has got with it
    received_at = 0.0
    preprocess_seconds = 0.0
    admitted = False
    status: Status | None = None  # once it has finished

    # How the scheduler says that it has ended: by waking a caller, or by a call on a worker.
    waiter: "queue.SimpleQueue[None] | None" = None
    on_end: Callable[["Request"], None] | None = None
    ends_inline = False  # whether the CPU's worker calls `on_end` itself, before its next frame

    # Set by the scheduler. When it has ended, there are `outputs` or an `error`.
    feed: Tensors
    pinned: "DeviceBinding | None" = None  # the only device that may run it next
    is_probe = False
    failures: Mapping["DeviceBinding", str] = MappingProxyType({})
    queued_at = 0.0
    outputs: Tensors | None = None
    error: BaseException | None = None
    answered_by: "DeviceBinding | None" = None
    inference_seconds = 0.0
    modelled_seconds: float | None = None

    def __init__(self, engine: "EngineQueue") -> None:
        self.engine = engine

    @property
    def cancelled(self) -> bool:
        """Whether its future was cancelled before a device started it."""
        return self.future is not None and self.future.cancel_requested

    def may_use(self, binding: "DeviceBinding") -> bool:
        if self.is_probe:
            return binding is self.pinned
        usable = not binding.set_aside and binding not in self.failures
        return usable and self.pinned in (None, binding)

    def record_failure(self, binding: "DeviceBinding", reason: str) -> None:
        self.failures = {**self.failures, binding: reason}

    def call_on_end(self) -> None:
        """Call `on_end`, only once however often this is asked."""
        on_end, self.on_end = self.on_end, None
        if on_end:
            on_end(self)


class _Condition(threading.Condition):
    """A Condition that takes its lock in C. In Python, Ctrl-C could leave it held for good."""

    __enter__ = property(attrgetter("_lock.__enter__"))
    __exit__ = property(attrgetter("_lock.__exit__"))

    def held_by_this_thread(self) -> bool:
        return bool(self._is_owned())  # type: ignore[attr-defined]


class RequestFuture(Future[Any]):
    """A future that can be cancelled until a device starts its request.

    Starting and cancelling race through `dict.setdefault`, which is atomic. So the scheduler never
    waits for this future's lock, which a caller's thread may hold.
    """

    _condition: _Condition

    def __init__(self, on_cancel: Callable[[], None]) -> None:
        super().__init__()
        self._condition = _Condition()
        self._on_cancel = on_cancel
        self._first: dict[str, object] = {}

    @property
    def cancel_requested(self) -> bool:
        return self._first.get("fate") == "cancelled"

    def start(self) -> bool:
        """Make it too late to cancel. Return False if it has been cancelled already."""
        return self._first.setdefault("fate", "started") == "started"

    def running(self) -> bool:
        return self._first.get("fate") == "started" and not self.done()

    def cancel(self) -> bool:
        if self._first.setdefault("fate", "cancelled") != "cancelled":
            return False
        self._on_cancel()
        return super().cancel()

    def publish(self, outcome: object, cancel: bool) -> None:
        """Set the result or the exception, or cancel if that is still possible. Only once."""
        token = object()
        if self._first.setdefault("publisher", token) is not token:
            return
        if cancel:
            self._first.setdefault("fate", "cancelled")
        if not self.start():
            super().cancel()
            self.set_running_or_notify_cancel()  # which wakes `concurrent.futures.wait`
        elif isinstance(outcome, BaseException):
            self.set_exception(outcome)
        else:
            self.set_result(outcome)

    def locked_by_this_thread(self) -> bool:
        """Whether a signal handler has interrupted one of this future's methods."""
        return self._condition.held_by_this_thread()
