import io
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from types import SimpleNamespace
from zoneinfo import ZoneInfo

import pytest
from PIL import Image

from evo.serving.page import captions, today
from tests.cameras.stores import event, open_hub, store_events
from tests.fakes import until

DOOR = '[cameras.door]\nsource = "large.mp4"\nengine = "main"\ntrack = true\n'


def read_pictures(reply):
    """Return the entries of a reply of pictures, each with its `image`."""
    body = io.BytesIO(reply.body)
    entries = json.loads(body.read(int(reply.headers["Evo-Index-Length"])))
    return [
        {**entry, "image": Image.open(io.BytesIO(body.read(entry["bytes"])))} for entry in entries
    ]


@pytest.fixture
def door(site):
    """The site, with one camera that has had its last frame."""
    site.configure(DOOR)
    site.start()
    until(lambda: site.service.cameras["door"].state == "ended")
    return site


@pytest.fixture
def encoding_threads(monkeypatch):
    threads, encode = [], captions.encode_jpeg

    def record(drawn):
        threads.append(threading.current_thread().name)
        return encode(drawn)

    monkeypatch.setattr(captions, "encode_jpeg", record)
    return threads


def test_a_picture_is_encoded_only_when_asked_for_and_once_for_all(encoding_threads, door):
    [state] = door.server.get("/page/state").json()["cameras"]
    assert (state["size"], encoding_threads) == ([2000, 1000], [])
    path = "/page/pictures?camera=door&camera=door&camera=removed"
    with ThreadPoolExecutor(6) as pool:
        replies = list(pool.map(door.server.get, [path] * 6))
    assert len({reply.body for reply in replies}) == 1
    [picture] = read_pictures(replies[0])
    assert (picture["camera"], picture["image"].size) == ("door", (1280, 640))
    assert read_pictures(door.server.get(f"{path}&version={picture['version']}")) == []
    assert encoding_threads == ["page-pictures_0"]


def test_a_task_that_cannot_draw_says_so_on_its_picture(door, monkeypatch):
    def fail(canvas, value):
        if isinstance(value, list):
            raise ValueError("no pen")

    monkeypatch.setattr(door.service.cameras["door"].camera.task, "draw", fail)
    [picture] = read_pictures(door.server.get("/page/pictures?camera=door"))
    assert [each["text"] for each in picture["captions"]] == ["Cannot draw: ValueError: no pen"]


def test_only_the_pages_own_files_need_no_token(site):
    site.configure(DOOR)
    site.start(token="sesame")
    get, post = site.server.get, site.server.post
    assert b"<title>Evo</title>" in get("/").body
    assert site.server.request("HEAD", "/").status == 200
    assert get("/page/static/main.js").headers.get_content_type() == "text/javascript"
    assert get("/page/static/routes.py").status == 404
    refused = get("/page/state"), get("/page/pictures?camera=door"), post("/page/photo", b"")
    refused += get("/page/history"), get("/page/config")
    assert [reply.status for reply in refused] == [401] * 5


def test_a_photo_for_the_wrong_engine_is_refused_with_the_cause(site, double):
    site.configure(f"[engines.tensors]\nmodel = {json.dumps(str(double))}\n")
    site.start()
    unknown = site.server.post("/page/photo?engine=mian", b"photo")
    assert (unknown.status, "main" in unknown.error) == (404, True)
    tensors = site.server.post("/page/photo?engine=tensors", b"photo")
    assert (tensors.status, "no preprocessing recipe" in tensors.error) == (400, True)


def test_today_has_25_hours_when_the_clocks_go_back(tmp_path, monkeypatch):
    now = datetime.fromisoformat("2026-10-25T12:10+01:00").timestamp()
    monkeypatch.setattr(today, "time", SimpleNamespace(time=lambda: now))
    times = "2026-10-24T21:59Z", "2026-10-24T22:00Z", "2026-10-25T01:30Z", "2026-10-25T22:59Z"
    with open_hub(tmp_path) as hub:
        store_events(hub, [event(utc=utc) for utc in times])
        day = today.describe_today(hub.store, ZoneInfo("Europe/Paris"))
    assert (len(day["hours"]), day["hours"][day["now"]]) == (25, "2026-10-25T12:00:00+01:00")
    assert day["series"][0]["counts"] == [1, 0, 0, 1, *[0] * 20, 1]
