"""Servers that die, hang, are busy or refuse a request."""

import contextlib
import os
import shutil
import socket
import ssl
import subprocess
import sys
import traceback
from pathlib import Path

import numpy as np
import pytest

import evo
from evo.backends.remote import session
from evo.serving.http.limits import Limits
from tests import nets
from tests.backends.remote.scripted import ScriptedServer, reply
from tests.fakes import HANG, until
from tests.nets import floats
from tests.programs import python
from tests.serving.servers import serving

ROOT = Path(__file__).parents[3]
SERVER = """
import socket, sys, uvicorn, evo
from evo.serving.app import create_app
from tests.serving.servers import FixedEngines
app = create_app(FixedEngines({"m": evo.Engine(sys.argv[1])}))
listener = socket.create_server(("127.0.0.1", int(sys.argv[2])))
print(listener.getsockname()[1], flush=True)
uvicorn.Server(uvicorn.Config(app, log_level="error")).run([listener])
"""


@contextlib.contextmanager
def server_process(model, port=0):
    command = [sys.executable, "-c", SERVER, model, str(port)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=ROOT) as process:
        try:
            yield process, int(process.stdout.readline())
        finally:
            process.kill()


def edge(engine):
    return engine.stats().devices["EDGE"]


def hang(handler):
    """Answer nothing until the client hangs up."""
    handler.rfile.read(1)
    handler.server.client_left.set()


@pytest.mark.slow
def test_no_frame_is_lost_when_the_server_is_killed_and_it_is_used_again(open_engine, double):
    with server_process(double) as (process, port):
        url = f"http://127.0.0.1:{port}/v2/models/m"
        with open_engine("FP32:EDGE,CPU", url, run_mode="throughput") as engine:

            def frames():
                number = 0
                while not edge(engine).set_aside:
                    if edge(engine).frames >= 20:
                        process.kill()
                    yield floats(number)
                    number += 1
                sent.append(number)

            sent = []
            found = [result.outputs["y"][0] for result in engine.map(frames())]
            assert found == [2 * number for number in range(sent[0])]
            process.wait()
            with server_process(double, port):
                until(lambda: not edge(engine).set_aside)
                assert "EDGE" in {engine.infer(floats(1)).device for _ in range(2)}


def test_a_server_that_is_down_at_opening_is_set_aside_and_probed(server, open_engine, tmp_path):
    model = nets.identity(tmp_path / "fixed.onnx", [1])
    server.metadata = reply({"error": "loading"}, 503)
    with open_engine("FP32:EDGE,CPU", model=model) as engine:
        assert edge(engine).set_aside and '503 "loading"' in str(engine.plan)
        assert engine.infer(floats(1)).device == "CPU"
        server.describe()
        until(lambda: not edge(engine).set_aside)


def test_a_refused_connection_fails_frames_only_if_there_is_no_other_device(open_engine):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unused.getsockname()[1]}/v2/models/m"
        with open_engine("FP32:EDGE,CPU", url) as engine:
            assert engine.infer(floats(1)).device == "CPU" and edge(engine).set_aside
        with open_engine(remote=url) as engine, pytest.raises(evo.DeviceError, match="refused"):
            engine.infer(floats(1))


def test_a_silent_server_does_not_hold_up_opening(open_engine, monkeypatch):
    monkeypatch.setattr(session, "CHECK_TIMEOUT_S", 0.05)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}/v2/models/m"
        with open_engine(remote=url) as engine:
            assert "did not answer in time" in str(engine.plan)


def test_a_timeout_hangs_up_and_moves_the_frame(server, open_engine):
    server.script.append(hang)
    with open_engine("FP32:EDGE,CPU", device_timeout=1) as engine:
        assert engine.infer(floats(1)).device == "CPU"
        assert server.client_left.wait(HANG)


def test_closing_stops_a_call(server, open_engine):
    server.script.append(hang)
    engine = open_engine(device_timeout=1000)
    future = engine.submit(floats(1))
    until(server.inferences)
    engine.close(timeout=0)
    assert isinstance(future.exception(HANG), evo.EngineClosedError)
    assert server.client_left.wait(HANG)


def test_a_busy_server_is_asked_again(server, open_engine):
    server.script.extend([reply({}, 429, Retry_After=0), reply(b"<html>", 503)])
    with open_engine() as engine:
        assert engine.infer(floats(1)).outputs["y"] == [2]
        assert (edge(engine).errors, server.inferences()) == (0, 3)


def test_a_long_retry_after_moves_the_frame_at_once(server, open_engine):
    server.script.append(reply({}, 429, Retry_After=3600))
    with open_engine("FP32:EDGE,CPU") as engine:
        assert engine.infer(floats(1)).device == "CPU"


def test_a_connection_is_kept_and_one_that_the_server_closed_is_no_failure(server, open_engine):
    with open_engine() as engine:
        for _ in range(3):
            engine.infer(floats(1))
        assert len(server.connections) == 1
        server.hang_up()
        assert engine.infer(floats(4)).outputs["y"] == [8]
        server.script.append(reply(b"", 408, Connection="close"))
        assert engine.infer(floats(5)).outputs["y"] == [10]
        assert (edge(engine).errors, len(server.connections)) == (0, 3)


@pytest.mark.parametrize("status", [400, 401, 404, 422, 500])
def test_a_good_frame_that_the_server_refuses_goes_elsewhere(server, open_engine, status):
    server.script.append(reply({"error": "no"}, status))
    with open_engine("FP32:EDGE,CPU") as engine:
        assert engine.infer(floats(1)).device == "CPU" and edge(engine).errors == 1


def test_a_bad_or_huge_frame_does_not_count_against_the_server(open_engine, tmp_path):
    text = "g (int64[n] x) => (float[n] y) <float[2] table = {5, 6}> { y = Gather(table, x) }"
    model = nets.save(tmp_path / "lookup.onnx", text)
    with evo.Engine(model) as served, serving({"m": served}, Limits(body_bytes=1000)) as real:
        url = f"{real.url}/v2/models/m"
        with open_engine("FP32:EDGE,CPU", url, model, dispatch="priority") as engine:
            with pytest.raises(evo.FrameError, match="cannot run"):
                engine.infer(np.array([7]))
            with pytest.raises(evo.FrameError, match="413"):
                engine.infer(np.zeros(2**21, np.int64))
            assert engine.infer(np.array([1])).device == "EDGE" and edge(engine).errors == 0


def test_a_wrong_token_or_model_is_an_error_at_opening(open_engine, double, monkeypatch):
    with evo.Engine(double) as served, serving({"m": served}, token="right-token") as real:
        remote = {"url": f"{real.url}/v2/models/m", "token_env": "EDGE_TOKEN"}
        monkeypatch.delenv("EDGE_TOKEN", raising=False)
        with pytest.raises(evo.ConfigError, match=r"EDGE: .*token_env names is not set"):
            open_engine(remote=remote)
        monkeypatch.setenv("EDGE_TOKEN", "wrong-token")
        with pytest.raises(evo.DeviceError, match=r"401.*Check the token"):
            open_engine("FP32:CPU,EDGE", remote)
        monkeypatch.setenv("EDGE_TOKEN", "right-token\n")
        with pytest.raises(evo.DeviceError, match=r"404.*Check the model's name"):
            open_engine(remote=remote | {"url": remote["url"] + "x"})
        with open_engine(remote=remote) as engine:
            assert engine.infer(floats(1)).outputs["y"] == [2]


@pytest.mark.parametrize("in_url", [False, True])
def test_the_servers_text_is_short_printable_and_holds_no_secret(
    server, open_engine, monkeypatch, in_url
):
    def echo(handler):
        text = f"{handler.headers['Authorization']} s3cret/ \x1b[2J\n{'long ' * 10_000}"
        handler.wfile.write(reply({"error": text}, 403))

    monkeypatch.setenv("EDGE_TOKEN", "s3cret/")
    remote = {"url": server.url, "token_env": "EDGE_TOKEN"}
    server.script.append(echo)
    with open_engine(
        remote=server.url.replace("//", "//me:s3cret%2F@") if in_url else remote
    ) as engine:
        with pytest.raises(evo.DeviceError) as caught:
            engine.infer(floats(1))
        shown = "".join(traceback.format_exception(caught.value)) + repr(engine.plan)
    sent = server.requests[-1][1]["Authorization"]
    assert sent == ("Basic bWU6czNjcmV0Lw==" if in_url else "Bearer s3cret/")
    assert "s3cret" not in shown and sent.split()[1] not in shown
    assert str(caught.value).isprintable() and len(str(caught.value)) < 500


def test_redirects_and_proxies_get_nothing(server, open_engine, monkeypatch):
    with ScriptedServer() as other:
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{other.server_port}")
        server.script.append(reply(b"", 307, Location=f"{other.url}/infer"))
        with open_engine() as engine, pytest.raises(evo.DeviceError, match="not followed"):
            engine.infer(floats(1))
        assert not other.connections


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_https_needs_a_trusted_certificate(open_engine, tmp_path, monkeypatch):
    command = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key -out cert -subj /CN=test"
    names = "-addext", "subjectAltName=IP:127.0.0.1"
    subprocess.run([*command.split(), *names], cwd=tmp_path, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "cert", tmp_path / "key")
    with ScriptedServer(tls) as secure:
        with pytest.raises(evo.DeviceError, match="not trusted"):
            open_engine(remote=secure.url)
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert"))
        with open_engine(remote=secure.url) as engine:
            secure.hang_up()
            assert engine.infer(floats(1)).outputs["y"] == [2]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_uses_its_own_connection_and_leaves_the_parents(server, double):
    printed = python(f"""
        import os, sys, numpy, evo
        def open_engine():
            runtime = evo.Runtime(remotes={{"EDGE": {server.url!r}}})
            return evo.Engine({str(double)!r}, "FP32:EDGE", runtime=runtime)
        engine = open_engine()
        if os.fork():
            os.wait()
        else:
            engine.close()
            engine = open_engine()
        print(engine.infer(numpy.ones(1, "f")).outputs["y"])
    """)
    assert (printed, len(server.connections)) == ("[2.]\n[2.]\n", 2)


def test_a_gateways_path_is_not_shown(server, open_engine):
    server.script.append(reply({}, 403))
    with open_engine(remote=server.url.replace("/v2/", "/s3cret/v2/")) as engine:
        with pytest.raises(evo.DeviceError, match=f"127.0.0.1:{server.server_port}") as caught:
            engine.infer(floats(1))
        assert "s3cret" not in f"{caught.value} {engine.plan!r}"
    assert server.requests[0][0] == "/s3cret/v2/models/m"
