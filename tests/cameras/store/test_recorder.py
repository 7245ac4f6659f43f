import stat
import sys
import time
from datetime import date

import numpy as np
import pytest

import evo
from evo.cameras.event_json import event_fields
from evo.cameras.store import recorder
from evo.cameras.store.query import Query
from evo.cameras.store.writer import Entry
from tests.cameras.stores import configure, event, open_hub, sql, store_events
from tests.fakes import until


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(recorder, "INTERVAL_S", 0.01)


def ids(hub):
    return [(each.seq, each.id) for each in hub.store.all_events(Query())]


def test_an_event_is_in_the_store_before_anyone_hears_of_it(tmp_path):
    with open_hub(tmp_path) as hub:
        seen = []
        with hub.feed.listening(lambda: seen.append(ids(hub))):
            store_events(hub, [event(id=7)])
        assert seen == [[(1, 7)]]


def test_an_attribute_that_json_cannot_hold_blocks_no_event(tmp_path):
    values = {"born": date(2026, 5, 4), "age": np.int64(3), "size": float("nan")}
    entered, expected = event("enter", attributes=values), {"born": "2026-05-04", "age": 3}
    with open_hub(tmp_path) as hub:
        store_events(hub, [entered])
    with open_hub(tmp_path) as hub:
        stored = [each.attributes for each in hub.store.events(Query())]
    assert [*stored, event_fields(entered)["attributes"]] == [expected | {"size": None}] * 3


def test_an_open_visit_ends_at_its_last_sighting_after_a_restart(tmp_path):
    last_seen = event("leave", 2, "2026-05-04T09:30:08.000+00:00", time=9.0, seconds=8.0)
    with open_hub(tmp_path) as hub:
        store_events(hub, [event("enter", 1), event("enter", 2), event("enter", 3)])
        hub.recorder.add("door", [Entry.of(event("leave", 1))], [last_seen])
    for _ in range(2):
        with open_hub(tmp_path) as hub:
            assert hub.store.events(Query(), after=4) == [
                event("leave", 3, seconds=0, seq=5),
                last_seen._replace(seq=6),
            ]
            assert hub.recorder.last_id("door") == 3


def test_events_wait_in_a_bounded_queue_while_the_disk_is_full(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(recorder, "MAX_WAITING", 300)
    with open_hub(tmp_path) as hub:
        writer = hub.recorder.writer
        with writer._lock:
            writer._database.execute("PRAGMA max_page_count = 1")  # SQLite's own SQLITE_FULL
        hub.recorder.add("door", [Entry.of(event(id=id)) for id in range(305)], [])
        until(lambda: hub.recorder.problem)
        assert "disk is full" in hub.recorder.problem
        assert (hub.recorder.waiting, hub.recorder.lost, hub.feed.last_seq) == (300, 5, 0)
        with writer._lock:
            writer._database.execute("PRAGMA max_page_count = 100000")
        until(lambda: not hub.recorder.problem)
        assert ids(hub) == [(id + 1, id) for id in range(300)]
    assert caplog.text.count("Cannot write the event store") == 1
    assert "5 events could not be stored" in caplog.text


def test_a_store_that_comes_late_gets_the_events_and_repeats_no_id(tmp_path):
    with open_hub(tmp_path, store="later/site.db") as hub:
        store_events(hub, [event(id=5)])
    (tmp_path / "disk").touch()  # in which no file can be made
    with open_hub(tmp_path, store="disk/site.db") as hub:
        assert "Cannot write the event store" in hub.recorder.problem
        hub.recorder.add("door", [Entry.of(event(id=1))], [])
        (tmp_path / "link").symlink_to("later")
        (tmp_path / "link").replace(tmp_path / "disk")
        until(lambda: not hub.recorder.problem)
        assert ids(hub) == [(1, 5), (2, 6)]


def test_a_store_that_is_deleted_is_made_again_and_numbers_on(tmp_path):
    with open_hub(tmp_path) as hub:
        store_events(hub, [event(id=1)])
        (tmp_path / "site.db").unlink()
        store_events(hub, [event(id=2)])
        assert ids(hub) == [(2, 2)]


def test_two_writers_cannot_share_a_store(tmp_path):
    (tmp_path / "link.db").symlink_to("site.db")
    with open_hub(tmp_path) as hub:
        for name in "site.db", "link.db":
            with (
                pytest.raises(evo.ConfigError, match="Another Evo"),
                open_hub(tmp_path, store=name),
            ):
                pass
        with pytest.raises(evo.ConfigError, match="needs a restart"):
            configure(hub, tmp_path, store="other.db")
        store_events(hub, [event()])


@pytest.mark.parametrize("content", ["text", "other tables", "later version"])
def test_another_file_is_refused_and_left_alone(tmp_path, content):
    path = tmp_path / "site.db"
    if content == "text":
        path.write_text("my notes\n" * 50)
    elif content == "other tables":
        sql(path, "CREATE TABLE customers (name)")
    else:
        with open_hub(tmp_path):
            sql(path, "PRAGMA user_version = 2")
    before, message = path.read_bytes(), "later Evo" if "later" in content else "not an event store"
    with pytest.raises(evo.ConfigError, match=message), open_hub(tmp_path):
        pass
    assert path.read_bytes() == before


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no modes")
def test_the_files_are_private(tmp_path):
    with open_hub(tmp_path, store="new/site.db") as hub:
        store_events(hub, [event()])
        modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")}
    assert modes == {"new": 0o700} | {
        f"site.db{end}": 0o600 for end in ("", "-wal", "-shm", ".lock")
    }


def test_old_snapshots_are_erased_and_their_events_are_kept(tmp_path):
    def days_ago(days):
        return Entry(event(), round((time.time() - days * 86400) * 1000), b"face %d " % days * 999)

    with open_hub(tmp_path) as hub:
        hub.recorder.add("door", [*[days_ago(3)] * 150, days_ago(1)], [])
    with open_hub(tmp_path, keep_days=2) as hub:
        until(lambda: hub.store.with_snapshots(hub.store.events(Query())) == {151})
        assert len(ids(hub)) == 151
    assert b"face 3" not in (tmp_path / "site.db").read_bytes()
