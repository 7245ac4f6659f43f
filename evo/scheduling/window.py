"""The bound on pending work, in frames and in bytes.

`submit` has one window, and so does each `map` and each event loop. No other lock is taken under a
window's own, which is re-entrant because the garbage collector may end a map on any thread.
"""

import asyncio
import contextlib
import queue
import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Protocol

from evo.scheduling.reentrancy import holds_lock
from evo.scheduling.reply import Reply

MAX_PENDING_BYTES = 256 * 2**20


class Occupant(Protocol):
    """A request, as far as a room needs to know it."""

    reply: Reply | None


class Room:
    """Gives requests room in the order that they asked for it.

    There is always room for `min_frames`, however large, so that no stream has to stand idle.
    """

    def __init__(self, max_frames: int, min_frames: int) -> None:
        self._max_frames = max_frames
        self._min_frames = min(min_frames, max_frames)
        self._lock = threading.RLock()
        self._sizes: dict[Occupant, int] = {}
        self._bytes = 0
        self._waiters = OrderedDict[Occupant, tuple[Callable[[], object], int | None]]()
        self._unbounded = False
        self._expected_size = MAX_PENDING_BYTES // 4  # of a request whose size is not known yet

    @holds_lock
    def reserve(
        self,
        request: Occupant,
        on_room: Callable[[], object] | None = None,
        size: int | None = None,
    ) -> bool:
        """Take room if there is some. If not, return False, and call `on_room` once it is taken."""
        with self._lock:
            if not self._waiters and self._has_room(size):
                self._add(request, size)
                return True
            if on_room:
                self._waiters[request] = on_room, size
            return False

    @holds_lock
    def release(self, request: Occupant) -> None:
        """Give back a request's room, or its place among the waiters. Twice is harmless."""
        with self._lock:
            self._waiters.pop(request, None)
            self._bytes -= self._sizes.pop(request, 0)
            if not self._sizes:
                self._bytes = 0  # in case Ctrl-C has struck in the middle of a sum
            self._wake_waiters()

    def _has_room(self, size: int | None) -> bool:
        frames = len(self._sizes)
        if frames < self._min_frames or self._unbounded:
            return True
        wanted = size or self._expected_size
        return frames < self._max_frames and self._bytes + wanted <= MAX_PENDING_BYTES

    def _add(self, request: Occupant, size: int | None) -> None:
        self._sizes[request] = size or self._expected_size
        self._bytes += self._sizes[request]

    def _wake_waiters(self) -> None:
        while self._waiters:
            request, (on_room, size) = next(iter(self._waiters.items()))
            if not self._has_room(size):
                return
            on_room()  # first, so that Ctrl-C cannot leave a waiter with room but asleep
            self._add(request, size)
            self._waiters.pop(request, None)


class Window(Room):
    """The room for one caller's frames.

    It is given before a frame is read, so the frame is taken to be like the last one. A file may
    then turn out far larger, so before it is decoded, it takes its real size from `decoded` too.
    That is freed as each request finishes, and so never waits for a map's consumer.
    """

    def __init__(self, max_frames: int, min_frames: int) -> None:
        super().__init__(max_frames, min_frames)
        self.decoded = Room(max_frames, min_frames)

    def wait_for_room(self, request: Occupant) -> None:
        """Block until the request has room. If this is interrupted, call `release`."""
        wakeups = queue.SimpleQueue[None]()
        if self.reserve(request, lambda: wakeups.put(None)):
            return
        if self._oldest_waits_for_this_thread():
            self.release(request)
        else:
            wakeups.get()

    async def await_room(self, request: Occupant) -> None:
        """Do what `wait_for_room` does, without blocking the event loop."""
        if self.reserve(request):
            return
        loop, thread = asyncio.get_running_loop(), threading.get_ident()
        has_room = asyncio.Event()

        def wake() -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                if threading.get_ident() == thread:
                    has_room.set()
                else:
                    loop.call_soon_threadsafe(has_room.set)

        if not self.reserve(request, wake):
            await has_room.wait()

    @holds_lock
    def resize(self, request: Occupant, size: int) -> None:
        """Record how many bytes a request really holds."""
        if abs(size - self._sizes.get(request, size)) < MAX_PENDING_BYTES // 1000:
            return  # most frames are like the last, and need no lock
        with self._lock:
            if request in self._sizes:
                self._bytes += size - self._sizes[request]
                self._sizes[request] = self._expected_size = size
                self._wake_waiters()

    @holds_lock
    def remove_bound(self) -> None:
        """Remove the bound, so that waiters wake and find that the engine or the map has ended."""
        with self._lock:
            self._unbounded = True
            self._wake_waiters()

    @holds_lock
    def _oldest_waits_for_this_thread(self) -> bool:
        """Whether a signal handler has interrupted a method of the oldest request's future."""
        with self._lock:
            oldest = next(iter(self._sizes), None)
        return bool(oldest and oldest.reply and oldest.reply.locked_by_this_thread())
