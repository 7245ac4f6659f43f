"""Overload, large bodies, and clients that stall or vanish."""

import contextlib
import gzip
import json

import numpy as np
import pytest

import evo
from evo.serving.http import connections
from evo.serving.http.limits import Limits
from tests import nets
from tests.fakes import HANG, until
from tests.serving.servers import read_reply, serving

PATH = "/v2/models/m/infer"
SMALL = Limits(body_bytes=10_000, json_bytes=5_000, buffered_bytes=15_000)
IMPATIENT = Limits(stall_seconds=0.2)


def body(number):
    x = {"name": "x", "datatype": "FP32", "shape": [1], "data": [number]}
    return json.dumps({"inputs": [x]}).encode()


@pytest.fixture
def send():
    """Starts a request on a socket of its own, which it returns."""
    with contextlib.ExitStack() as stack:

        def start(server, data, length=None):
            connection = stack.enter_context(server.connect())
            head = f"POST {PATH} HTTP/1.1\r\nHost: localhost\r\n"
            connection.sendall(f"{head}Content-Length: {length or len(data)}\r\n\r\n".encode())
            connection.sendall(data)
            return connection

        yield start


@pytest.fixture
def engines(double):
    with evo.Engine(double, backend="onnxruntime") as engine:
        yield {"m": engine}


def test_a_full_queue_is_refused_before_the_body_is_sent(rig, send):
    with serving({"m": rig.engine(max_pending=2)}) as server:
        first, second = send(server, body(1)), send(server, body(2))
        until(lambda: server.inference.pending["m"] == 2)
        reply = read_reply(send(server, b"", length=100))
        assert (reply.status, reply.headers["Retry-After"]) == (429, "1")
        assert "max_pending" in reply.error
        assert server.get("/v2/health/live").status == 200
        rig.cpu.flow()
        assert [read_reply(c).json()["outputs"][0]["data"] for c in (first, second)] == [[2], [4]]
        assert server.post(PATH, body(3)).status == 200


def test_the_frame_of_a_vanished_client_never_runs(rig, send):
    engine = rig.engine()
    with serving({"m": engine}) as server:
        first = send(server, body(1))
        running = rig.cpu.next()
        second = send(server, body(2))
        until(lambda: server.inference.pending["m"] == 2)
        first.close()
        second.close()
        until(lambda: server.inference.pending["m"] == 1)  # a running frame keeps its place
        running.finish()
        until(lambda: server.inference.pending["m"] == server.inference.buffers.held_bytes == 0)
    engine.close()
    assert [call.number for call in rig.cpu.calls] == [1]


def test_a_closed_engine_gives_503(engines):
    with serving(engines) as server:
        engines["m"].close()
        assert server.post(PATH, body(1)).status == 503
        assert server.inference.pending["m"] == 0


def test_large_bodies_are_refused_however_they_come(engines, send):
    with serving(engines, SMALL) as server:
        for reply, limit in [
            (read_reply(send(server, b"", length=10_001)), "10,000"),
            (server.post(PATH, iter([bytes(6000)] * 2)), "10,000"),  # chunked
            (
                server.post(PATH, gzip.compress(bytes(2**22)), {"Content-Encoding": "gzip"}),
                "10,000",
            ),
            (server.post(PATH, body(1).ljust(5001)), "5,000"),
        ]:
            assert (reply.status, limit in reply.error) == (413, True), reply.error
        assert server.post(PATH, iter([body(1), b" " * 100])).status == 200
        until(lambda: server.inference.buffers.held_bytes == 0)


def test_bad_compression_is_named(engines):
    packed = gzip.compress(body(1))
    with serving(engines) as server:
        for data, encoding, status, cause in [
            (packed, "br", 415, "gzip or deflate"),
            (body(1), "gzip", 400, "not valid gzip"),
            (packed[:-4], "gzip", 400, "truncated"),
            (packed + b"more", "gzip", 400, "goes on after"),
        ]:
            reply = server.post(PATH, data, {"Content-Encoding": encoding})
            assert (reply.status, cause in reply.error) == (status, True), reply.error


def test_all_bodies_together_are_bounded_and_freed(engines, send):
    with serving(engines, SMALL) as server:
        buffers = server.inference.buffers
        uploads = [send(server, bytes(7000), length=7400) for _ in range(2)]
        until(lambda: buffers.held_bytes == 14_000)
        reply = server.post(PATH, body(1).ljust(2000))
        assert (reply.status, reply.headers["Retry-After"]) == (429, "1")
        assert server.inference.pending["m"] == 0  # an upload has no place in the queue yet
        for upload in uploads:
            upload.close()
        until(lambda: buffers.held_bytes == 0)
        assert server.post(PATH, body(1).ljust(2000)).status == 200


def test_a_stalled_body_gives_408(engines, send):
    with serving(engines, IMPATIENT) as server:
        reply = read_reply(send(server, b"{", length=100))
        assert (reply.status, "after 1 bytes" in reply.error) == (408, True)
        assert server.inference.buffers.held_bytes == 0


def test_silent_clients_and_endless_headers_are_dropped():
    with serving({}, IMPATIENT) as server, server.connect() as silent, server.connect() as slow:
        slow.sendall(b"GET /v2 HTTP/1.1\r\nHost: localhost\r\nX: ")

        def is_dropped():
            try:
                slow.sendall(b"a")
            except ConnectionError:
                return True
            return False

        until(is_dropped)
        assert silent.recv(1) == b""


def test_a_client_that_reads_no_reply_is_dropped(tmp_path, send):
    text = "g (float[1] x) => (float[m] y) { y = Expand(x, size) }"
    model = nets.save(tmp_path / "wide.onnx", text, size=np.array([2**20]))
    with (
        evo.Engine(model, backend="onnxruntime") as engine,
        serving({"m": engine}, IMPATIENT) as server,
    ):
        send(server, body(0.1))
        until(lambda: server.inference.buffers.held_bytes > 2**24)
        until(lambda: not server.uvicorn.server_state.connections)
        until(lambda: server.inference.buffers.held_bytes == 0)


def test_only_the_requests_past_the_limit_are_refused(engines, send, monkeypatch):
    monkeypatch.setattr(connections, "_STALLED_UPLOAD_S", HANG)
    with serving(engines, Limits(connections=2)) as server:
        first = send(server, body(1)[:-1], length=len(body(1)))
        until(lambda: server.inference.buffers.held_bytes)
        reply = server.get("/v2")
        assert (reply.status, reply.headers["Retry-After"]) == (503, "1")
        assert "limit of 1 requests" in reply.error
        assert server.get("/v2/health/live").status == server.get("/v2/health/ready").status == 200
        first.sendall(body(1)[-1:])
        assert read_reply(first).status == 200


def test_a_stalled_upload_gives_way_when_the_server_is_full(engines, send, monkeypatch):
    monkeypatch.setattr(connections, "_STALLED_UPLOAD_S", 0)
    with serving(engines, Limits(connections=2)) as server:
        stalled = send(server, b"{", length=100)
        until(lambda: server.inference.buffers.held_bytes)
        assert server.get("/v2").status == 200
        assert stalled.recv(1) == b""
        until(lambda: server.inference.buffers.held_bytes == 0)


def test_idle_connections_give_way_and_a_running_request_does_not(rig, send):
    with (
        serving({"m": rig.engine()}, Limits(connections=8)) as server,
        contextlib.ExitStack() as stack,
    ):
        running = send(server, body(1))
        until(lambda: server.inference.pending["m"])
        idle = [stack.enter_context(server.connect()) for _ in range(30)]
        assert server.get("/v2").status == 200
        assert [connection.recv(1) for connection in idle[:24]] == [b""] * 24
        idle[24].sendall(b"GET /v2 HTTP/1.1\r\nHost: localhost\r\n\r\n")
        assert read_reply(idle[24]).status == 200
        rig.cpu.flow()
        assert read_reply(running).json()["outputs"][0]["data"] == [2]


@pytest.mark.parametrize("accepted", ["gzip", "deflate", "gzip, deflate, br"])
def test_replies_are_not_compressed(engines, accepted):
    with serving(engines) as server:
        reply = server.post(PATH, body(1), {"Accept-Encoding": accepted})
    assert "Content-Encoding" not in reply.headers
    assert reply.json()["outputs"][0]["data"] == [2]
