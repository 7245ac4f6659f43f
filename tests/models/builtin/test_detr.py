"""The DETR graph that Evo builds, against what Transformers finds with the same weights."""

import json

import numpy as np
import pytest
from PIL import Image

import evo
from samples.photos import COFFEE


@pytest.fixture
def engine(built_in):
    # Below the reference's 0.7, so that an object just above that cannot fall out.
    task = evo.Detect("detr", score=0.69)
    with evo.Engine(built_in("detr-resnet50"), postprocess=task) as engine:
        yield engine


@pytest.fixture(scope="module")
def reference(data):
    return json.loads((data / "models/detr-resnet50.json").read_text())


def assert_match(found, expected, size, pixels, score):
    unmatched = list(found)
    for wanted in expected:
        box = np.clip(wanted["box"], 0, size * 2)
        nearest = min(unmatched, key=lambda detection: np.abs(detection.box - box).max())
        unmatched.remove(nearest)
        assert (nearest.class_id, nearest.label) == (wanted["class_id"], wanted["label"])
        assert nearest.box == pytest.approx(box, abs=pixels)
        assert nearest.score == pytest.approx(wanted["score"], abs=score)
    assert [extra for extra in unmatched if extra.score > 0.7 + score] == []


@pytest.mark.slow
def test_it_finds_what_transformers_finds(data, engine, reference):
    """Evo's resizing is within a level of Pillow's, which moves a few uncertain boxes."""
    for name, expected in reference.items():
        with Image.open(data / "scenes" / name) as photo:
            size = photo.size
        found = engine.infer(data / "scenes" / name).value
        assert_match(found, expected, size, pixels=3, score=0.01)


@pytest.mark.slow
def test_the_same_pixels_give_the_same_boxes(data, engine, reference):
    name = "000000000632.jpg"
    with Image.open(data / "scenes" / name) as photo:
        resized = photo.resize((1060, 800), Image.Resampling.BILINEAR)
        scales = np.divide(resized.size * 2, photo.size * 2)
    expected = [wanted | {"box": wanted["box"] * scales} for wanted in reference[name]]
    assert_match(engine.infer(resized).value, expected, resized.size, pixels=0.05, score=0.001)


def test_its_size_is_not_known_at_opening(engine):
    assert "size is not known at opening" in str(engine.plan)


def test_it_knows_its_task_and_takes_a_smaller_size(built_in):
    small = evo.Preprocess(short_side=320)
    with evo.Engine(built_in("detr-resnet50"), preprocess=small, postprocess="auto") as engine:
        assert {"cup", "spoon"} <= {found.label for found in engine.infer(COFFEE).value}
