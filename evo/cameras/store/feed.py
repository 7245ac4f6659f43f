"""The stored events as they come, which each listener and outlet reads at its own pace."""

import contextlib
import itertools
import secrets
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from evo.cameras.store.query import Query
from evo.cameras.store.reader import StoreReader, Summary
from evo.cameras.tracking.events import Event

_KEPT_IN_MEMORY = 1000
_AT_ONCE = 256


class Unread(NamedTuple):
    """Some events, and the `seq` after which to read on. Those that a user deleted leave gaps."""

    events: list[Event]
    end: int


class Feed:
    """Follows a store. No other lock is taken under its own.

    identity: random text that tells this store's numbers from another's.
    first_seq, last_seq: the last `seq` that had been given out when this run began, and now.
    """

    def __init__(self) -> None:
        self.store = StoreReader(None)
        self.identity = secrets.token_hex(4)  # which a new store takes
        self.first_seq = self.last_seq = 0
        self.is_closed = False
        self._latest = deque[Event](maxlen=_KEPT_IN_MEMORY)
        self._lock = threading.Lock()
        self._listeners: set[Callable[[], object]] = set()

    def begin_at(self, summary: Summary) -> None:
        """Go on from what a store already holds."""
        with self._lock:
            if (summary.identity, summary.last_seq) != (self.identity, self.last_seq):
                self.first_seq = self.last_seq = summary.last_seq
                self.identity = summary.identity
                self._latest.clear()
        self._wake_listeners()

    def publish(self, events: Sequence[Event]) -> None:
        """Announce events that have just been stored. It never waits for a listener."""
        if events:
            with self._lock:
                self._latest.extend(events)
                self.last_seq = events[-1].seq or 0
            self._wake_listeners()

    def close(self) -> None:
        """Tell the listeners that there will be no more events."""
        self.is_closed = True
        self._wake_listeners()

    def read(self, after: int) -> Unread:
        """Return the next events. It may wait for the disk, and raise StoreError."""
        last_seq = self.last_seq
        if unread := self.from_memory(after):
            return unread
        return _unread(self.store.events(Query(), after, _AT_ONCE), last_seq)

    def from_memory(self, after: int) -> Unread | None:
        """Do as `read` does if that needs no disk, or else return None."""
        with self._lock:
            start = len(self._latest) - max(self.last_seq - after, 0)
            if start < 0:
                return None
            return _unread(list(itertools.islice(self._latest, start, start + _AT_ONCE)), after)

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


def _unread(events: list[Event], end_if_none: int) -> Unread:
    return Unread(events, (events[-1].seq or 0) if events else end_if_none)
