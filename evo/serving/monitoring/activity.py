"""What the engine of one name has been doing, across reloads, for the page."""

import threading
import time
from collections import Counter
from typing import NamedTuple

from evo._util.text import redact_urls
from evo.errors import EvoError
from evo.serving.monitoring.rates import Rates

_MAX_CAUSE_LENGTH = 500


class Trouble(NamedTuple):
    """How often something has gone wrong, and the last one's cause and Unix time."""

    count: int  # type: ignore[assignment]
    cause: str
    at: float


class Activity:
    """Any thread may add to it. No other lock is taken under its own.

    since: the Unix time from which it counts.
    troubles: for `failed` frames and for `refused` requests, once there has been one.
    """

    def __init__(self) -> None:
        self.since = time.time()
        self.rates = Rates()
        self.troubles: dict[str, Trouble] = {}
        self.device_frames, self.device_errors = Counter[str](), Counter[str]()
        self._device_rates: dict[str, Rates] = {}
        self._lock = threading.Lock()

    def device_rates(self, device: str) -> Rates:
        with self._lock:
            return self._device_rates.setdefault(device, Rates())

    def note(self, kind: str, cause: str) -> None:
        """Count a frame that `failed`, or a request that was `refused`."""
        with self._lock:
            count = self.troubles[kind].count + 1 if kind in self.troubles else 1
            trouble = Trouble(count, cause[:_MAX_CAUSE_LENGTH], time.time())
            self.troubles = self.troubles | {kind: trouble}


def cause_of(error: BaseException) -> str:
    """Return an error's message without any password, after its class unless that is Evo's own."""
    kind = "" if isinstance(error, EvoError) else f"{type(error).__name__}: "
    return redact_urls(f"{kind}{error}")
