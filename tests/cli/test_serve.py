import contextlib
import http.client
import io
import json
import os
import re
import signal
import socket
import subprocess
import sys

import pytest
from PIL import Image

from tests.fakes import HANG
from tests.programs import evo_command, run
from tests.serving.servers import read_reply
from tests.serving.sites import camera, write_site
from tests.serving.test_monitoring import listen
from tests.test_reload import edit

TIME = r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d[+-]\d\d:\d\d"


@pytest.fixture(autouse=True)
def no_token(monkeypatch):
    monkeypatch.delenv("EVO_API_TOKEN", raising=False)


@pytest.fixture
def photo():
    file = io.BytesIO()
    Image.new("RGB", (640, 320), "lime").save(file, "PNG")
    return file.getvalue()


@contextlib.contextmanager
def serve(*arguments, **variables):
    """Yield the command's process and its port."""
    command = [sys.executable, "-m", "evo", "serve", *map(str, arguments), "--port", "0"]
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, env=os.environ | variables
    ) as process:
        try:
            yield process, int(wait_for(process, "Serving").rpartition(":")[2])
        finally:
            process.kill()


def wait_for(process, text):
    return next(line for line in process.stderr if text in line)


def predict(port, engine, body, headers=None):
    with contextlib.closing(
        http.client.HTTPConnection("127.0.0.1", port, timeout=HANG)
    ) as connection:
        connection.request("POST", f"/v1/engines/{engine}/predict", body, headers or {})
        response = connection.getresponse()
        return response.status, json.load(response)


def test_a_model_is_served_by_its_name_with_its_flags_and_the_token(colours, photo):
    with serve(colours, "--top", 1, "--color", "rgb", EVO_API_TOKEN="sesame\n") as (process, port):
        assert predict(port, "colours", photo)[0] == 401
        _, row = predict(port, "colours", photo, {"Authorization": "Bearer sesame"})
        assert [entry["label"] for entry in row["value"]] == ["green"]
        process.terminate()
        assert process.wait(HANG) == 0


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGHUP")
def test_sighup_reloads_and_sigterm_drains(tmp_path, photo):
    config = write_site(tmp_path)
    with serve("--config", config) as (process, port), listen(port) as messages:
        edit(config, "engines.dogs", "engines.dogs.")
        process.send_signal(signal.SIGHUP)
        assert "site.toml" in wait_for(process, "The reload failed")
        assert predict(port, "dogs", photo)[0] == 200

        write_site(tmp_path, camera("door"))
        process.send_signal(signal.SIGHUP)
        assert re.fullmatch(
            f"{TIME} Reloaded: added camera 'door'.\n", wait_for(process, "Reloaded")
        )
        assert [next(messages)["data"].get("kind") for _ in range(2)] == [None, "enter"]

        with socket.create_connection(("127.0.0.1", port), HANG) as upload:
            upload.sendall(
                b"POST /v1/engines/dogs/predict HTTP/1.1\r\nHost: localhost\r\n"
                b"Expect: 100-continue\r\nContent-Length: %d\r\n\r\n" % len(photo)
            )
            assert upload.recv(100).startswith(b"HTTP/1.1 100")
            process.terminate()
            assert [message["data"]["kind"] for message in messages] == ["leave"]
            upload.sendall(photo)
            assert read_reply(upload).json()["value"][0]["label"] == "dog"
        assert process.wait(HANG) == 0
        assert re.fullmatch(f"{TIME} Draining.*\n{TIME} Stopped.\n", process.stderr.read())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Give a model or --config"),
        (["gone.onnx", "--host", "0.0.0.0"], "Set EVO_API_TOKEN"),  # refused before it listens
        (["gone.onnx", "--port", "0"], "gone.onnx does not exist"),
    ],
)
def test_bad_arguments_are_explained(arguments, message):
    done = evo_command("serve", *arguments)
    assert (done.returncode, message in done.stderr) == (2, True), done.stderr


def test_a_busy_port_is_explained(colours):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        done = evo_command("serve", colours, "--port", busy.getsockname()[1])
    assert (done.returncode, "choose another --port" in done.stderr) == (2, True)


@pytest.mark.parametrize("module", ["fastapi", "prometheus_client"])
def test_a_missing_extra_is_explained(module):
    code = f"import sys; sys.modules[{module!r}] = None; from evo.cli import main; main()"
    done = run("-c", code, "serve", "gone.onnx", "--port", 0)
    assert (done.returncode, "`serve` extra" in done.stderr) == (2, True), done.stderr


@pytest.mark.slow
def test_a_clients_bad_form_stays_out_of_the_log(colours):
    with serve(colours, "--scale", 1, "--backend", "onnxruntime") as (process, port):
        status, _ = predict(port, colours.stem, b"x", {"Content-Type": "multipart/form-data"})
        process.terminate()
        assert (status, "boundary" in process.stderr.read()) == (400, False)
