"""Reads a store, beside its writer or without one.

No query reads all the events: each goes by `seq`, by the index of one series, or by the summaries.
"""

import contextlib
import heapq
import itertools
import sqlite3
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from evo.cameras.store.periods import period_around, start_of
from evo.cameras.store.query import END_OF_TIME, MAX_SEQ, Query
from evo.cameras.store.schema import (
    QUARTER_MS,
    SELECT_EVENTS,
    TABLES,
    event_of,
    has_tables,
    storable,
)
from evo.cameras.tracking.events import Event
from evo.errors import EvoError

_PAGE = 1000


class StoreError(EvoError):
    """The event store cannot be read now."""


class Count(NamedTuple):
    """How many events of a kind a zone or line had in the hour or day that began at `start`."""

    camera: str
    name: str
    kind: str
    start: str
    count: int  # type: ignore[assignment]


class Summary(NamedTuple):
    """Where a store's numbers stand: the last `seq` given out, and each camera's highest id."""

    identity: str
    last_seq: int
    last_ids: dict[str, int]


class StoreReader:
    """Answers queries, from any thread. A store that does not exist has no events."""

    def __init__(self, path: Path | None) -> None:
        self.path = path

    def summary(self) -> Summary | None:
        """Return None if the store has yet to be made."""
        with self._open() as database:
            row = database.execute("SELECT identity, seq FROM store, sqlite_sequence").fetchone()
            ids = database.execute("SELECT camera, max(last_id) FROM series GROUP BY camera")
            return Summary(row[0], row[1], dict(ids)) if row else None

    def events(self, query: Query, after: int = 0, limit: int = _PAGE) -> list[Event]:
        """Return the first events whose `seq` is above `after`, oldest first."""
        return self._select(query, min(after + 1, MAX_SEQ), MAX_SEQ, limit, newest_first=False)

    def latest(self, query: Query, before: int = MAX_SEQ, limit: int = _PAGE) -> list[Event]:
        """Return the last events whose `seq` is below `before`, newest first."""
        return self._select(query, 0, before - 1, limit, newest_first=True)

    def all_events(self, query: Query, after: int = 0) -> Iterator[Event]:
        """Yield events a page at a time, so that a slow consumer keeps no transaction open."""
        while page := self.events(query, after):
            yield from page
            after = page[-1].seq or 0

    def counts(self, query: Query, by: str, most: int = MAX_SEQ) -> list[Count]:
        """Return up to `most` counts by hour or day, oldest first. Those of 0 are left out."""
        with self._open() as database:
            return list(itertools.islice(_counts(database, query, by), most))

    def regions(self) -> list[tuple[str, str]]:
        """Return the camera and the name of each zone and line that has had an event."""
        with self._open() as database:
            return database.execute("SELECT DISTINCT camera, name FROM series").fetchall()

    def snapshot(self, seq: int) -> bytes | None:
        with self._open() as database:
            row = database.execute("SELECT jpeg FROM snapshots WHERE seq = ?", [seq]).fetchone()
            return row[0] if row else None

    def with_snapshots(self, events: list[Event]) -> set[int]:
        """Return the `seq` of those events that have a snapshot."""
        with self._open() as database:
            wanted = ", ".join(f"{event.seq:d}" for event in events)
            rows = database.execute(f"SELECT seq FROM snapshots WHERE seq IN ({wanted})")
            return {seq for (seq,) in rows}

    def _select(
        self, query: Query, first: int, last: int, limit: int, newest_first: bool
    ) -> list[Event]:
        with self._open() as database, contextlib.ExitStack() as stack:
            if (query.since, query.until) != (0, END_OF_TIME):
                first_in_time, last_in_time = _seq_range(database, query.since, query.until)
                first, last = max(first, first_in_time), min(last, last_in_time)
            conditions = ["true"]
            if query.camera or query.name or query.kind:
                conditions = [f"series = {series}" for series in _find_series(database, query)]
            order, selections = "DESC" if newest_first else "ASC", []
            for condition in conditions:
                cursor = stack.enter_context(contextlib.closing(database.cursor()))
                cursor.execute(
                    f"{SELECT_EVENTS} WHERE {condition} AND seq BETWEEN ? AND ? "
                    f"AND at >= ? AND at < ? ORDER BY seq {order}",
                    (first, last, query.since, query.until),
                )
                selections.append(iter(cursor.fetchone, None))
            # Each series is in order in the index, so only the rows that are returned are read.
            rows = heapq.merge(*selections, reverse=newest_first)
            return [event_of(row) for row in itertools.islice(rows, limit)]

    @contextlib.contextmanager
    def _open(self) -> Iterator[sqlite3.Connection]:
        """Yield a connection that sees the store as it is at one moment."""
        try:
            if self.path and self.path.exists():
                # Not `ro`, which leaves journals behind. A file that is read-only still opens.
                address = f"{self.path.absolute().as_uri()}?mode=rw"
                with contextlib.closing(sqlite3.connect(address, uri=True)) as database:
                    database.execute("BEGIN")
                    if has_tables(database, self.path):
                        yield database
                        return
            with contextlib.closing(sqlite3.connect(":memory:")) as empty:
                empty.executescript(TABLES)
                yield empty
        except (sqlite3.Error, OSError) as error:
            raise StoreError(f"Cannot read the event store {self.path}: {error}.") from None


def _find_series(database: sqlite3.Connection, query: Query) -> dict[int, tuple[str, str, str]]:
    """Return the camera, name and kind of each series that a query wants."""
    rows = database.execute(
        "SELECT series, camera, name, kind FROM series "
        "WHERE camera = ifnull(?, camera) AND name = ifnull(?, name) AND kind = ifnull(?, kind)",
        [text and storable(text) for text in (query.camera, query.name, query.kind)],
    )
    return {series: (camera, name, kind) for series, camera, name, kind in rows}


def _seq_range(database: sqlite3.Connection, since: int, until: int) -> tuple[int, int]:
    """Return a first and a last `seq`, between which lie all the events of a span of time."""
    first, last = database.execute(
        "SELECT min(first_seq), max(last_seq) FROM quarters WHERE quarter BETWEEN ? AND ?",
        (since // QUARTER_MS, (until - 1) // QUARTER_MS),
    ).fetchone()
    return first or 0, last or 0


def _counts(database: sqlite3.Connection, query: Query, by: str) -> Iterator[Count]:
    series, since = _find_series(database, query), query.since
    while series and since < query.until:
        [quarter] = database.execute(
            "SELECT min(quarter) FROM quarters WHERE quarter >= ?", [since // QUARTER_MS]
        ).fetchone()
        if quarter is None or quarter * QUARTER_MS >= query.until:
            return
        period = period_around(quarter, by, query.timezone)
        since = max(since, period.start * QUARTER_MS)
        until = min(query.until, period.stop * QUARTER_MS)
        totals = _count_span(database, ", ".join(map(str, series)), since, until)
        start = start_of(period.start, query.timezone).isoformat()
        yield from sorted(Count(*series[each], start, n) for each, n in totals.items() if n)
        since = until


def _count_span(database: sqlite3.Connection, series: str, since: int, until: int) -> Counter[int]:
    """Count each series: in whole quarters from the summaries, and at the edges one by one."""
    first, stop = -(-since // QUARTER_MS), until // QUARTER_MS
    whole_quarters = database.execute(
        f"SELECT series, sum(count) FROM counts WHERE series IN ({series}) "
        "AND quarter >= ? AND quarter < ? GROUP BY series",
        (first, stop),
    )
    totals = Counter(dict(whole_quarters))
    edges = [(since, first * QUARTER_MS), (stop * QUARTER_MS, until)]
    for start, end in edges if first <= stop else [(since, until)]:
        if start < end:
            edge = database.execute(
                f"SELECT series, count(*) FROM events WHERE series IN ({series}) "
                "AND seq BETWEEN ? AND ? AND at >= ? AND at < ? GROUP BY series",
                (*_seq_range(database, start, end), start, end),
            )
            totals.update(dict(edge))
    return totals
