import base64
import io
import json
import subprocess
import sys

import pytest
import urllib3
from PIL import Image

import evo
from tests.serving.servers import serving

PATH = "/v1/engines/colours/predict"


def picture(kind="PNG"):
    file = io.BytesIO()
    Image.new("RGB", (64, 48), (10, 250, 30)).save(file, kind)
    return file.getvalue()


def post_form(server, fields):
    body, content_type = urllib3.encode_multipart_formdata(fields)
    return server.post(PATH, body, {"Content-Type": content_type})


def leak(outputs, context):
    raise ValueError("hunter2")


@pytest.fixture
def server(colours):
    settings = {"preprocess": evo.Preprocess(), "backend": "onnxruntime"}
    with (
        evo.Engine(colours, postprocess=evo.Classify(), **settings) as engine,
        evo.Engine(colours, postprocess=leak, **settings) as broken,
        evo.Engine(colours, backend="onnxruntime") as bare,
        serving({"colours": engine, "bare": bare, "broken": broken}) as server,
    ):
        yield server


def test_the_row_is_the_commands(server, colours, tmp_path):
    (tmp_path / "a.png").write_bytes(picture())
    command = [sys.executable, "-m", "evo", "run", colours, "a.png", "--json", "--task", "classify"]
    command += ["--scale", str(1 / 255), "--backend", "onnxruntime"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    expected = json.loads(done.stdout)
    row = post_form(server, {"note": "x", "any": ("a.png", picture())}).json()
    assert row.pop("timing").keys() == expected.pop("timing").keys()
    assert row == expected


@pytest.mark.parametrize("kind", [None, "application/x-www-form-urlencoded", "image/png"])
def test_a_body_is_read_by_its_content(server, kind):
    row = server.post(PATH, picture("JPEG"), {"Content-Type": kind} if kind else {}).json()
    assert (row["source"], row["value"][0]["label"]) == ("upload", "green")


def test_a_file_name_is_only_text(server):
    name = "../<b>\N{SNOWMAN}.png"
    reply = post_form(server, {"file": (name, picture())})
    assert (reply.json()["source"], reply.headers["Content-Type"]) == (name, "application/json")


def test_bad_uploads_name_their_cause(server, tmp_path):
    (tmp_path / "a.png").write_bytes(picture())
    curl = {"Content-Type": "application/x-www-form-urlencoded"}
    form = {"Content-Type": "multipart/form-data; boundary=b"}
    for reply, cause in [
        (server.post(PATH, b""), "empty"),
        (server.post(PATH, str(tmp_path / "a.png")), "opens no path or URL"),
        (server.post(PATH, base64.b64encode(picture("BMP"))), "no base64"),
        (server.post(f"{PATH}?top=3", picture()), "no query"),
        (server.post(PATH, b"\xff" * 99), "not a JPEG, PNG"),
        (server.post(PATH, picture().replace(b"\n", b""), curl), "use --data-binary"),
        (server.post(PATH, picture()[:-40]), "truncated or damaged"),
        (server.post("/v1/engines/bare/predict", picture()), "no preprocessing recipe"),
        (post_form(server, {"file": str(tmp_path / "a.png")}), "no whole file"),
        (post_form(server, {"file": ("a.png", b"")}), "empty"),
        (post_form(server, [("file", ("a.png", picture()))] * 2), "several files"),
        (post_form(server, [("a", "b")] * 200), "more than 100 fields"),
        (server.post(PATH, picture(), form), "form"),
        (server.post(PATH, picture(), {"Content-Type": "multipart/form-data"}), "boundary"),
    ]:
        assert (reply.status, cause in reply.error) == (400, True), reply.error
    assert "curl" not in server.post(PATH, picture()[:-40], curl).error  # -d did not damage it
    assert server.post("/v1/engines/color/predict", picture()).status == 404
    assert server.get(PATH).status == 405


def test_a_failing_task_is_logged_and_not_quoted(server, caplog):
    reply = server.post("/v1/engines/broken/predict", picture())
    assert (reply.status, reply.error) == (500, "ValueError in the server; its log has the cause.")
    assert server.post(PATH, picture()).status == 200
    assert "hunter2" in caplog.text
