import contextlib
import random
import shutil
import sqlite3
from collections import Counter
from datetime import UTC, datetime, timedelta
from pathlib import Path
from zoneinfo import ZoneInfo

import pytest

import evo
from evo.cameras.store.query import Query, read_query
from evo.cameras.store.reader import StoreReader
from evo.cameras.store.writer import Entry, StoreWriter
from tests.cameras.stores import event, open_hub, sql


def stored(path, events):
    with contextlib.closing(StoreWriter(path, "00000000")) as writer:
        return StoreReader(path), writer.add(map(Entry.of, events))


def every(minutes, start, number):
    first = datetime.fromisoformat(start)
    return [event(utc=(first + timedelta(minutes=minutes * n)).isoformat()) for n in range(number)]


def counts(store, by, **filters):
    return [(row.start, row.count) for row in store.counts(read_query(**filters), by)]


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """Three weeks of events, up to an hour out of order, of which one series is rare."""
    rng, start = random.Random(0), datetime(2026, 10, 15, tzinfo=UTC)
    events = [
        event(
            rng.choice(["in", "out"]),
            source=rng.choice(["door", "yard"]),
            name="rare" if number % 2500 == 1 else rng.choice(["a", "b"]),
            utc=(start + timedelta(seconds=180 * number + rng.randrange(3600))).isoformat(),
        )
        for number in range(10_000)
    ]
    return stored(tmp_path_factory.mktemp("mixed") / "site.db", events)


def test_an_event_is_read_as_it_was_written(tmp_path):
    details = {"box": (1.5, 2.0, 3.0, 4.0), "score": 0.75, "attributes": {"hat": ["é", 1]}}
    odd = event("dwell", 7, None, source="a'; DROP TABLE events; --", seconds=2.5, **details)
    store, events = stored(tmp_path / "a b?#%.db", [odd, event(source="\udcff")])
    assert events == store.events(Query())
    assert events == [odd._replace(seq=1), event(source="\\udcff", seq=2)]
    assert [store.events(Query(name)) for name in (odd.source, "\udcff")] == [
        events[:1],
        events[1:],
    ]


@pytest.mark.parametrize("seed", range(12))
def test_history_and_counts_agree_with_a_plain_filter(mixed, seed):
    (store, events), rng = mixed, random.Random(seed)
    zone = rng.choice(["Europe/Paris", "Asia/Kathmandu", "America/St_Johns", "UTC"])
    since = datetime.fromisoformat(rng.choice(events).utc)
    until = since + timedelta(seconds=rng.choice([1, 500, 5000, 500_000]))
    camera, name, kind = (rng.choice([None, None, word]) for word in ("door", "a", "out"))
    query = read_query(camera, name, kind, since.isoformat(), until.isoformat(), zone)
    wanted = [
        each
        for each in events
        if since <= datetime.fromisoformat(each.utc) < until
        and (camera or each.source, name or each.name, kind or each.kind)
        == (each.source, each.name, each.kind)
    ]
    assert list(store.all_events(query)) == wanted
    assert store.latest(query, limit=5) == wanted[::-1][:5]
    if wanted:
        assert store.events(query, wanted[0].seq, 3) == wanted[1:4]
        assert store.latest(query, wanted[-1].seq, 3) == wanted[::-1][1:4]
    for by, width in ("hour", 13), ("day", 10):
        local = (datetime.fromisoformat(each.utc).astimezone(ZoneInfo(zone)) for each in wanted)
        expected = Counter(
            (each.source, each.name, each.kind, time.isoformat()[:width])
            for each, time in zip(wanted, local, strict=True)
        )
        found = Counter()
        for row in store.counts(query, by):
            found[*row[:3], row.start[:width]] += row.count
        assert found == expected


def test_the_hour_that_comes_twice_is_two_hours_of_a_long_day(tmp_path):
    store, _ = stored(tmp_path / "site.db", every(10, "2026-10-24T21:00Z", 6 * 27))
    paris = {"timezone": "Europe/Paris"}
    assert counts(store, "day", **paris) == [
        ("2026-10-24T00:00:00+02:00", 6),
        ("2026-10-25T00:00:00+02:00", 6 * 25),
        ("2026-10-26T00:00:00+01:00", 6),
    ]
    assert counts(store, "hour", since="2026-10-25T02:00", until="2026-10-25T03:00", **paris) == [
        ("2026-10-25T02:00:00+02:00", 6),
        ("2026-10-25T02:00:00+01:00", 6),
    ]


def test_clocks_that_skip_midnight_or_half_an_hour(tmp_path):
    havana, _ = stored(tmp_path / "a.db", every(10, "2026-03-08T05:00Z", 6 * 24))
    assert counts(havana, "day", timezone="America/Havana") == [
        ("2026-03-08T01:00:00-04:00", 6 * 23),
        ("2026-03-09T00:00:00-04:00", 6),
    ]
    lord_howe, _ = stored(tmp_path / "b.db", every(10, "2026-10-03T14:30Z", 15))
    assert counts(lord_howe, "hour", timezone="Australia/Lord_Howe") == [
        ("2026-10-04T01:00:00+10:30", 6),
        ("2026-10-04T02:30:00+11:00", 3),
        ("2026-10-04T03:00:00+11:00", 6),
    ]


@pytest.mark.parametrize(
    "text",
    [
        "2026-05-04T11:30+02:00",
        "2026-05-04 11:30:00 02:00",
        " 2026-05-04t09:30z",
        "2026-05-04 11:30",
    ],
)
def test_a_time_may_be_written_in_several_ways(text):
    since = read_query(since=text, timezone="Europe/Paris").since
    assert since == datetime(2026, 5, 4, 9, 30, tzinfo=UTC).timestamp() * 1000


@pytest.mark.parametrize(
    ("filters", "message"),
    [
        ({"since": "04/05/2026"}, "since must be a date or a time such as"),
        ({"until": "1777887000"}, "until must be a date or a time such as"),
        ({"since": "2026-05-04", "until": "2026-05-04"}, "end with the next day's date"),
        ({"timezone": "../etc/passwd"}, "timezone must be a name such as"),
        ({"timezone": "Europe"}, "timezone must be a name such as"),
        ({"kind": "entre"}, "did you mean 'enter'"),
    ],
)
def test_a_bad_filter_is_explained(filters, message):
    with pytest.raises(evo.ConfigError, match=message):
        read_query(**filters)


def test_no_query_scans_or_sorts_the_events(mixed, monkeypatch):
    """Checks SQLite's plans, and counts its steps: a scan of these events would take 50,000."""
    (store, _), statements, steps, connect = mixed, [], [], sqlite3.connect

    def watched(*arguments, **keywords):
        database = connect(*arguments, **keywords)
        database.set_trace_callback(statements.append)
        database.set_progress_handler(lambda: steps.append(None), 100)
        return database

    day = {"since": "2026-10-30T00:07Z", "until": "2026-10-31T00:07Z", "timezone": "UTC"}
    with monkeypatch.context() as patch:
        patch.setattr(sqlite3, "connect", watched)
        for filters in {}, {"name": "rare"}, {"camera": "door"}, day, day | {"name": "rare"}:
            for ask in store.events, store.latest:
                steps.clear()
                ask(read_query(**filters), limit=20)
                assert 100 * len(steps) < 5000, filters
        steps.clear()
        assert store.counts(read_query(**day), "day")
        assert 100 * len(steps) < 10_000
    selects = {text for text in statements if text.startswith("SELECT")}
    plans = {row[3] for text in selects for row in sql(store.path, f"EXPLAIN QUERY PLAN {text}")}
    assert any("events_by_series (series=? AND rowid>? AND rowid<?)" in plan for plan in plans)
    costly = "SCAN events", "SCAN counts", "SCAN quarters", "USE TEMP B-TREE"
    assert [plan for plan in plans if plan.startswith(costly)] == []


def test_events_that_a_user_deletes_leave_the_counts_and_keep_their_numbers(tmp_path):
    store, _ = stored(tmp_path / "site.db", every(30, "2026-05-04T09:00Z", 4))
    sql(store.path, "DELETE FROM events WHERE utc > '2026-05-04T09:15'")
    assert counts(store, "hour", timezone="UTC") == [("2026-05-04T09:00:00+00:00", 1)]
    assert stored(store.path, [event()])[1][0].seq == 5


def test_a_store_of_version_1_opens_whole(tmp_path):
    """The file was left by a run that was killed while a dog was in the yard."""
    shutil.copy(Path(__file__).with_name("version_1.db"), tmp_path / "site.db")
    with open_hub(tmp_path, keep_days=100_000) as hub:
        crossed, entered, left = hub.store.events(Query())
        assert hub.feed.identity == "5f0c21aa"
        assert crossed == event(seq=1, box=(1, 2, 3, 4), score=0.5, attributes={"hat": "red"})
        assert entered == event("enter", 2, name="yard", seq=2)
        at = "2026-05-04T10:30:00.000+00:00"
        assert left == event("leave", 2, at, name="yard", time=3601.0, seconds=3600.0, seq=3)
        assert counts(hub.store, "day", timezone="UTC") == [("2026-05-04T00:00:00+00:00", 1)] * 3
        assert hub.store.snapshot(1)[:2] == b"\xff\xd8"
        assert hub.recorder.writer.position_of("0123456789abcdef", if_new=0) == 1
        assert hub.recorder.last_id("door") == 2
