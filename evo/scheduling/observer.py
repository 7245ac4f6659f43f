"""Several observers of one engine."""

import logging
from collections.abc import Callable, Sequence

from evo.scheduling.bindings import Attempt, DeviceBinding, Observer, Request

log = logging.getLogger("evo")


class ObserverGroup(Observer):
    """Passes each event to several observers. One that raises is logged, and harms no frame."""

    def __init__(self, observers: Sequence[Observer]) -> None:
        self._observers = observers

    def request_admitted(self, request: Request) -> None:
        self._tell(lambda observer: observer.request_admitted(request))

    def request_finished(self, request: Request) -> None:
        self._tell(lambda observer: observer.request_finished(request))

    def call_ended(self, attempt: Attempt, now: float) -> None:
        self._tell(lambda observer: observer.call_ended(attempt, now))

    def device_failed(self, binding: DeviceBinding) -> None:
        self._tell(lambda observer: observer.device_failed(binding))

    def _tell(self, event: Callable[[Observer], None]) -> None:
        for observer in self._observers:
            try:
                event(observer)
            except Exception:
                log.exception("An observer failed")
