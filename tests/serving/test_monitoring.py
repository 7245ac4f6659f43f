import asyncio
import contextlib
import http.client
import json

import pytest
from prometheus_client.parser import text_string_to_metric_families

from evo.cameras.event_json import event_fields
from evo.engine.engine import engine_core
from evo.serving.http.limits import DEFAULT_LIMITS
from evo.serving.monitoring.event_stream import find_position, stream_events
from evo.serving.server import service_app
from tests.cameras.stores import event, sql, store_events
from tests.fakes import HANG, until
from tests.serving.servers import Server
from tests.serving.sites import camera, open_site

ODD_NAME = 'a "b"\n\ndata: <c>\\é'


@contextlib.contextmanager
def listen(port, headers=None):
    """Yield an iterator over the messages of /v1/events, each as a dict of its fields."""

    def messages(response):
        fields = {}
        for line in map(bytes.decode, response):
            if line == "\n" and fields:
                yield fields | {"data": json.loads(fields["data"])}
                fields = {}
            elif line[0] not in ":\n":
                name, value = line.removesuffix("\n").split(": ", 1)
                fields[name] = value

    with contextlib.closing(
        http.client.HTTPConnection("127.0.0.1", port, timeout=HANG)
    ) as connection:
        connection.request("GET", "/v1/events", headers=headers or {})
        with connection.getresponse() as response:
            assert response.headers["content-type"].startswith("text/event-stream")
            yield messages(response)


@pytest.fixture
def service(tmp_path):
    with open_site(tmp_path, camera(json.dumps(ODD_NAME), live=False)) as service:
        until(lambda: service.cameras[ODD_NAME].state == "ended")
        until(lambda: service.events.feed.last_seq == 2)
        yield service


@pytest.fixture
def server(service):
    server = Server(service_app(service), DEFAULT_LIMITS)
    yield server
    server.stop()


def crossings(*ids):
    return [event("in", id, source=ODD_NAME, time=1.23456) for id in ids]


def test_a_listener_gets_new_events_as_text_until_the_drain(service, server):
    with listen(server.port) as messages:
        assert next(messages)["event"] == "ready"
        store_events(service.events, crossings(7))
        message = next(messages)
        assert message.keys() == {"id", "data"}
        assert message["data"] == event_fields(crossings(7)[0]) | {"time": 1.235, "seq": 3}
        store_events(service.events, crossings(*range(600)))
        service.drain()
        assert [message["data"]["id"] for message in messages] == list(range(600))


def test_a_listener_that_reconnects_goes_on_or_is_told_what_it_missed(service, server):
    with listen(server.port) as messages:
        resume = {"Last-Event-ID": next(messages)["id"]}
    store_events(service.events, crossings(*range(1500)))  # more than are kept in memory
    with listen(server.port, resume) as messages:
        assert [next(messages)["data"].get("id") for _ in range(1501)] == [None, *range(1500)]
    with listen(server.port, {"Last-Event-ID": "1501"}) as messages:
        assert [next(messages)["data"].get("seq") for _ in range(2)] == [None, 1502]
    sql(service.events.store.path, "DELETE FROM events WHERE seq < 8")
    with listen(server.port, resume) as messages:
        _, missed, first = (next(messages) for _ in range(3))
        assert (missed["event"], missed["data"], first["data"]["id"]) == ("missed", {"count": 5}, 5)
    with listen(server.port, {"Last-Event-ID": "00000000-3"}) as messages:  # of another store
        assert next(messages)["data"] == {"count": None}
    for wrong in "yesterday", f"{service.events.feed.identity}-99999999":
        assert "Last-Event-ID" in server.get("/v1/events", {"Last-Event-ID": wrong}).error
    until(lambda: not service.events.feed._listeners)


def test_a_slow_listener_holds_up_no_other_and_misses_nothing(service):
    async def listen_twice():
        feed = service.events.feed
        slow, quick = (stream_events(feed, find_position(feed, "")) for _ in range(2))
        await anext(slow), await anext(quick)
        for number in range(10):
            store_events(service.events, crossings(number))
            assert f'"id": {number}' in await anext(quick)
        service.drain()
        assert [text async for text in quick] == []
        return "".join([text async for text in slow])

    assert asyncio.run(listen_twice()).count("\ndata: ") == 10


def test_metrics_parse_and_count_frames_devices_and_refusals(service, server):
    assert server.get("/metrics", {"Origin": "http://elsewhere.invalid"}).status == 403
    for number in range(3):
        assert server.post(f"/v1/engines/unknown{number}/predict", b"x").status == 404
    assert server.post("/v1/engines/dogs/predict", b"no image").status == 400
    engine_core(service.engines["spare"]).bindings[0].failing = True
    text = server.get("/metrics").body.decode()
    values = {
        (sample.name.removeprefix("evo_"), *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }
    by_backend = {
        key[1]: value for key, value in values.items() if key[0] == "backend_frames_total"
    }
    assert by_backend == service.engines["dogs"].stats().devices["CPU"].backends
    assert "unknown" not in text
    assert "_created" not in text
    expected = {
        ("engine_frames_total", "dogs", "completed"): 38,
        ("engine_queued_frames", "dogs"): 0,
        ("device_frames_total", "CPU", "dogs", "false"): 38,
        ("device_latency_seconds_count", "CPU", "dogs", "false"): 38,
        ("device_up", "CPU", "dogs", "false"): 1,
        ("device_up", "GPU", "spare", "true"): 0,
        ("camera_frames_total", ODD_NAME): 38,
        ("camera_dropped_frames_total", ODD_NAME): 0,
        ("zone_occupancy", ODD_NAME, "yard"): 0,
        ("zone_stay_seconds_count", ODD_NAME, "yard"): 1,
        ("zone_stay_seconds_sum", ODD_NAME, "yard"): 29,
        ("store_up",): 1,
        ("store_lost_events_total",): 0,
        ("http_refused_requests_total", "forbidden"): 1,
        ("http_refused_requests_total", "not_found"): 3,
        ("http_refused_requests_total", "bad_request"): 1,
    }
    assert {key: values.get(key) for key in expected} == expected
