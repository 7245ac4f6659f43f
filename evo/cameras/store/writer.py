"""Writes to a store. A write is on the disk when it returns, or else raises and changes nothing."""

import contextlib
import json
import sqlite3
import threading
import time
from collections.abc import Iterable, Iterator
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

import filelock

from evo.cameras.event_json import attributes_json
from evo.cameras.store.schema import SELECT_EVENTS, TABLES, event_of, has_tables, storable
from evo.cameras.tracking.events import Event
from evo.errors import ConfigError

DISK_ERRORS = sqlite3.Error, OSError
_PRIVATE = 0o600
_BUSY_TIMEOUT_S = 1.0  # for a user's own SQL to end; the write is then tried again later
_SNAPSHOTS_AT_ONCE = 100  # that are deleted, so that new events do not wait


class Entry(NamedTuple):
    """An event on its way into the store. `at` is its Unix time in milliseconds."""

    event: Event
    at: int
    snapshot: bytes | None = None

    @classmethod
    def of(cls, event: Event, snapshot: bytes | None = None) -> "Entry":
        """Return an event at its own time or, if it comes from a video file, at the present."""
        seconds = datetime.fromisoformat(event.utc).timestamp() if event.utc else time.time()
        return cls(event, max(round(seconds * 1000), 0), snapshot)


class StoreWriter:
    """The one writer of a store, which any thread may call."""

    def __init__(self, path: Path, identity: str, last_seq: int = 0) -> None:
        """Open a store, or create one that has this identity and numbers on from `last_seq`.

        Raises ConfigError if the file is something else or is taken, and one of DISK_ERRORS if it
        cannot be written now.
        """
        self.path = path
        self._lock = threading.Lock()
        with contextlib.ExitStack() as stack:
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            stack.callback(_claim(path).release)
            # Only if it is new: closing any descriptor of a file ends this process's locks on it.
            with contextlib.suppress(FileExistsError):
                path.resolve().touch(_PRIVATE, exist_ok=False)  # its journals get the same mode
            self._database = sqlite3.connect(
                path, _BUSY_TIMEOUT_S, isolation_level=None, check_same_thread=False
            )
            stack.callback(self._database.close)
            self._prepare(identity, last_seq)
            self._resources = stack.pop_all()

    def close(self) -> None:
        with self._lock:
            # A store that is left in WAL mode cannot be read from a read-only disk.
            with contextlib.suppress(sqlite3.Error):
                self._database.execute("PRAGMA journal_mode = DELETE")
            self._resources.close()

    def add(self, entries: Iterable[Entry], sightings: Iterable[Entry] = ()) -> list[Event]:
        """Store events, and return them as they will be read, with their `seq`.

        `sightings` have the `leave` that each open visit would give if it ended now.
        """
        with self._transaction():
            events = [self._insert(entry) for entry in entries]
            self._database.executemany(
                "UPDATE visits SET at = ?4, leave = ?5 WHERE camera = ?1 AND name = ?2 AND id = ?3",
                map(_visit_row, sightings),
            )
        return events

    def end_visits(self) -> list[Event]:
        """Store a `leave` at the last sighting of each visit that an earlier run left open."""
        with self._transaction():
            visits = self._database.execute("SELECT leave, at FROM visits ORDER BY at").fetchall()
            return [self._insert(Entry(Event(**json.loads(leave)), at)) for leave, at in visits]

    def position_of(self, outlet: str, if_new: int) -> int:
        """Return the `seq` of the last event that an outlet has dealt with."""
        with self._transaction():
            self._database.execute("INSERT OR IGNORE INTO outlets VALUES (?, ?)", (outlet, if_new))
            rows = self._database.execute("SELECT seq FROM outlets WHERE outlet = ?", [outlet])
            return int(rows.fetchone()[0])

    def save_position(self, outlet: str, seq: int) -> None:
        with self._transaction():
            self._database.execute("REPLACE INTO outlets VALUES (?, ?)", (outlet, seq))

    def delete_snapshots(self, before: float) -> bool:
        """Delete some snapshots from before a Unix time, and return whether there were any."""
        with self._transaction():
            deleted = self._database.execute(
                "DELETE FROM snapshots WHERE seq IN "
                "(SELECT seq FROM snapshots WHERE at < ? LIMIT ?)",
                (before * 1000, _SNAPSHOTS_AT_ONCE),
            )
            return deleted.rowcount > 0

    def _prepare(self, identity: str, last_seq: int) -> None:
        is_new = not has_tables(self._database, self.path)
        self._database.executescript(
            "PRAGMA journal_mode = WAL;"  # readers and the writer do not wait for each other
            "PRAGMA synchronous = FULL;"  # or a power cut could take back a seq that was given out
            "PRAGMA secure_delete = ON;"  # a deleted snapshot is overwritten
            "PRAGMA journal_size_limit = 16000000;"
        )
        if is_new:
            self.path.chmod(_PRIVATE)
            with self._database:
                self._database.executescript(f"BEGIN IMMEDIATE; {TABLES}")
                self._database.execute("INSERT INTO store VALUES (?)", [identity])
                self._database.execute(
                    "INSERT INTO sqlite_sequence VALUES ('events', ?)", [last_seq]
                )

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[None]:
        with self._lock, self._database:
            self._database.execute("BEGIN IMMEDIATE")
            yield

    def _insert(self, entry: Entry) -> Event:
        event, execute = entry.event, self._database.execute
        camera, name = storable(event.source), storable(event.name)
        execute(
            "INSERT INTO series VALUES (NULL, ?1, ?2, ?3, ?4) "
            "ON CONFLICT (camera, name, kind) DO UPDATE SET last_id = max(last_id, ?4)",
            (camera, name, event.kind, event.id),
        )
        details = json.dumps(event.box), event.score, attributes_json(event)
        values = entry.at, event.time, event.id, storable(event.label), event.seconds, event.utc
        seq = execute(
            "INSERT INTO events SELECT NULL, series, ?, ?, ?, ?, ?, ?, ?, ?, ? FROM series "
            "WHERE camera = ? AND name = ? AND kind = ?",
            (*values, *details, camera, name, event.kind),
        ).lastrowid
        if entry.snapshot:
            execute("INSERT INTO snapshots VALUES (?, ?, ?)", (seq, entry.at, entry.snapshot))
        if event.kind == "enter":
            leave = Entry(event._replace(kind="leave", seconds=0.0), entry.at)
            execute("REPLACE INTO visits VALUES (?, ?, ?, ?, ?)", _visit_row(leave))
        elif event.kind == "leave":
            visit = camera, name, event.id
            execute("DELETE FROM visits WHERE camera = ? AND name = ? AND id = ?", visit)
        return event_of(execute(f"{SELECT_EVENTS} WHERE seq = ?", [seq]).fetchone())


def _visit_row(leave: Entry) -> tuple[str, str, int, int, str]:
    event = leave.event
    fields = json.dumps(event._asdict() | {"attributes": json.loads(attributes_json(event))})
    return storable(event.source), storable(event.name), event.id, leave.at, fields


def _claim(path: Path) -> filelock.BaseFileLock:
    """Take the lock that makes this process a store's only writer. The system frees it at exit."""
    lock = filelock.FileLock(f"{path.resolve()}.lock", mode=_PRIVATE, thread_local=False)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise ConfigError(
            f"Another Evo is writing to the event store {path}. Stop it, or give this one a store "
            "of its own, with `store` in the config's [events] or with EVO_STATE_DIR."
        ) from None
    return lock
