"""Stores events on a thread of its own, so that a slow or failing disk stops no camera."""

import contextlib
import itertools
import logging
import math
import threading
import time
from collections import deque
from collections.abc import Iterable, Sequence
from pathlib import Path

from evo._util.text import counted
from evo.cameras.store.feed import Feed
from evo.cameras.store.reader import StoreError
from evo.cameras.store.schema import storable
from evo.cameras.store.writer import DISK_ERRORS, Entry, StoreWriter
from evo.cameras.tracking.events import Event

MAX_WAITING = 100_000
MAX_WAITING_SNAPSHOT_BYTES = 64 * 2**20
INTERVAL_S = 1.0  # between writes of open visits' sightings, and between tries on a failing disk
_AT_ONCE = 500
_EXPIRY_INTERVAL_S = 600.0

log = logging.getLogger("evo")


class Recorder:
    """Writes events to a store in order, and gives them to its feed only once they are there.

    writer: None until the store has been opened.
    problem: why the store cannot be written, or None while it can.
    lost: how many events found the queue full.
    keep_days: for how long snapshots are kept.
    """

    def __init__(self, path: Path, feed: Feed, keep_days: float) -> None:
        """Raises ConfigError if the file is no store or is taken, but not if the disk fails."""
        self.path, self.keep_days = path, keep_days
        self.writer: StoreWriter | None = None
        self.problem: str | None = None
        self.lost = 0
        self._feed = feed
        self._changed = threading.Condition()
        self._waiting = deque[Entry]()
        self._snapshot_bytes = 0
        self._sightings: dict[str, Sequence[Event]] = {}  # not yet written, by camera
        self._last_ids: dict[str, int] = {}
        self._id_offsets: dict[str, int] | None = None  # until the store's ids are known
        self._expired_at = -math.inf
        self._is_closing = False
        with contextlib.suppress(StoreError):  # a store that cannot be written may yet be read
            if summary := feed.store.summary():
                feed.begin_at(summary)
                self._last_ids, self._id_offsets = summary.last_ids, {}
        try:
            self._open()
        except (*DISK_ERRORS, StoreError) as error:
            self._note_problem(error)
        self._thread = threading.Thread(target=self._run, name="evo-store", daemon=True)
        self._thread.start()

    @property
    def waiting(self) -> int:
        """How many events are not yet stored."""
        return len(self._waiting)

    def last_id(self, camera: str) -> int:
        """Return the highest track id in a camera's events, of this run or any before."""
        return self._last_ids.get(storable(camera), 0)

    def add(self, camera: str, entries: Iterable[Entry], open_visits: Sequence[Event]) -> None:
        """Queue a camera's events, and note where its open visits stand. It never waits."""
        with self._changed:
            self._sightings[camera] = open_visits
            for entry in entries:
                self._last_ids[storable(camera)] = max(self.last_id(camera), entry.event.id)
                if len(self._waiting) >= MAX_WAITING:
                    self.lost += 1
                    continue
                if self._snapshot_bytes > MAX_WAITING_SNAPSHOT_BYTES:
                    entry = entry._replace(snapshot=None)
                self._snapshot_bytes += len(entry.snapshot or b"")
                self._waiting.append(entry)
                self._changed.notify()

    def finish(self) -> list[Event]:
        """Store what is waiting, and return the events for which that could not be done."""
        with self._changed:
            self._is_closing = True
            self._changed.notify()
        self._thread.join()
        if unstored := self.lost + self.waiting:
            log.error("%s could not be stored in %s.", counted(unstored, "event"), self.path)
        return [entry.event for entry in self._waiting]

    def close(self) -> None:
        """Let go of the store, after `finish`."""
        if self.writer:
            self.writer.close()

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(
                    lambda: self._is_closing or (self._waiting and not self.problem), INTERVAL_S
                )
                is_last_try = self._is_closing
            try:
                self._write()
            except Exception as error:  # whatever it is, it must be shown and tried again
                self._note_problem(error)
            else:
                if self.problem:
                    self.problem = None
                    log.info("The event store can be written again.")
            if is_last_try:
                return

    def _write(self) -> None:
        if self.writer and not self.path.exists():  # or all would go to a file that is deleted
            self.writer.close()
            self.writer = None
        writer = self.writer or self._open()
        self._write_waiting(writer)
        is_expiry_due = time.monotonic() - self._expired_at > _EXPIRY_INTERVAL_S
        while is_expiry_due and writer.delete_snapshots(time.time() - self.keep_days * 86400):
            self._write_waiting(writer)
            if self._is_closing:
                return
        if is_expiry_due:
            self._expired_at = time.monotonic()

    def _write_waiting(self, writer: StoreWriter) -> None:
        is_last_batch = False
        while not is_last_batch:
            with self._changed:
                entries = list(itertools.islice(self._waiting, _AT_ONCE))
                is_last_batch = len(entries) == len(self._waiting)
                # Sightings belong to the visits that are open after the last of the events.
                by_camera = dict(self._sightings) if is_last_batch else {}
            sightings = [Entry.of(leave) for leaves in by_camera.values() for leave in leaves]
            if not entries and not sightings:
                return
            stored = writer.add(map(self._renumber, entries), map(self._renumber, sightings))
            self._feed.publish(stored)
            with self._changed:
                for _ in entries:
                    self._snapshot_bytes -= len(self._waiting.popleft().snapshot or b"")
                for camera, leaves in by_camera.items():
                    if self._sightings[camera] is leaves:
                        del self._sightings[camera]

    def _open(self) -> StoreWriter:
        writer = StoreWriter(self.path, self._feed.identity, self._feed.last_seq)
        try:
            summary = self._feed.store.summary()
            assert summary
            leaves = writer.end_visits()
        except BaseException:
            writer.close()
            raise
        if self._id_offsets is None:
            self._id_offsets = summary.last_ids
        self._feed.begin_at(summary)
        self._feed.publish(leaves)
        if leaves:
            log.info("Ended %s that the last run left open.", counted(len(leaves), "visit"))
        self.writer = writer
        return writer

    def _renumber(self, entry: Entry) -> Entry:
        """Move an id past the store's, if those could not be read when the cameras started."""
        offset = (self._id_offsets or {}).get(storable(entry.event.source), 0)
        return entry._replace(event=entry.event._replace(id=entry.event.id + offset))

    def _note_problem(self, error: Exception) -> None:
        reason = str(getattr(error, "strerror", None) or error).rstrip(".")
        problem = f"Cannot write the event store {self.path}: {reason}."
        if problem != self.problem:
            self.problem = problem
            log.error(
                "%s Events wait in memory, and nobody is told of them. Mend the disk, or choose "
                "another place with `store` in the config's [events] or with EVO_STATE_DIR.",
                problem,
            )
