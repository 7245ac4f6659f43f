import pickle

import numpy as np
import pytest

import evo
from evo._util.tensors import TensorSpec
from evo.tasks.context import Context
from evo.tasks.drawing import Canvas
from evo.tasks.outputs import specs_of
from evo.tasks.pose import PosedDetection
from evo.tasks.task import ModelInfo
from tests.marks import slow
from tests.tasks import exports
from tests.tasks.exports import BOXES, infer, poser


def bind(shape, **metadata):
    return evo.Pose().bind(ModelInfo([TensorSpec("y", shape, np.dtype("f"))], metadata=metadata))


@pytest.mark.parametrize("is_dynamic", [False, True])
@pytest.mark.parametrize("layout", ["classic", "end to end"])
def test_each_box_gets_its_own_keypoints_in_the_frames_pixels(tmp_path, layout, is_dynamic):
    cat, dog = infer(poser(tmp_path / "m.onnx", layout, is_dynamic=is_dynamic), evo.Pose())
    assert [(found.class_id, found.label) for found in (cat, dog)] == [(0, "cat"), (1, "dog")]
    assert np.allclose([cat.box, dog.box], BOXES)
    assert np.allclose(cat.keypoints, [[200, 140, 0.9], [400, 200, 0.2]])
    assert not dog.keypoints.any()  # clipped to the frame


@pytest.mark.parametrize("layout", ["classic", "end to end"])
def test_keypoints_without_a_confidence_get_one(tmp_path, layout):
    cat, _ = infer(poser(tmp_path / "m.onnx", layout, [(20, 30), (40, 36), (30, 30)]), evo.Pose())
    assert np.allclose(cat.keypoints, [[200, 140, 1], [400, 200, 1], [300, 140, 1]])


def test_records_pickle_and_compare_by_their_keypoints(tmp_path):
    cat, dog = infer(poser(tmp_path / "a.onnx"), evo.Pose())
    other_cat, other_dog = infer(poser(tmp_path / "b.onnx", cat=[(9, 9, 1), (9, 9, 1)]), evo.Pose())
    assert pickle.loads(pickle.dumps([cat, dog])) == [cat, dog]
    assert cat != other_cat and len({dog, other_dog}) == 1


def test_only_cocos_layout_is_read_without_kpt_shape():
    assert bind((1, 56, 8400))._keypoint_shape == bind((1, 300, 57))._keypoint_shape == (17, 3)
    with pytest.raises(evo.ConfigError, match="metadata has no kpt_shape"):
        bind((1, 84, 8400))


def test_a_detector_with_as_many_rows_as_cocos_layout_is_not_read_as_a_pose():
    scores = np.zeros((1, 56, exports.ANCHORS), np.float32)
    scores[0, :5, 0] = 32, 32, 16, 16, 0.9
    scores[0, :4, 1:] = 8
    with pytest.raises(evo.FrameError, match="class scores"):
        evo.Pose()({"y": scores}, Context(input_size=(64, 64)))


@pytest.mark.parametrize("text", ["17", "[17, 4]", "[0, 3]", "[17.5, 3]", ""])
def test_a_bad_kpt_shape_is_named(text):
    with pytest.raises(evo.ConfigError, match="kpt_shape is"):
        bind((1, 56, 8400), kpt_shape=text)


def test_a_kpt_shape_that_the_output_cannot_hold_is_refused():
    with pytest.raises(evo.ConfigError, match="Pose expects"):
        bind((1, 56, 8400), kpt_shape="[21, 3]")


def test_coordinates_in_place_of_confidences_are_an_error(tmp_path):
    with pytest.raises(evo.FrameError, match="confidences are not probabilities"):
        infer(poser(tmp_path / "m.onnx", cat=[(20, 30, 40)]), evo.Pose())


def test_only_confident_keypoints_are_drawn_and_joined():
    keypoints = np.tile([100.0, 150, 0.1], (17, 1))
    keypoints[[5, 6]] = (50, 50, 0.9), (150, 50, 0.9)  # the shoulders
    picture = np.zeros((200, 200, 3), np.uint8)
    canvas = Canvas(picture)
    PosedDetection((0, 0, 199, 199), 0.9, 0, "person", keypoints).draw(canvas)
    canvas.finish()
    assert picture[50, 100].any() and not picture[70:190, 10:190].any()


@pytest.mark.parametrize("backend", ["onnxruntime", slow("native")])
def test_keypoints_match_ultralytics(data, backend):
    pairs = exports.pair_with_references(data, "yolo11n-pose", evo.Pose(), backend)
    matched = 0
    for found, wanted in pairs:
        if found:
            keypoints = np.array(wanted["keypoints"])
            errors = abs(found.keypoints - keypoints)
            is_confident = keypoints[:, 2] > 0.5
            matched += (errors[is_confident, :2] <= 1.5).all() and (errors[:, 2] < 0.02).all()
    assert matched >= 0.95 * len(pairs) > 0


def test_further_outputs_are_ignored():
    outputs = {
        "head": np.zeros((1, 66, 8, 8), np.float32),
        "y": exports.table("end to end", (20, 30, 1), (5, 6, 1)),
    }
    task = evo.Pose().bind(ModelInfo(specs_of(outputs), metadata={"kpt_shape": "[1, 3]"}))
    cat, _ = task(outputs, Context(input_size=(64, 64)))
    assert cat.keypoints.tolist() == [[20, 30, 1]]


@pytest.mark.parametrize("keypoint_unit", [1, 64])
def test_an_export_for_tensorflow_lite_gives_fractions(tmp_path, keypoint_unit):
    cat = np.array([(20, 30, 0.9), (40, 36, 0.2)])
    expected = exports.infer(exports.poser(tmp_path / "pixels.onnx", cat=cat), evo.Pose())
    cat[:, :2] /= keypoint_unit
    table = exports.table("classic", cat.ravel(), np.zeros(6))
    table[:, :4] /= 64
    metadata = exports.METADATA | {"task": "pose", "kpt_shape": "[2, 3]"}
    found = exports.infer(exports.save(tmp_path / "m.onnx", [table], metadata), evo.Pose())
    assert found == expected
