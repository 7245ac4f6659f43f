"""Each downloads.zip is the cache that its commit filled from the hub in tests/hub.py.

That hub had export("vert") as main, export("bleu") as refs/pr/1 and export("rouge") as v2.
792c915 opened v2 offline, and so copied it from Hugging Face's cache.
"""

import shutil
from pathlib import Path

import pytest

import evo
from evo import cache
from evo.models.lookup import find_model
from tests import nets
from tests.hub import (
    MODEL,
    OUTAGES,
    RED,
    best,
    commit_of,
    export,
    fill_hugging_faces_cache,
    with_english_labels,
)
from tests.hub import hub_on_loopback as hub_on_loopback


def restore(commit):
    shutil.unpack_archive(Path(__file__).parent / commit / "downloads.zip", cache.root())


def test_a_model_with_its_json_files_opens_without_asking_the_hub(hub):
    restore("792c915")
    assert (best(MODEL), best("hf://me/net@refs/pr/1/onnx/m.onnx")) == ("vert", "bleu")
    assert hub.requests == []


@pytest.mark.parametrize("outage", OUTAGES)
def test_a_model_without_them_opens_offline_and_says_what_it_lacks(hub, outage):
    restore("08c10a6")
    hub.become(outage)
    with pytest.warns(evo.EvoWarning, match="lacks JSON files"):
        engine = evo.Engine(MODEL, preprocess=evo.Preprocess(), postprocess=evo.Classify())
    with engine:
        assert engine.infer(RED).value[0].class_id == 1


def test_it_gets_the_json_files_of_its_own_commit_once(hub):
    restore("08c10a6")
    hub.commits[commit_of(export("vert"))] = export("vert")
    hub.revisions["main"] = with_english_labels(export("bleu"))
    assert best(MODEL) == "vert"
    hub.requests.clear()
    assert (best(MODEL), hub.requests) == ("vert", [])


@pytest.mark.parametrize(
    ("commit", "reference"), [("08c10a6", MODEL), ("792c915", "hf://me/net@v2/onnx/m.onnx")]
)
def test_it_never_gets_those_of_another_commit(hub, commit, reference):
    restore(commit)
    other = export("bleu") | {"onnx/m.onnx": b"another graph"}
    hub.revisions = {"main": other, "v2": other}
    fill_hugging_faces_cache(hub, "v2")
    with pytest.warns(evo.EvoWarning, match="lacks JSON files"), pytest.raises(evo.ConfigError):
        best(reference)


def test_a_copy_from_hugging_faces_cache_finds_its_json_files_there(hub):
    restore("792c915")
    hub.revisions["v2"] = export("rouge")
    fill_hugging_faces_cache(hub, "v2")
    hub.become("switched off")
    assert best("hf://me/net@v2/onnx/m.onnx") == "rouge"


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("resnet18", "7d615c718e2f326211686728614cb627"),
        ("resnet50", "bb57898639400ece52837b7321799dd8"),
        ("detr-resnet50", "e52bd03313a006c85e9012423c1d921f"),
        ("yolox-nano", "8632b2ecadf6447c74b743c3938b2f59"),
        ("ultraface", "dcaf7d9be49a9a5cf03656ecd0020249"),
    ],
)
def test_a_built_in_model_is_found_under_the_key_that_the_releases_gave_it(hub, name, key):
    """The real files are too large to keep here, so a small one takes their place."""
    cache.entry("zoo", key, lambda folder: nets.double(folder / "model.onnx"))
    hub.become("switched off")
    assert find_model(name).path == cache.root() / "v1/zoo" / key / "model.onnx"
