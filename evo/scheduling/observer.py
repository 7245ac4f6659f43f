"""The one hook through which statistics and traces learn what an engine does."""

import logging
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from evo.scheduling.bindings import Attempt, DeviceBinding
    from evo.scheduling.request import Request

log = logging.getLogger("evo")


class Observer:
    """Override the events of interest. They come from any thread, so be quick and never block."""

    def request_admitted(self, request: "Request") -> None:
        """The engine has accepted a frame."""

    def request_finished(self, request: "Request") -> None:
        """The request has its `status`, and its caller is about to be told."""

    def call_ended(self, attempt: "Attempt", now: float) -> None:
        """A call has given its stream back. The scheduler's lock is held."""

    def device_failed(self, binding: "DeviceBinding") -> None:
        """A device has failed or timed out. The scheduler's lock is held."""


class ObserverGroup(Observer):
    """Passes each event to several observers. One that raises is logged, and harms no frame."""

    def __init__(self, observers: Sequence[Observer]) -> None:
        self._observers = observers

    def request_admitted(self, request: "Request") -> None:
        self._tell(lambda observer: observer.request_admitted(request))

    def request_finished(self, request: "Request") -> None:
        self._tell(lambda observer: observer.request_finished(request))

    def call_ended(self, attempt: "Attempt", now: float) -> None:
        self._tell(lambda observer: observer.call_ended(attempt, now))

    def device_failed(self, binding: "DeviceBinding") -> None:
        self._tell(lambda observer: observer.device_failed(binding))

    def _tell(self, event: Callable[[Observer], None]) -> None:
        for observer in self._observers:
            try:
                event(observer)
            except Exception:
                log.exception("An observer failed")
