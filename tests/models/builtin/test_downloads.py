"""The models that are published as ONNX files, downloaded from a server on loopback."""

import contextlib
import dataclasses
import hashlib
import http.server
import json
import os
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import huggingface_hub
import pytest

import evo
from evo import cache
from evo.models.builtin import BUILT_IN, downloads
from evo.models.builtin.downloads import WebFile

CONTENT = bytes(range(256)) * 1000


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.path, dict(self.headers)))
        with contextlib.suppress(ConnectionError):
            self.server.answer(self)

    def reply(self, content=b"", status=200, **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *arguments):
        pass


def whole(handler):
    handler.reply(CONTENT, Content_Length=len(CONTENT))


def cut_short(handler):
    handler.reply(CONTENT[:1000], Content_Length=len(CONTENT))


def stalled(handler):
    cut_short(handler)
    handler.server.is_stalled.set()
    handler.server.resume.wait()


def endless(handler):
    handler.reply()
    while True:
        handler.wfile.write(CONTENT)


@pytest.fixture
def server(tmp_path, monkeypatch):
    """A server whose `answer` handles each request, with an empty cache and no proxy."""
    monkeypatch.setenv("EVO_CACHE_DIR", str(tmp_path / "cache"))
    for name in list(os.environ):
        if name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    huggingface_hub.close_session()  # a client reads the proxy settings when it is made
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.answer, server.requests = whole, []
        server.is_stalled, server.resume = threading.Event(), threading.Event()
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.resume.set()
        server.shutdown()
    huggingface_hub.close_session()


@pytest.fixture
def closed_url():
    """The address of a port that is ours, and on which nothing listens."""
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{unused.getsockname()[1]}"


def model_at(url, sha256=None, name="ultraface"):
    file = WebFile(f"{url}/model.onnx", sha256 or hashlib.sha256(CONTENT).hexdigest())
    return dataclasses.replace(BUILT_IN[name], file=file)


def fetch(url):
    return model_at(url).fetch(cache.Lease()).read_bytes()


def start_fetching(url):
    code = f"from tests.models.builtin.test_downloads import *; assert fetch({url!r}) == CONTENT"
    return subprocess.Popen([sys.executable, "-c", code], stderr=subprocess.DEVNULL)


def test_ultraface_passes_its_pinned_checksum_and_finds_the_faces(server, data, monkeypatch):
    server.answer = lambda handler: handler.reply((data / "models/rfb320.onnx").read_bytes())
    pinned = BUILT_IN["ultraface"].file.sha256
    monkeypatch.setitem(BUILT_IN, "ultraface", model_at(server.url, pinned))
    with evo.Engine("ultraface", postprocess="auto", backend="onnxruntime") as engine:
        for name, image in json.loads((data / "faces/rfb320.json").read_text())["images"].items():
            found = engine.infer(data / "faces" / name).value
            assert [face.label for face in found] == ["face"] * len(image["detections"])


def test_yolox_nano_finds_what_its_file_does(server, data, monkeypatch):
    path = data / "models/yolox_nano.onnx"  # another export than the pinned one
    server.answer = lambda handler: handler.reply(path.read_bytes())
    sha256 = hashlib.sha256(path.read_bytes()).hexdigest()
    monkeypatch.setitem(BUILT_IN, "yolox-nano", model_at(server.url, sha256, "yolox-nano"))
    found = []
    for model, task in ("yolox-nano", "auto"), (path, evo.Detect("yolox")):
        with evo.Engine(model, postprocess=task, backend="onnxruntime") as engine:
            found.append(engine.infer(data / "scenes/000000000139.jpg").value)
    assert found[0] == found[1] != []


def test_a_file_is_downloaded_again_only_if_its_copy_is_damaged(server):
    path = model_at(server.url).fetch(cache.Lease())
    assert (fetch(server.url), len(server.requests)) == (CONTENT, 1)
    path.write_bytes(CONTENT[::-1])
    assert (fetch(server.url), len(server.requests)) == (CONTENT, 2)


def test_a_redirect_is_followed_and_the_hub_token_is_not_sent(server, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "secret")
    server.answer = lambda handler: (
        whole(handler) if handler.path == "/moved" else handler.reply(status=302, Location="/moved")
    )
    assert fetch(server.url) == CONTENT
    assert "secret" not in str(server.requests)


def test_a_proxy_is_used(server, closed_url, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", server.url)
    assert fetch(closed_url) == CONTENT
    assert [path for path, _ in server.requests] == [f"{closed_url}/model.onnx"]


def test_progress_is_shown(server, monkeypatch):
    shown = []

    def progress_bar(description):
        shown.append(description)
        return contextlib.nullcontext(shown.append)

    monkeypatch.setattr("evo._util.progress.progress_bar", progress_bar)
    fetch(server.url)
    assert (shown[0], shown[-1]) == ("Downloading model.onnx", 1)


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (lambda handler: handler.reply(status=404), "answered 404 Not Found"),
        (lambda handler: handler.reply(b"<html>Sign in</html>"), "wrong checksum"),
        (lambda handler: handler.reply(status=302, Location="/"), "redirects"),
        (lambda handler: handler.reply(b"x", Content_Length=10**12), "over 16 MB"),
        (endless, "over 16 MB"),
        (cut_short, "Cannot download"),
    ],
)
def test_a_bad_answer_is_named_and_not_kept(server, tmp_path, answer, message):
    server.answer = answer
    with pytest.raises(evo.ModelError, match=message):
        fetch(server.url)
    assert list(tmp_path.rglob("*.onnx")) == []
    server.answer = whole
    assert fetch(server.url) == CONTENT


def test_a_stalled_server_is_given_up_on(server, monkeypatch):
    monkeypatch.setattr(downloads, "_TIMEOUT_S", 0.2)
    server.answer = stalled
    with pytest.raises(evo.ModelError, match="timed out"):
        fetch(server.url)


def test_without_a_connection_the_error_gives_the_url_and_another_way(server, closed_url):
    with pytest.raises(evo.ModelError) as raised:
        fetch(closed_url)
    assert f"Cannot download {closed_url}/model.onnx: " in str(raised.value)
    assert "give its path" in str(raised.value)


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_download_leaves_nothing_and_holds_nobody_up(server, tmp_path, ending):
    server.answer = stalled
    with start_fetching(server.url) as process:
        server.is_stalled.wait()
        process.send_signal(ending)
    assert process.returncode == -ending
    assert list(tmp_path.rglob("*.onnx")) == []
    server.answer = whole
    assert fetch(server.url) == CONTENT


def test_all_who_want_a_model_at_once_share_one_download(server):
    def held(handler):
        server.is_stalled.set()
        server.resume.wait()
        whole(handler)

    server.answer = held
    with start_fetching(server.url) as process, ThreadPoolExecutor() as threads:
        server.is_stalled.wait()
        others = threads.map(fetch, [server.url] * 3)
        server.resume.set()
        assert list(others) == [CONTENT] * 3
    assert (process.returncode, len(server.requests)) == (0, 1)
