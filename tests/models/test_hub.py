"""hf:// references, with the real huggingface_hub and a hub on loopback."""

import dataclasses
import hashlib
import json
import shutil
from pathlib import Path
from unittest import mock

import huggingface_hub
import onnx
import pytest

import evo
from evo import cache
from evo.backends import registry
from evo.models.builtin import BUILT_IN
from evo.models.lookup import find_model
from tests import nets
from tests.hub import (
    CONFIGS,
    MODEL,
    OUTAGES,
    best,
    export,
    fill_hugging_faces_cache,
    with_english_labels,
)
from tests.hub import hub_on_loopback as hub_on_loopback
from tests.programs import evo_command


@pytest.mark.parametrize("is_mirror", [False, True])
def test_one_opening_downloads_all_into_hugging_faces_cache(hub, tmp_path, is_mirror):
    hub.is_mirror, hub.revisions["main"] = is_mirror, export("bleu")
    evo.Engine(MODEL, backend="onnxruntime").close()
    hub.requests.clear()
    assert (best(MODEL), hub.requests) == ("bleu", [])
    assert find_model(MODEL).path.is_relative_to(tmp_path / "hf")
    assert not (tmp_path / "evo/v1/hub").exists()


@pytest.mark.parametrize("is_mirror", [False, True])
def test_that_a_repository_has_no_json_files_is_cached_too(hub, is_mirror):
    hub.is_mirror = is_mirror
    hub.revisions["main"] = {name: data for name, data in export().items() if name not in CONFIGS}
    for _ in range(2):
        hub.requests.clear()
        with pytest.raises(evo.ConfigError, match="does not say what its task is"):
            best(MODEL)
    assert hub.requests == []


def test_every_json_file_comes_from_the_models_own_commit(hub):
    hub.revisions["main"] |= {"processor_config.json": b"{}"}
    snapshot = find_model(MODEL).path.parents[1]
    hub.revisions["main"] = with_english_labels(export())
    assert best(MODEL) == "rouge"
    assert (snapshot / "processor_config.json").is_file()


def test_a_model_stays_as_it_was_when_its_branch_moves_until_a_cache_is_cleared(hub, tmp_path):
    assert best(MODEL) == "rouge"
    hub.revisions["main"] = export("vert")
    fill_hugging_faces_cache(hub)
    assert best(MODEL) == "rouge"
    shutil.rmtree(tmp_path / "hf")
    assert best(MODEL) == "vert"
    hub.revisions["main"] = export("bleu")
    shutil.rmtree(tmp_path / "evo")
    assert best(MODEL) == "bleu"


@pytest.mark.parametrize("outage", OUTAGES)
def test_what_any_program_downloaded_serves_while_the_hub_is_unavailable(hub, tmp_path, outage):
    hub.revisions |= {"refs/pr/1": export("vert"), "v2": export("bleu")}
    best(MODEL)
    shutil.rmtree(tmp_path / "evo")
    fill_hugging_faces_cache(hub, "refs/pr/1")
    fill_hugging_faces_cache(hub, "v2", without="onnx/more/m.data")
    hub.become(outage)
    assert best(MODEL) == "rouge"
    assert best("hf://me/net@refs/pr/1/onnx/m.onnx") == "vert"
    with pytest.raises(evo.ModelError, match=r"Cannot download onnx/more/m\.data"):
        best("hf://me/net@v2/onnx/m.onnx")
    with pytest.raises(evo.ModelError, match=r"Cannot download other\.onnx from me/net"):
        best("hf://me/net/other.onnx")
    hub.become(None)
    assert best("hf://me/net@v2/onnx/m.onnx") == "bleu"


def test_a_silent_hub_is_waited_for_once(hub, monkeypatch):
    fill_hugging_faces_cache(hub)
    hub.become("silent")
    monkeypatch.setattr("evo.models.hub._PROBE_TIMEOUT_S", 0.2)
    client = huggingface_hub.get_session()
    with mock.patch.object(client, "send", wraps=client.send) as send:
        assert best(MODEL) == best(MODEL) == "rouge"
    assert send.call_count == 1


@pytest.mark.parametrize("missing", CONFIGS)
@pytest.mark.parametrize("outage", [*OUTAGES, "of one file"])
def test_an_outage_is_not_taken_to_mean_that_a_json_file_is_absent(hub, outage, missing):
    fill_hugging_faces_cache(hub, without=missing)
    hub.become(outage)
    hub.broken_file = missing
    with (
        pytest.warns(evo.EvoWarning, match="lacks JSON files .* labels and recipe"),
        pytest.raises(evo.ConfigError, match=r"Cannot download \S*config\.json"),
    ):
        best(MODEL)
    recipe = evo.Preprocess(fit="stretch", mean=0, std=1)
    with pytest.warns(evo.EvoWarning, match="lacks JSON files"):
        evo.Engine(MODEL, preprocess=recipe, postprocess=evo.Classify()).close()
    hub.become(None)
    hub.broken_file = None
    assert best(MODEL) == "rouge"


def test_a_hub_that_answers_comes_before_an_old_snapshot(hub):
    fill_hugging_faces_cache(hub)
    hub.revisions["main"] = export("vert")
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


@pytest.mark.slow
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
