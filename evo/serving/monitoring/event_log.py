"""The cameras' latest events, which each listener reads at its own pace."""

import contextlib
import itertools
import secrets
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from evo.cameras.tracking.events import Event

KEPT_EVENTS = 10_000


class Unread(NamedTuple):
    """What follows a listener's position: events that are no longer kept, and then the others."""

    missed: int
    events: list[Event]
    is_last: bool  # whether no more will ever come


class EventLog:
    """Numbers events from 1, and keeps the latest. No other lock is taken under its own.

    run: random text that tells this process's numbers from those before a restart.
    count: how many events there have been.
    """

    def __init__(self, kept: int = KEPT_EVENTS) -> None:
        self.run = secrets.token_hex(4)
        self.count = 0
        self._events = deque[Event](maxlen=kept)
        self._lock = threading.Lock()
        self._listeners: set[Callable[[], object]] = set()
        self._is_closed = False

    def publish(self, events: Iterable[Event]) -> None:
        """Add events. It never waits for a listener."""
        with self._lock:
            for event in events:
                self._events.append(event)
                self.count += 1
        self._wake_listeners()

    def close(self) -> None:
        """Tell the listeners that there will be no more events."""
        self._is_closed = True
        self._wake_listeners()

    def recent(self, limit: int = 50) -> list[tuple[int, Event]]:
        """Return the latest events with their numbers, newest first."""
        with self._lock:
            return list(
                zip(range(self.count, self.count - limit, -1), reversed(self._events), strict=False)
            )

    def read(self, position: int, limit: int = 256) -> Unread:
        """Return at most `limit` of the events whose numbers are above `position`."""
        with self._lock:
            forgotten = self.count - len(self._events)
            start = max(position - forgotten, 0)
            events = list(itertools.islice(self._events, start, start + limit))
            is_last = self._is_closed and start + limit >= len(self._events)
            return Unread(max(forgotten - position, 0), events, is_last)

    @contextlib.contextmanager
    def listening(self, wake: Callable[[], object]) -> Iterator[None]:
        """Call `wake`, from any thread, whenever there is news. It must not block."""
        self._listeners.add(wake)
        try:
            yield
        finally:
            self._listeners.discard(wake)

    def _wake_listeners(self) -> None:
        for wake in self._listeners.copy():
            wake()
