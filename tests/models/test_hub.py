"""hf:// references, with the real huggingface_hub and a hub on loopback."""

import dataclasses
import hashlib
import http.server
import json
import os
import socket
import threading
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import unquote

import huggingface_hub
import numpy as np
import onnx
import pytest
from huggingface_hub import constants
from PIL import Image

import evo
from evo import cache
from evo.backends import registry
from evo.models.builtin import BUILT_IN
from evo.models.lookup import find_model
from tests import nets
from tests.programs import evo_command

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


def commit_of(files):
    return hashlib.sha1(repr(files).encode()).hexdigest()


class Handler(http.server.BaseHTTPRequestHandler):
    """Serves /OWNER/NAME/resolve/REVISION/FILE from the server's `revisions`."""

    def do_HEAD(self):
        self.server.requests.append(self.path)
        revision, _, name = self.path.partition("/resolve/")[2].partition("/")
        files = self.server.revisions.get(unquote(revision))
        content = (files or {}).get(unquote(name))
        status = self.server.status or (404 if content is None else 200)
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


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A hub whose `main` has a classifier. Evo's cache and Hugging Face's are both empty."""

    def point_at(port):
        url = f"http://127.0.0.1:{port}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)

    def become(outage):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", outage == "switched off")
        point_at(closed.getsockname()[1] if outage == "unreachable" else server.server_port)
        server.status = 503 if outage == "failing" else None

    monkeypatch.setenv("EVO_CACHE_DIR", str(tmp_path / "evo"))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hf"))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr("huggingface_hub.utils._http.time", SimpleNamespace(sleep=lambda _: None))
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


@pytest.mark.parametrize("is_mirror", [False, True])
def test_one_opening_caches_the_data_and_the_json_files(hub, is_mirror):
    hub.is_mirror, hub.revisions["main"] = is_mirror, export("bleu")
    find_model(MODEL)
    hub.requests.clear()
    assert (best(MODEL), hub.requests) == ("bleu", [])


def test_that_a_repository_has_no_json_files_is_cached_too(hub):
    hub.revisions["main"] = {name: data for name, data in export().items() if name not in CONFIGS}
    find_model(MODEL)
    hub.requests.clear()
    with pytest.raises(evo.ConfigError, match="does not say what its task is"):
        best(MODEL)
    assert hub.requests == []


@pytest.mark.parametrize("outage", OUTAGES)
def test_either_cache_serves_while_the_hub_is_unavailable(hub, outage):
    hub.revisions |= {"refs/pr/1": export("vert"), "v2": export("bleu")}
    find_model(MODEL)
    fill_hugging_faces_cache(hub, "refs/pr/1")
    fill_hugging_faces_cache(hub, "v2", without="onnx/more/m.data")
    hub.become(outage)
    assert best(MODEL) == "rouge"
    assert best("hf://me/net@refs/pr/1/onnx/m.onnx") == "vert"
    with pytest.raises(evo.ModelError, match=r"onnx/more/m\.data .* lacks this file"):
        best("hf://me/net@v2/onnx/m.onnx")
    with pytest.raises(evo.ModelError, match=r"Cannot download other\.onnx from me/net"):
        best("hf://me/net/other.onnx")
    hub.become(None)
    assert best("hf://me/net@v2/onnx/m.onnx") == "bleu"


def test_an_outage_is_not_taken_to_mean_that_a_json_file_is_absent(hub):
    fill_hugging_faces_cache(hub, without="config.json")
    hub.become("failing")
    find_model(MODEL)
    with pytest.raises(evo.EvoError, match=r"Cannot download config\.json"):
        best(MODEL)
    hub.become(None)
    assert best(MODEL) == "rouge"


def test_a_hub_that_answers_comes_before_an_old_snapshot(hub):
    fill_hugging_faces_cache(hub)
    hub.revisions["main"], hub.status = export("vert"), 403
    with pytest.raises(evo.ModelError, match="Cannot download"):
        best(MODEL)
    hub.status = None
    assert best(MODEL) == "vert"


@pytest.mark.parametrize("outage", OUTAGES)
def test_a_built_in_models_files_come_from_hugging_faces_cache(hub, tmp_path, outage):
    checksum = hashlib.sha256(CONFIGS["config.json"]).hexdigest()
    file = dataclasses.replace(BUILT_IN["resnet18"].labels, sha256=checksum)
    hub.revisions[file.revision] = CONFIGS
    fill_hugging_faces_cache(hub, file.revision, repo=file.repo)
    hub.become(outage)
    assert file.download(tmp_path / "scratch").read_bytes() == CONFIGS["config.json"]


def test_a_download_with_the_wrong_checksum_is_discarded(hub, tmp_path):
    hub.revisions[BUILT_IN["resnet18"].labels.revision] = CONFIGS
    with pytest.raises(evo.ModelError, match="wrong checksum"):
        BUILT_IN["resnet18"].fetch(cache.Lease())
    assert list(tmp_path.rglob("config.json")) == []


@pytest.mark.parametrize(
    ("spelling", "revision", "folder"),
    [
        ("refs/pr/1", "refs/pr/1", ""),
        ("refs/pr/12", "refs/pr/12", "onnx/"),
        ("refs%2Fpr%2F1", "refs/pr/1", "onnx/"),
        ("refs/convert/onnx", "refs/convert/onnx", ""),
        ("feature%2ffast", "feature/fast", ""),
        ("v1.0", "v1.0", "pr/1/"),
        ("v1.0", "v1.0", "a%2Fb@c/"),
        ("refs", "refs", "pr/1/"),
    ],
)
def test_a_revision_is_spelt_as_in_hugging_faces_file_system(hub, spelling, revision, folder):
    files = export("vert", folder)
    hub.revisions["refs/pr/1"] = export("bleu", "")
    hub.revisions[revision] = files | {folder + name: data for name, data in CONFIGS.items()}
    reference = f"hf://me/net@{spelling}/{folder}m.onnx"
    assert best(reference) == "vert"
    hub.requests.clear()
    assert (best(reference), hub.requests) == ("vert", [])


@pytest.mark.parametrize("rest", ["@..%2Fa/m.onnx", "@%2Fa/m.onnx", "@/m.onnx", "/../m.onnx"])
def test_a_malformed_reference_is_not_sent_to_the_hub(hub, rest):
    with pytest.raises(evo.ModelError, match="is not of the form"):
        find_model(f"hf://me/net{rest}")
    assert hub.requests == []


def test_a_snapshots_path_opens_everywhere(hub, tmp_path):
    hub.revisions["main"] = export("bleu")
    model = f"{fill_hugging_faces_cache(hub)}onnx/m.onnx"
    # The client moves large files on into a store that all repositories share.
    for name in "m.onnx", "m.data":
        blob = Path(model).with_name(name).resolve()
        assert blob.parent == tmp_path / "hf/models--me--net/blobs"
        shared = tmp_path / "hf/blobs" / blob.name[:2] / blob.name
        shared.parent.mkdir(parents=True)
        blob.symlink_to(blob.rename(shared))
    for backend in registry.installed_for("CPU"):
        assert best(model, backend=backend) == "bleu"
    assert best(model, "FP16:MYRIAD") == "bleu"
    assert "MatMul" in json.loads(evo_command("inspect", model, "--json").stdout)["operators"]
    with pytest.warns(evo.EvoWarning, match="Without sample frames"):
        evo.convert(model, "FP16", tmp_path / "half.onnx", postprocess="auto")
    assert best(tmp_path / "half.onnx") == "bleu"
    copy = find_model(model).copy_to(tmp_path / "copy")  # for a graph that cannot be optimised
    assert onnx.load(copy).graph.initializer[1].raw_data == nets.floats(0, 0, 4).tobytes()


def test_a_snapshots_link_may_not_lead_out_of_the_cache(hub, tmp_path):
    model = f"{fill_hugging_faces_cache(hub)}onnx/m.onnx"
    blob = next(tmp_path.glob("hf/*/snapshots/*/onnx/m.data")).resolve()
    blob.symlink_to(blob.rename(tmp_path / "elsewhere"))
    with pytest.raises(evo.ModelError, match="outside its own folder, by the link"):
        find_model(model)
