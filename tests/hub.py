"""A Hugging Face hub on loopback, for the real huggingface_hub to talk to."""

import hashlib
import http.server
import json
import os
import socket
import threading
from types import SimpleNamespace
from urllib.parse import unquote

import huggingface_hub
import numpy as np
import onnx
import pytest
from huggingface_hub import constants
from PIL import Image

import evo
from tests import nets

REPO, MODEL = "me/net", "hf://me/net/onnx/m.onnx"
CONFIG = {
    "model_type": "vit",
    "architectures": ["ViTForImageClassification"],
    "image_size": 8,
    "id2label": {"0": "rouge", "1": "vert", "2": "bleu"},
}
CONFIGS = {
    "config.json": json.dumps(CONFIG).encode(),
    "preprocessor_config.json": b'{"image_mean": [0, 0, 0], "image_std": [1, 1, 1], "size": 8}',
}
RED = Image.new("RGB", (8, 8), "red")
OUTAGES = ["switched off", "unreachable", "failing"]


def export(winner="rouge", folder="onnx/"):
    """Return the files of a classifier whose two data files decide which label wins."""
    text = """g (float[1,3,8,8] x) => (float[1,3] logits) {
        means = ReduceMean<axes=[2,3], keepdims=0>(x)
        scaled = MatMul(means, gain)
        logits = Add(scaled, bias) }"""
    bias = nets.floats(*[4 * (label == winner) for label in CONFIG["id2label"].values()])
    model = nets.parse(text, gain=np.eye(3, dtype=np.float32), bias=bias)
    files = {}
    for tensor, location in zip(model.graph.initializer, ["m.data", "more/m.data"], strict=True):
        files[folder + location] = tensor.raw_data
        onnx.external_data_helper.set_external_data(tensor, location)
        tensor.ClearField("raw_data")
    return {f"{folder}m.onnx": model.SerializeToString(), **files, **CONFIGS}


def with_english_labels(files):
    config = CONFIG | {"id2label": {"0": "red", "1": "green", "2": "blue"}}
    return files | {"config.json": json.dumps(config).encode()}


def commit_of(files):
    return hashlib.sha1(repr(files).encode()).hexdigest()


class Handler(http.server.BaseHTTPRequestHandler):
    """Serves /OWNER/NAME/resolve/REVISION/FILE from the server's `revisions`."""

    def do_HEAD(self):
        self.server.requests.append(self.path)
        revision, _, name = self.path.partition("/resolve/")[2].partition("/")
        commits = self.server.commits
        commits |= {commit_of(files): files for files in self.server.revisions.values()}
        files = (commits | self.server.revisions).get(unquote(revision))
        content = (files or {}).get(unquote(name))
        status = self.server.status or (404 if content is None else 200)
        status = 500 if unquote(name) == self.server.broken_file else status
        self.send_response(status)
        if status == 404 and not self.server.is_mirror:
            self.send_header("X-Error-Code", "EntryNotFound" if files else "RevisionNotFound")
        content = content if status == 200 else b""
        is_commit = len(revision) == 40
        self.send_header("X-Repo-Commit", revision if is_commit else commit_of(files))
        self.send_header("ETag", f'"{hashlib.sha256(content).hexdigest()}"')
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        return content

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *arguments):
        pass


@pytest.fixture(name="hub")
def hub_on_loopback(tmp_path, monkeypatch):
    """A hub whose `main` has a classifier. Evo's cache and Hugging Face's are both empty."""

    def point_at(port):
        url = f"http://127.0.0.1:{port}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)

    def become(outage):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", outage == "switched off")
        point_at(closed.getsockname()[1] if outage == "unreachable" else server.server_port)
        if outage == "silent":
            closed.listen()
            point_at(closed.getsockname()[1])
        server.status = 503 if outage == "failing" else None

    monkeypatch.setenv("EVO_CACHE_DIR", str(tmp_path / "evo"))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hf"))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr("huggingface_hub.utils._http.time", SimpleNamespace(sleep=lambda _: None))
    monkeypatch.setattr("evo.models.hub._silent_until", {})
    for name in list(os.environ):
        if name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    huggingface_hub.close_session()  # a client reads the proxy settings when it is made
    with (
        socket.socket() as closed,
        http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server,
    ):
        closed.bind(("127.0.0.1", 0))  # a port that is ours, and on which nothing listens
        server.revisions, server.requests = {"main": export()}, []
        server.become, server.is_mirror = become, False
        server.commits, server.broken_file = {}, None
        become(None)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()
    huggingface_hub.close_session()


def fill_hugging_faces_cache(hub, revision="main", without=None, repo=REPO):
    """Download a revision as other programs do, and return its snapshot's folder."""
    for name in hub.revisions[revision].keys() - {without}:
        path = huggingface_hub.hf_hub_download(repo, name, revision=revision)
    return path.removesuffix(name)


def best(model, devices="FP32:CPU", backend="onnxruntime"):
    with evo.Engine(model, devices, postprocess="auto", backend=backend) as engine:
        return engine.infer(RED).value[0].label
