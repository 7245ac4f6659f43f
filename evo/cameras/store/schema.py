"""The store's tables, and an event as a row of them.

Files of every earlier version must open, so a change to the tables needs a new VERSION and a step
that upgrades the last. Triggers keep the summaries right, even when a user deletes events by SQL.
"""

import json
import sqlite3
from pathlib import Path
from typing import Any

from evo.cameras.tracking.events import Event
from evo.errors import ConfigError

VERSION = 1
APPLICATION_ID = int.from_bytes(b"EvoE")
# Every time zone is a whole number of quarters of an hour from UTC, so its hours and days are too.
QUARTER_MS = 15 * 60 * 1000

TABLES = f"""
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {VERSION};

-- One row: random text that tells this store's numbers from another's.
CREATE TABLE store (identity TEXT NOT NULL);

-- What can be counted: one kind of event at one zone or line. last_id is its highest track id.
CREATE TABLE series (
    series INTEGER PRIMARY KEY,
    camera TEXT NOT NULL,
    name TEXT NOT NULL,
    kind TEXT NOT NULL,
    last_id INTEGER NOT NULL,
    UNIQUE (camera, name, kind)
);

-- `at` is Unix time in milliseconds: `utc` or, for a video file, when the event was found.
-- box and attributes are JSON.
CREATE TABLE events (
    seq INTEGER PRIMARY KEY AUTOINCREMENT,
    series INTEGER NOT NULL REFERENCES series,
    at INTEGER NOT NULL,
    time REAL NOT NULL,
    id INTEGER NOT NULL,
    label TEXT NOT NULL,
    seconds REAL,
    utc TEXT,
    box TEXT NOT NULL,
    score REAL,
    attributes TEXT NOT NULL
);
CREATE INDEX events_by_series ON events (series);

-- Where each quarter of an hour lies among the events, which are only roughly in order of time.
CREATE TABLE quarters (
    quarter INTEGER PRIMARY KEY,
    first_seq INTEGER NOT NULL,
    last_seq INTEGER NOT NULL
);

CREATE TABLE counts (
    series INTEGER NOT NULL,
    quarter INTEGER NOT NULL,
    count INTEGER NOT NULL,
    PRIMARY KEY (series, quarter)
) WITHOUT ROWID;

CREATE TABLE snapshots (seq INTEGER PRIMARY KEY, at INTEGER NOT NULL, jpeg BLOB NOT NULL);
CREATE INDEX snapshots_by_time ON snapshots (at);

-- Each visit that has not ended, with the JSON of the `leave` that its last sighting would give.
CREATE TABLE visits (
    camera TEXT NOT NULL,
    name TEXT NOT NULL,
    id INTEGER NOT NULL,
    at INTEGER NOT NULL,
    leave TEXT NOT NULL,
    PRIMARY KEY (camera, name, id)
) WITHOUT ROWID;

-- The last event that each webhook or broker has dealt with. `outlet` is a hash of its address.
CREATE TABLE outlets (outlet TEXT PRIMARY KEY, seq INTEGER NOT NULL) WITHOUT ROWID;

CREATE TRIGGER event_added AFTER INSERT ON events BEGIN
    INSERT INTO counts VALUES (new.series, new.at / {QUARTER_MS}, 1)
        ON CONFLICT (series, quarter) DO UPDATE SET count = count + 1;
    INSERT INTO quarters VALUES (new.at / {QUARTER_MS}, new.seq, new.seq)
        ON CONFLICT (quarter) DO UPDATE SET last_seq = new.seq;
END;

CREATE TRIGGER event_deleted AFTER DELETE ON events BEGIN
    UPDATE counts SET count = count - 1
        WHERE series = old.series AND quarter = old.at / {QUARTER_MS};
    DELETE FROM snapshots WHERE seq = old.seq;
END;
"""

SELECT_EVENTS = (
    "SELECT seq, camera, name, kind, time, id, label, seconds, utc, box, score, attributes "
    "FROM events CROSS JOIN series USING (series)"  # CROSS makes `events` the outer loop
)


def event_of(row: tuple[Any, ...]) -> Event:
    """Return the event in a row of SELECT_EVENTS."""
    seq, camera, name, kind, time, id, label, seconds, utc, box, score, attributes = row
    corners = json.loads(box)
    event = Event(camera, time, name, kind, id, label, seconds, utc, seq, score=score)
    return event._replace(box=corners and tuple(corners), attributes=json.loads(attributes))


def storable(text: object) -> str:
    """Return text that SQLite takes, which must be valid Unicode. A file's name need not be."""
    return str(text).encode(errors="backslashreplace").decode()


def has_tables(database: sqlite3.Connection, path: Path) -> bool:
    """Return whether a file is a store, or False if it is empty. Refuse anything else."""
    try:
        application, version, tables = database.execute(
            "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master) "
            "FROM pragma_application_id, pragma_user_version"
        ).fetchone()
    except sqlite3.DatabaseError as error:
        if error.sqlite_errorcode != sqlite3.SQLITE_NOTADB:
            raise
        application, version, tables = None, 0, 1
    if tables and application != APPLICATION_ID:
        raise ConfigError(f"{path} is not an event store; name another file as the store.")
    if version > VERSION:
        raise ConfigError(
            f"{path} was written by a later Evo: its version is {version}, and this Evo reads "
            f"up to {VERSION}. Upgrade Evo, or name another file as the store."
        )
    return bool(tables)
