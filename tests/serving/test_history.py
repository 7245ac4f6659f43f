import io
import json

import pytest
from PIL import Image

from evo.cameras.store.query import Query
from evo.cli.serve_setup import open_service
from evo.serving.http.limits import DEFAULT_LIMITS
from evo.serving.monitoring import history
from evo.serving.server import service_app
from tests.cameras.stores import Receiver, event, store_events
from tests.fakes import until
from tests.serving.servers import Server
from tests.serving.sites import ZONE, camera, open_site, write_site
from tests.serving.test_service import kinds, metric
from tests.test_reload import edit

TOKEN = {"Authorization": "Bearer sesame"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """The store has a dog's visit, with snapshots, and then five crossings an hour apart."""
    tables = camera("clip", live=False), '[events]\nstore = "site.db"\nsnapshots = true'
    with open_site(tmp_path_factory.mktemp("site"), *tables) as service:
        until(lambda: service.events.feed.last_seq == 2)
        times = [f"2025-05-04T{hour}:30:00.000+00:00" for hour in range(19, 24)]
        store_events(service.events, [event(utc=utc) for utc in times])
    server = Server(service_app(service, "sesame"), DEFAULT_LIMITS)
    yield server
    server.stop()


def seqs(server, query):
    reply = server.get(f"/v1/history?{query}", TOKEN).json()
    return [each["seq"] for each in reply["events"]], reply["next"]


def test_history_is_filtered_and_paged(server):
    assert seqs(server, "camera=&name=&kind=&since=&until=&after=&limit=") == ([*range(1, 8)], None)
    assert seqs(server, "camera=door&limit=2") == ([3, 4], 4)
    assert seqs(server, "camera=door&limit=2&after=5") == ([6, 7], None)
    assert seqs(server, "name=yard&kind=leave") == ([2], None)
    assert seqs(server, "since=2025-05-04T22:30+02:00&until=2025-05-04T22:30Z") == ([4, 5], None)
    assert seqs(server, f"after={2**63 - 1}") == seqs(server, "camera=none") == ([], None)


def test_counts_follow_the_time_zone_and_are_never_cut_short(server, monkeypatch):
    gate = {"camera": "door", "name": "gate", "kind": "in"}
    assert server.get("/v1/counts?by=day&kind=in&timezone=Europe/Paris", TOKEN).json() == {
        "counts": [
            gate | {"start": "2025-05-04T00:00:00+02:00", "count": 3},
            gate | {"start": "2025-05-05T00:00:00+02:00", "count": 2},
        ]
    }
    monkeypatch.setattr(history, "MAX_COUNTS", 3)
    assert "until=2025-05-04T22:00:00+00:00" in server.get("/v1/counts?timezone=UTC", TOKEN).error


def test_a_snapshot_shows_the_object_even_for_its_leave(server):
    for seq in 1, 2:
        picture = Image.open(io.BytesIO(server.get(f"/v1/history/{seq}/snapshot", TOKEN).body))
        assert (picture.format, picture.size) == ("JPEG", (640, 320))
        assert max(picture.getpixel((320, 200))) > 100 > max(picture.getpixel((320, 160)))
    reply = server.get("/v1/history/3/snapshot", TOKEN)
    assert (reply.status, "snapshots = true" in reply.error) == (404, True)


@pytest.mark.parametrize("path", ["history", "history/1/snapshot", "counts"])
def test_the_store_is_behind_the_token(server, path):
    assert server.get(f"/v1/{path}").status == 401


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("history?cameras=door", "did you mean 'camera'"),
        ("history?kind=in&kind=out", "has kind twice"),
        ("history?limit=10001", "from 1 to 10,000"),
        ("history?after=-1", "after must be a whole number"),
        (f"history/{2**64}/snapshot", "seq must be a whole number"),
        ("history?since=yesterday", "since must be a date"),
        ("counts?by=week", "use 'hour' or 'day'"),
        ("counts?timezone=%00", "timezone must be a name"),
    ],
)
def test_a_bad_query_is_explained(server, path, message):
    reply = server.get(f"/v1/{path}", TOKEN)
    assert (reply.status, message in reply.error) == (400, True), reply.error


def test_a_reload_adds_a_zone_and_a_webhook_and_keeps_the_visit(tmp_path):
    with Receiver() as receiver, open_site(tmp_path, camera("door")) as service:
        until(lambda: kinds(service, "door"))
        more = f'{ZONE}, lawn = {ZONE} }}\n[events]\nwebhooks = ["{receiver.url}"]'
        edit(service.origin, f"{ZONE} }}", more)
        assert service.reload()
        assert service.cameras["door"].counts["yard"] == {"enter": 1, "leave": 0}
        until(
            lambda: metric(
                service, "outlet_deliveries_total", outlet="webhook 1", status="delivered"
            )
        )
        assert (kinds(service, "door"), receiver.accepted) == (["enter", "enter"], [2])
        assert metric(service, "outlet_up", outlet="webhook 1") == 1
        assert service.events.store.snapshot(1) is None
    assert receiver.accepted == [2, 3, 4]


def test_servers_without_zones_or_lines_need_no_store(tmp_path, monkeypatch):
    monkeypatch.setenv("EVO_STATE_DIR", str(tmp_path / "state"))
    flags = {"config": write_site(tmp_path)}
    with open_service(None, flags) as first, open_service(None, flags) as second:
        assert not (tmp_path / "state").exists()
        write_site(tmp_path, camera("door"))
        assert (first.reload(), second.reload()) == (True, False)


def test_the_engines_of_a_cameras_tracker_are_served_with_its_detector(tmp_path, colours):
    tint = f"[engines.tint]\nmodel = {json.dumps(str(colours))}\npreprocess = {{ color = 'rgb' }}\n"
    tint += 'postprocess = "classify"\n'
    door = camera("door", live=False) + 'track = { attributes = { tint = "tint" } }\n'
    flags = {"config": write_site(tmp_path, tint, door), "engine": "dogs", "score": 0.5}
    with open_service(None, flags) as service:
        until(lambda: "leave" in kinds(service, "door"))
        [leave] = service.events.store.events(Query(kind="leave"))
        assert leave.attributes["tint"] in ("red", "green", "blue")
        before = service.cameras["door"]
        edit(service.origin, "'rgb'", "'bgr'")
        assert service.reload()
        assert service.cameras["door"] is not before
