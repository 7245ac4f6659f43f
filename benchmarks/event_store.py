"""How history and counts fare as a store grows: `python -m benchmarks.event_store [EVENTS]`.

A large store, of ten million events by default, and one of a hundredth of that hold the same year
at ten zones, and one line that is seldom crossed. Each query runs on both, in interleaved pairs.
The large store takes about 2 GB of the temporary folder.
"""

import contextlib
import sqlite3
import statistics
import sys
import tempfile
import time
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from evo._util.text import duration, table
from evo.cameras.store.query import read_query
from evo.cameras.store.reader import StoreReader
from evo.cameras.store.writer import Entry, StoreWriter
from evo.cameras.tracking.events import Event

START = round(datetime(2026, 1, 1, tzinfo=UTC).timestamp() * 1000)
YEAR = 365 * 86_400_000
SERIES = 20
RARE_EVENTS = 100
PAIRS = 7
DAY = {"since": "2026-10-25", "until": "2026-10-26"}


def fill(path, events):
    """Make a store. The rows go in by SQL, for speed, and the store's own triggers count them."""
    StoreWriter(path, "00000000").close()
    names = [
        (f"camera {n // 4}", f"zone {n // 2}", ("enter", "leave")[n % 2]) for n in range(SERIES)
    ]
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        database.executemany(
            "INSERT INTO series VALUES (NULL, ?, ?, ?, 1)", [*names, ("camera 0", "rare", "in")]
        )
        database.execute(
            f"""WITH RECURSIVE numbers(n, at) AS (
                VALUES (1, {START}) UNION ALL
                SELECT n + 1, {START} + n * {YEAR // events} + n * 7919 % 2000
                FROM numbers WHERE n < {events}
            )
            INSERT INTO events SELECT
                NULL, iif(n % {events // RARE_EVENTS}, 1 + n % {SERIES}, {SERIES + 1}), at, n,
                n / 2, 'person', 12.5,
                strftime('%Y-%m-%dT%H:%M:%f+00:00', at / 1000.0, 'unixepoch'),
                '[240.5, 120.25, 400.75, 200.5]', 0.9, '{{}}'
            FROM numbers"""
        )
    return StoreReader(path)


def history(store, after=0.0, **filters):
    query = read_query(timezone="Europe/Paris", **filters)
    return store.events(query, round(after * store.summary().last_seq), 100)


def counts(store, by, **filters):
    return store.counts(read_query(timezone="Europe/Paris", **filters), by)


QUERIES = {
    "100 events from the middle": partial(history, after=0.5),
    "100 of one camera": partial(history, after=0.5, camera="camera 3"),
    "100 of a rare line": partial(history, name="rare"),
    "100 of one day": partial(history, **DAY),
    "100 since February": partial(history, since="2026-02-01"),
    "A day's counts by hour": partial(counts, by="hour", **DAY),
    "A month's counts by day": partial(counts, by="day", since="2026-10-01", until="2026-11-01"),
    "A year's counts by day, of one zone": partial(counts, by="day", name="zone 3"),
    "A year's counts by day": partial(counts, by="day"),
}


def seconds(work, *arguments):
    started = time.perf_counter()
    assert work(*arguments)
    return time.perf_counter() - started


def compare(name, work, small, large):
    pairs = [(seconds(work, small), seconds(work, large)) for _ in range(PAIRS)]
    medians = (duration(statistics.median(side)) for side in zip(*pairs, strict=True))
    return name, *medians, f"{statistics.median(b / a for a, b in pairs):.1f}x"


def main(events=10_000_000):
    sizes = events // 100, events
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        stores = [fill(Path(folder, f"{size}.db"), size) for size in sizes]
        rows = [compare(name, query, *stores) for name, query in QUERIES.items()]
        writers = [
            stack.enter_context(contextlib.closing(StoreWriter(store.path, ""))) for store in stores
        ]
        entry = Entry.of(Event("camera 0", 1.0, "rare", "in", 1, "person"))
        rows.append(compare("Storing one event", lambda writer: writer.add([entry]), *writers))
        print(table(("query", *(f"{size:,} events" for size in sizes), "ratio"), rows))
        print(f"{stores[1].path.stat().st_size / events:.0f} bytes an event")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
