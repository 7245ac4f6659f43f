import json
import pickle
import tracemalloc

import numpy as np
import pytest
from pycocotools import mask as coco

import evo
from evo._util.tensors import TensorSpec
from evo.tasks.context import Context
from evo.tasks.drawing import Canvas
from evo.tasks.task import ModelInfo
from tests.marks import slow
from tests.tasks import exports
from tests.tasks.exports import BOXES, infer, segmenter

# pycocotools' decode calls numpy in a way that numpy 2 deprecates.
pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")


def rectangle(x1, y1, x2, y2):
    mask = np.zeros((320, 640), bool)
    mask[y1:y2, x1:x2] = True
    return mask


@pytest.mark.parametrize("is_dynamic", [False, True])
@pytest.mark.parametrize("layout", ["classic", "end to end"])
def test_each_box_gets_its_own_mask_in_the_frames_pixels(tmp_path, layout, is_dynamic):
    cat, dog = infer(segmenter(tmp_path / "m.onnx", layout, is_dynamic=is_dynamic), evo.Segment())
    assert [(found.class_id, found.label) for found in (cat, dog)] == [(0, "cat"), (1, "dog")]
    assert np.allclose([cat.box, dog.box], BOXES)
    assert cat.mask.dtype == bool and cat.mask is cat.mask
    assert np.array_equal(cat.mask, rectangle(160, 80, 320, 240))
    assert np.array_equal(dog.mask, rectangle(0, 0, 80, 80))


def test_classes_and_score_select_objects(tmp_path):
    model = segmenter(tmp_path / "m.onnx")
    [dog] = infer(model, evo.Segment(classes="dog"))
    assert np.array_equal(dog.mask, rectangle(0, 0, 80, 80))
    assert infer(model, evo.Segment(score=0.99)) == []


def test_a_users_own_postprocess_can_call_it_with_outputs_in_any_order():
    outputs = {"b": exports.prototypes(), "a": exports.table("end to end", (1, 0), (0, 1))}
    cat, _ = evo.Segment(labels=["a", "b"])(outputs, Context(input_size=(64, 64)))
    assert (cat.label, cat.mask.shape, cat.mask.sum()) == ("a", (64, 64), 16 * 16)


def test_records_pickle_without_their_arrays_and_compare_by_pixels(tmp_path):
    cat, dog = infer(segmenter(tmp_path / "a.onnx"), evo.Segment())
    other_cat, other_dog = infer(segmenter(tmp_path / "b.onnx", cat=(-1, 0)), evo.Segment())
    assert cat != other_cat and cat != dog and len({dog, other_dog}) == 1
    for _ in "unread", "read":
        pickled = pickle.dumps(cat)
        assert len(pickled) < exports.prototypes().nbytes
        assert pickle.loads(pickled) == cat
        assert np.array_equal(pickle.loads(pickled).mask, cat.mask)


def test_pycocotools_decodes_the_json(tmp_path):
    value = infer(segmenter(tmp_path / "m.onnx"), evo.Segment())
    rows = json.loads(json.dumps(evo.Segment().to_json(value)))
    assert list(rows[0]) == ["box", "score", "class_id", "label", "mask"]
    for row, found in zip(rows, value, strict=True):
        assert np.array_equal(coco.decode(row["mask"]), found.mask)


def test_drawing_tints_the_mask_and_not_the_rest_of_the_box(tmp_path):
    picture = np.zeros((320, 640, 3), np.uint8)
    evo.Segment().draw(Canvas(picture), infer(segmenter(tmp_path / "m.onnx"), evo.Segment()))
    assert picture[160, 240].any() and not picture[160, 400].any()


def test_300_masks_of_an_8k_frame_need_no_array_of_its_size():
    width, height = 7680, 4320
    corners = np.random.default_rng(0).uniform(0, 4000, (300, 2))
    rows = np.hstack([corners, corners + 200, np.tile([0.9, 0, 0, 1], (300, 1))])
    outputs = {"a": rows[None].astype(np.float32), "b": exports.prototypes()}
    task = evo.Segment()
    tracemalloc.start()
    try:
        value = task(outputs, Context(input_size=(width, height)))
        unread = tracemalloc.get_traced_memory()[1]
        data = task.to_json(value)
        assert task.match(value, value).matched == 300
        read = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert unread < 1e6 and read < width * height / 10
    assert coco.area(data[0]["mask"]) == 200 * 200


@pytest.mark.parametrize(
    "shapes",
    [
        [(1, 84, 2100)],
        [(1, 1000)],
        [(1, 36, 2100), (1, 32, 80, 80)],
        [(1, 116, 2100), (1, 32, 6400)],
    ],
)
def test_other_outputs_are_refused_as_the_engine_opens(shapes):
    outputs = [TensorSpec("y", shape, np.dtype("f")) for shape in shapes]
    with pytest.raises(evo.ConfigError, match=r"Segment expects .* prototypes .* this model gives"):
        evo.Segment().bind(ModelInfo(outputs))


@pytest.mark.parametrize("labels", [None, list(map(str, range(80)))])
@pytest.mark.parametrize("prototypes", [(1, 80, 80, 32), (1, 120, 160, 32), (1, "h", "w", 32)])
def test_prototypes_with_their_channels_last_are_named_as_the_fault(prototypes, labels):
    outputs = [TensorSpec("y", shape, np.dtype("f")) for shape in ((1, 116, 2100), prototypes)]
    with pytest.raises(evo.ConfigError, match=r"channels last.*format=onnx"):
        evo.Segment(labels=labels).bind(ModelInfo(outputs))


@pytest.mark.parametrize("broken", ["weights", "prototypes"])
def test_nan_is_an_error_and_not_an_empty_mask(broken):
    weights, prototypes = (np.nan, 0), exports.prototypes()
    if broken == "prototypes":
        weights, prototypes = (1, 0), prototypes * np.nan
    outputs = {"a": exports.table("end to end", weights, (0, 1)), "b": prototypes}
    with pytest.raises(evo.FrameError, match="NaN"):
        evo.Segment()(outputs, Context(input_size=(64, 64)))


@pytest.mark.parametrize("backend", ["onnxruntime", slow("native")])
def test_masks_match_ultralytics(data, backend):
    pairs = exports.pair_with_references(data, "yolov8n-seg_320", evo.Segment(), backend)
    matched = 0
    for found, wanted in pairs:
        if found:
            mask = coco.decode(coco.frPyObjects(wanted["mask"], *wanted["mask"]["size"])) > 0
            matched += (mask & found.mask).sum() >= 0.9 * (mask | found.mask).sum()
    assert matched >= 0.95 * len(pairs) > 0


def test_further_outputs_are_ignored():
    outputs = {
        "head": np.zeros((1, 66, 8, 8), np.float32),
        "features": np.zeros((1, 64), np.float32),
        "output0": exports.table("end to end", (1, 0), (0, 1)),
        "output1": exports.prototypes(),
    }
    cat, _ = evo.Segment()(outputs, Context(input_size=(64, 64)))
    assert cat.mask.sum() == 16 * 16
    outputs["prototypes"] = outputs.pop("output1")
    with pytest.raises(evo.ConfigError, match="Segment expects"):
        evo.Segment()(outputs, Context(input_size=(64, 64)))
