import asyncio
import contextlib
import http.client
import json

import pytest
from prometheus_client.parser import text_string_to_metric_families

from evo.cameras.tracking.events import Event
from evo.engine.engine import engine_core
from evo.serving.http.limits import DEFAULT_LIMITS
from evo.serving.monitoring.event_log import KEPT_EVENTS, EventLog
from evo.serving.monitoring.routes import stream_events
from evo.serving.server import service_app
from tests.fakes import HANG, until
from tests.serving.servers import Server
from tests.serving.sites import camera, open_site

ODD_NAME = 'a "b"\n\ndata: <c>\\é'


def events(*ids):
    return [Event(ODD_NAME, 1.23456, "yard", "enter", id, "dog") for id in ids]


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
        yield service


@pytest.fixture
def server(service):
    server = Server(service_app(service), DEFAULT_LIMITS)
    yield server
    server.stop()


def test_a_listener_gets_new_events_as_text_until_the_drain(service, server):
    with listen(server.port) as messages:
        assert next(messages)["event"] == "ready"
        service.events.publish(events(7))
        message = next(messages)
        assert message.keys() == {"id", "data"}
        assert message["data"] == events(7)[0]._replace(time=1.235)._asdict()
        service.events.publish(events(*range(600)))
        service.drain()
        assert [message["data"]["id"] for message in messages] == list(range(600))


def test_a_listener_that_reconnects_goes_on_or_is_told_what_it_missed(service, server):
    with listen(server.port) as messages:
        resume = {"Last-Event-ID": next(messages)["id"]}
    service.events.publish(events(0))
    with listen(server.port, resume) as messages:
        assert [next(messages)["data"].get("id") for _ in range(2)] == [None, 0]
    service.events.publish(events(*range(1, KEPT_EVENTS + 5)))
    with listen(server.port, resume) as messages:
        _, missed, first = (next(messages) for _ in range(3))
        assert (missed["event"], missed["data"], first["data"]["id"]) == ("missed", {"count": 5}, 5)
    with listen(server.port, {"Last-Event-ID": "00000000-3"}) as messages:  # before a restart
        assert next(messages)["data"] == {"count": None}
    for wrong in "yesterday", f"{service.events.run}-99999999":
        assert "Last-Event-ID" in server.get("/v1/events", {"Last-Event-ID": wrong}).error
    until(lambda: not service.events._listeners)


def test_a_slow_listener_holds_up_no_other_and_is_told_what_it_missed():
    async def listen_twice():
        log = EventLog(kept=3)
        slow, quick = stream_events(log, 0, False), stream_events(log, 0, False)
        await anext(slow), await anext(quick)
        for number in range(10):
            log.publish(events(number))
            assert f'"id": {number}' in await anext(quick)
        log.close()
        assert [text async for text in quick] == []
        return "".join([text async for text in slow])

    missed, *rest = asyncio.run(listen_twice()).strip().split("\n\n")
    assert (missed.splitlines()[0], missed.splitlines()[2]) == (
        "event: missed",
        'data: {"count": 7}',
    )
    assert len(rest) == 3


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
        ("http_refused_requests_total", "forbidden"): 1,
        ("http_refused_requests_total", "not_found"): 3,
        ("http_refused_requests_total", "bad_request"): 1,
    }
    assert {key: values.get(key) for key in expected} == expected
