"""The frames that an engine has accepted and not yet ended.

They are kept as tickets, not as a count: settling twice is then harmless, so clean-up after
Ctrl-C can be unconditional. Once the ledger is both closed and empty, `on_drained` is called once,
without the lock, on the one thread that `post` leads to, where Ctrl-C cannot cut it short.
"""

import threading
from collections import Counter
from collections.abc import Callable

from evo.errors import EngineClosedError
from evo.scheduling.watchdog import Chore


class Ledger:
    def __init__(self, limit: int, post: Callable[[Chore], None], on_drained: Chore) -> None:
        self._post = post
        self._limit = limit
        self._on_drained: Chore | None = on_drained
        self._lock = threading.Lock()
        self._room = threading.Condition(self._lock)
        self._pending: dict[object, str | None] = {}
        self._limited: set[object] = set()
        self._endings = Counter[str | None]()
        self.closed = False
        self.drained = threading.Event()

    def accept(self, ticket: object, limited: bool = False) -> None:
        """Take a frame on. A limited one first waits until fewer than the limit are pending."""
        with self._lock:
            while limited and len(self._limited) >= self._limit and not self.closed:
                self._room.wait()
            self.check_open()
            self._pending[ticket] = None
            if limited:
                self._limited.add(ticket)

    def check_open(self) -> None:
        if self.closed:
            raise EngineClosedError("The engine is closed; open a new one.")

    def count(self, ticket: object, ending: str) -> None:
        """Record an ending before it is published, so that stats never lag behind a result."""
        with self._lock:
            if ticket in self._pending:
                self._pending[ticket] = ending

    def settle(self, ticket: object, ending: str = "cancelled") -> None:
        with self._lock:
            if ticket in self._pending:
                self._endings[self._pending.pop(ticket) or ending] += 1
            if ticket in self._limited:
                self._limited.discard(ticket)
                self._room.notify()
            if self.closed and not self._pending:
                self._post(self._drain)

    def close(self) -> None:
        with self._lock:
            self.closed = True
            self._room.notify_all()
            if self._on_drained:
                self._post(self._drain)

    def totals(self) -> tuple[int, int, int, int]:
        """Completed, failed, cancelled and pending."""
        with self._lock:
            endings = self._endings + Counter(self._pending.values())
        return endings["completed"], endings["failed"], endings["cancelled"], endings[None]

    def _drain(self) -> None:
        with self._lock:
            if self._pending or not self._on_drained:
                return
            on_drained, self._on_drained = self._on_drained, None
        try:
            on_drained()
        finally:
            self.drained.set()
