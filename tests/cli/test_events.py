"""Events across real processes: `evo serve` killed and out of room, `evo run`, and `evo events`."""

import csv
import json
import signal
import sys
import urllib.request

import psutil
import pytest

from evo.cameras.store.query import Query
from evo.cameras.store.reader import StoreReader
from tests.cameras.stores import Receiver, sql
from tests.cli.test_serve import serve, wait_for
from tests.fakes import HANG, until
from tests.programs import evo_command
from tests.serving.sites import ZONE, camera, write_site
from tests.serving.test_monitoring import listen
from tests.test_reload import edit

STORE = '[events]\nstore = "site.db"\n'


@pytest.fixture(autouse=True)
def no_token(monkeypatch, no_compiling):
    monkeypatch.delenv("EVO_API_TOKEN", raising=False)


def get(port, path):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://127.0.0.1:{port}{path}", timeout=HANG) as reply:
        return reply.read().decode()


@pytest.mark.slow
def test_a_server_that_is_killed_loses_nothing_and_repeats_no_number(tmp_path):
    config, store = write_site(tmp_path, camera("door"), STORE), tmp_path / "site.db"
    with serve("--config", config) as (_, port), listen(port, {"Last-Event-ID": "0"}) as messages:
        _, entered = next(messages), next(messages)
        second = evo_command("serve", "--config", config, "--port", 0)
        assert (second.returncode, "Another Evo" in second.stderr) == (2, True)
        until(lambda: sql(store, "SELECT json_extract(leave, '$.seconds') FROM visits")[0][0] > 0)
    resume = {"Last-Event-ID": entered["id"]}
    with serve("--config", config) as (_, port), listen(port, resume) as messages:
        _, left, again = (next(messages)["data"] for _ in range(3))
    assert [(each["seq"], each["kind"], each["id"]) for each in (entered["data"], left, again)] == [
        (1, "enter", 1),
        (2, "leave", 1),
        (3, "enter", 2),
    ]
    assert left["seconds"] == pytest.approx(left["time"] - entered["data"]["time"], abs=0.002)
    assert entered["data"]["utc"] < left["utc"] < again["utc"]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it sets another process's limits")
def test_a_disk_that_takes_no_more_stops_no_camera(tmp_path):
    config = write_site(tmp_path, camera("door"), STORE)
    store = StoreReader(tmp_path / "site.db")
    with serve("--config", config) as (process, port):
        until(lambda: store.events(Query()))
        server = psutil.Process(process.pid)
        limits = server.rlimit(psutil.RLIMIT_FSIZE)
        server.rlimit(psutil.RLIMIT_FSIZE, (1, limits[1]))
        edit(config, f"{ZONE} }}", f"{ZONE}, lawn = {ZONE} }}")
        process.send_signal(signal.SIGHUP)
        wait_for(process, "Cannot write the event store")
        until(lambda: "evo_store_waiting_events 1.0" in get(port, "/metrics"))
        assert {"evo_store_up 0.0", 'evo_camera_up{camera="door"} 1.0'} <= {
            *get(port, "/metrics").splitlines()
        }
        assert len(json.loads(get(port, "/v1/history"))["events"]) == 1
        server.rlimit(psutil.RLIMIT_FSIZE, limits)
        wait_for(process, "can be written again")
        assert [event.name for event in store.events(Query())] == ["yard", "lawn"]


@pytest.mark.slow
def test_a_run_stores_and_tells_only_if_the_config_has_events(tmp_path, monkeypatch):
    def evo(words):
        return evo_command(*words.split(), "--config", "site.toml", cwd=tmp_path)

    monkeypatch.setenv("EVO_STATE_DIR", str(tmp_path / "state"))
    clip = camera("clip", live=False, zone='"=yard"')
    write_site(tmp_path, clip)
    assert evo("run").returncode == 0
    assert "has no events yet" in evo("events").stderr
    assert not (tmp_path / "state").exists()

    with Receiver() as receiver:
        write_site(tmp_path, clip, f'[events]\nwebhooks = ["{receiver.url}"]')
        assert [evo("run --events told.jsonl").returncode for _ in range(2)] == [0, 0]
    assert receiver.accepted == [1, 2, 3, 4]
    assert evo("events --json --after 2").stdout == (tmp_path / "told.jsonl").read_text()

    table = evo("events --kind leave --limit 1").stdout.splitlines()
    assert " ".join(table[1].split()) == "2 29.0 s into the video clip =yard leave dog #1 29.0"
    assert evo("events -o all.csv").returncode == 0
    with (tmp_path / "all.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = [(row["seq"], row["name"], row["id"]) for row in csv.DictReader(file)]
    assert rows == [(seq, "'=yard", id) for seq, id in zip("1234", "1122", strict=True)]
    counts = evo("events --by day --kind enter --json").stdout.splitlines()
    assert sum(json.loads(line)["count"] for line in counts) == 2

    [store] = (tmp_path / "state").glob("*.db")
    assert "would overwrite" in evo(f"events -o {store}").stderr
    assert "the store has 'clip'." in evo("events --camera clap").stderr
    assert "--since must be a date" in evo("events --since 4/5/26").stderr


def test_a_run_whose_store_fails_still_writes_its_file_and_says_so(tmp_path):
    write_site(tmp_path, camera("clip", live=False), '[events]\nstore = "a.mp4/site.db"')
    done = evo_command("run", "--config", "site.toml", "--events", "told.jsonl", cwd=tmp_path)
    assert (done.returncode, "2 events could not be stored" in done.stderr) == (1, True)
    lines = (tmp_path / "told.jsonl").read_text().splitlines()
    assert [json.loads(line)["kind"] for line in lines] == ["enter", "leave"]
