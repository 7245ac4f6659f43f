"""One thread a core, shared by all engines, for frames that go through every stage on one thread.

A thread goes from one frame straight to the next, whoever's it is. With threads for each engine,
every frame would wake one, and a core would stand idle until the system had placed it.

Owners take turns. A thread that is long over one task stops counting, and no owner has more tasks
running than there are cores, so one engine's stalled file holds up no other engine.
"""

import math
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from time import perf_counter

from evo.scheduling.workers import Workers

_PATIENCE = 0.2  # seconds


@dataclass(eq=False, slots=True)
class _Hand:
    since: float
    owner: object = None  # of the task that it is on


class Crew:
    def __init__(self, size: int, workers: Workers, ask_for_tick: Callable[[], None]) -> None:
        self.size = size
        self._workers = workers
        self._ask_for_tick = ask_for_tick
        self._lock = threading.Lock()
        self._backlogs: dict[object, deque[Callable[[], None]]] = {}  # the longest unserved first
        self._hands: set[_Hand] = set()
        self._overdue: set[_Hand] = set()
        self._ticking = False

    def add(self, owner: object, task: Callable[[], None]) -> None:
        """In this order, Ctrl-C can only cause a thread or a tick too many."""
        with self._lock:
            if not self._ticking:
                self._ask_for_tick()
                self._ticking = True
            if owner in self._backlogs:
                self._backlogs[owner].append(task)
            else:
                self._backlogs[owner] = deque([task])
            if len(self._hands) < self.size:
                self._hire()

    def tick(self) -> float:
        """Replace the threads that are overdue, and return when to look again."""
        with self._lock:
            now = perf_counter()
            self._overdue |= {hand for hand in self._hands if now - hand.since > _PATIENCE}
            self._hands -= self._overdue
            while len(self._hands) < self.size and self._next_owner():
                self._hire()
            self._ticking = bool(self._backlogs or self._hands)
            return now + _PATIENCE if self._ticking else math.inf

    def _hire(self) -> None:
        hand = _Hand(perf_counter())
        self._workers.spawn(partial(self._work, hand))
        self._hands.add(hand)

    def _work(self, hand: _Hand) -> None:
        try:
            while task := self._take(hand):
                task()
        except BaseException:  # the worker logs it, and the hand goes on with another
            self._workers.spawn(partial(self._work, hand))
            raise

    def _take(self, hand: _Hand) -> Callable[[], None] | None:
        with self._lock:
            self._hands.discard(hand)
            self._overdue.discard(hand)
            if len(self._hands) >= self.size or not (owner := self._next_owner()):
                return None
            backlog = self._backlogs.pop(owner)
            task = backlog.popleft()
            if backlog:
                self._backlogs[owner] = backlog
            hand.since, hand.owner = perf_counter(), owner
            self._hands.add(hand)
            return task

    def _next_owner(self) -> object:
        running = [hand.owner for hand in (*self._hands, *self._overdue)]
        return next((each for each in self._backlogs if running.count(each) < self.size), None)
