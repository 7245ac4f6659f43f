"""Delivers the stored events to one outlet: in order, at least once, and across restarts.

A receiver that keeps failing at an event may be broken, or may have a bug that only this event
meets. To tell which, it is offered a later event. If it takes that one, the earlier ones get a last
try each, and those that still fail are skipped.
"""

import contextlib
import logging
import random
import threading
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Protocol

from evo._util.text import redact_urls
from evo.cameras.outlets.mqtt_topics import CameraState
from evo.cameras.store.feed import Feed
from evo.cameras.store.recorder import Recorder
from evo.cameras.store.writer import DISK_ERRORS
from evo.cameras.tracking.events import Event

FIRST_WAIT_S = 0.5
LONGEST_WAIT_S = 60.0
FAILURES_BEFORE_LOOKING_AHEAD = 15  # which take about eight minutes
_STOP_TIMEOUT_S = 1.0  # a lookup or a connect cannot be cut short, but nothing is sent after it

log = logging.getLogger("evo")


class Refused(Exception):
    """The receiver will never take this event, though it may take the next."""


class Unavailable(Exception):
    """The receiver takes no event now. It may have asked to be left alone for some seconds."""

    def __init__(self, reason: str, seconds: float = 0.0) -> None:
        super().__init__(reason)
        self.seconds = seconds


class Failed(Unavailable):
    """The receiver got the event and failed, as it may do for this one alone or for all."""


class Outlet(Protocol):
    """A way to reach one receiver."""

    @property
    def problem(self) -> str | None:
        """Why the receiver cannot be reached, if that is known without sending."""

    def wants(self, event: Event) -> bool: ...

    def send(self, event: Event, message_id: str) -> None:
        """Return once the receiver has the event, or raise Refused or Unavailable."""

    def show(self, cameras: Mapping[str, CameraState], is_complete: bool) -> None:
        """Take the present state of some cameras or of all, if it is of use. It never waits."""

    def close(self) -> None:
        """End the `send` that is under way on another thread, and refuse any later one."""


class Delivery:
    """Takes one outlet through the store, on a thread of its own, so that it holds up no other.

    name: for logs and metrics. It holds nothing of the address.
    totals: how many events were `delivered` and `refused`, and how many tries `failed`.
    """

    def __init__(self, name: str, key: str, outlet: Outlet, feed: Feed, recorder: Recorder) -> None:
        """`key` names the outlet in the store. One that is new there begins with the next event."""
        self.name, self.outlet = name, outlet
        self.totals = Counter[str]()
        self._key, self._feed, self._recorder = key, feed, recorder
        self._start = feed.last_seq
        self._position = self._load_position()
        self._problem: str | None = None
        self._taken_early = 0  # the `seq` of the last event that was delivered out of turn
        self._changed = threading.Condition()
        self._is_stopped = False
        self._thread = threading.Thread(target=self._run, name="evo-outlet", daemon=True)
        self._thread.start()

    @property
    def problem(self) -> str | None:
        """Why events are not getting through, or None."""
        return self.outlet.problem or self._problem

    @property
    def backlog(self) -> int:
        """How many stored events it has yet to deal with."""
        return 0 if self._position is None else max(self._feed.last_seq - self._position, 0)

    def catch_up(self, timeout: float) -> None:
        """Wait until it has delivered all that is stored, unless it is failing."""
        with self._changed:
            self._changed.wait_for(lambda: self.problem or not self.backlog, timeout)

    def stop(self) -> None:
        """Stop at once. An event that was under way is sent again by the next Delivery."""
        self._is_stopped = True
        self._notify()
        self.outlet.close()
        self._thread.join(_STOP_TIMEOUT_S)

    def _run(self) -> None:
        with self._feed.listening(self._notify):
            while self._position is None and self._pause(FIRST_WAIT_S):
                self._position = self._load_position()
            while self._wait_for_backlog():
                try:
                    self._deliver_next()
                except Exception as error:  # such as a store that cannot be read for now
                    self._note_problem(redact_urls(str(error) or type(error).__name__))
                    self._pause(FIRST_WAIT_S)

    def _deliver_next(self) -> None:
        events, end = self._feed.read(self._position or 0)
        for event in filter(self.outlet.wants, events):
            if not self._deliver(event):
                return
            self._advance(event.seq or 0)  # before the next, so that a crash repeats only one
        self._advance(end)

    def _deliver(self, event: Event) -> bool:
        """Try until the receiver takes or refuses an event. Return False if stopped before that."""
        wait, failures, later = FIRST_WAIT_S, 0, self._events_after(event)
        while not self._is_stopped:
            try:
                if event.seq != self._taken_early:
                    self._send(event)
            except Unavailable as failure:
                if not self._is_stopped:
                    self.totals["failed"] += 1
                    self._note_problem(str(failure))
                failures = failures + 1 if isinstance(failure, Failed) else 0
                if failures >= FAILURES_BEFORE_LOOKING_AHEAD and self._send_early(next(later)):
                    continue
                self._pause(max(failure.seconds, wait * random.uniform(0.75, 1)))
                wait = min(2 * wait, LONGEST_WAIT_S)
                continue
            except Refused as refusal:
                self.totals["refused"] += 1
                log.warning("Event %s is skipped for %s: %s", event.seq, self.name, refusal)
            else:
                self.totals["delivered"] += 1
            if self._problem:
                self._problem = None
                log.info("Events reach %s again.", self.name)
            return True
        return False

    def _send(self, event: Event) -> None:
        try:
            self.outlet.send(event, f"evo_{self._feed.identity}_{event.seq}")
        except Failed as failure:
            if (event.seq or 0) < self._taken_early:
                raise Refused(f"{failure} It took event {self._taken_early}.") from None
            raise

    def _send_early(self, event: Event | None) -> bool:
        """Offer an event out of turn, and return whether it was taken."""
        with contextlib.suppress(Refused, Unavailable):
            if event:
                self._send(event)
                self._taken_early = event.seq or 0
                return True
        return False

    def _events_after(self, event: Event) -> Iterator[Event | None]:
        """Yield each later event that the outlet wants and then None, round and round."""
        while True:
            after = event.seq or 0
            while after < self._feed.last_seq:
                events, after = self._feed.read(after)
                yield from filter(self.outlet.wants, events)
            yield None

    def _load_position(self) -> int | None:
        with contextlib.suppress(*DISK_ERRORS):
            if writer := self._recorder.writer:
                return writer.position_of(self._key, max(self._start, self._feed.first_seq))
        return None

    def _advance(self, seq: int) -> None:
        if seq != self._position:
            with contextlib.suppress(*DISK_ERRORS):  # at worst, a restart repeats some events
                if writer := self._recorder.writer:
                    writer.save_position(self._key, seq)
            self._position = seq
            self._notify()

    def _note_problem(self, problem: str) -> None:
        if problem != self._problem:
            self._problem = problem
            log.warning("Events wait for %s: %s", self.name, problem)
            self._notify()

    def _wait_for_backlog(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._is_stopped or self.backlog)
        return not self._is_stopped

    def _pause(self, seconds: float) -> bool:
        """Wait, and return whether to go on."""
        with self._changed:
            return not self._changed.wait_for(lambda: self._is_stopped, seconds)

    def _notify(self) -> None:
        with self._changed:
            self._changed.notify_all()
