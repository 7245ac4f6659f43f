import math
import pickle

import numpy as np
import pytest

import evo
from evo.tasks import rotated_nms
from evo.tasks.rotated_nms import rotated_suppression
from tests.tasks import exports

# In the frame, the cat is 320 by 160 around (320, 160) before it is turned.
TURNED_CAT = [(240, 0), (496, 192), (400, 320), (144, 128)]
ANGLE = math.atan2(3, 4)


@pytest.mark.parametrize("is_dynamic", [False, True])
@pytest.mark.parametrize("layout", ["classic", "end to end"])
def test_corners_are_in_the_frames_pixels(tmp_path, layout, is_dynamic):
    model = exports.orienter(tmp_path / "m.onnx", layout, ANGLE, is_dynamic)
    cat, dog = exports.infer(model, "auto")
    np.testing.assert_allclose(cat.corners, TURNED_CAT, atol=1e-3)
    assert (*cat.box, cat.angle) == pytest.approx((144, 0, 496, 320, ANGLE), abs=1e-3)
    assert (cat.label, dog.label, dog.box) == ("cat", "dog", exports.BOXES[1])
    assert pickle.loads(pickle.dumps(cat)) == cat != dog


@pytest.mark.parametrize("turn", [-2, -1, 0, 1, 2, 3])
def test_every_spelling_of_a_box_gives_one_angle(tmp_path, turn):
    sides = (16, 32) if turn % 2 else (32, 16)
    row = [32, 32, *sides, 0.9, 0, ANGLE + turn * math.pi / 2]
    model = exports.save(tmp_path / "m.onnx", [np.float32([[row]])], exports.METADATA)
    [cat] = exports.infer(model, evo.DetectOriented())
    assert cat.angle == pytest.approx(ANGLE, abs=1e-5)
    np.testing.assert_allclose(cat.corners, TURNED_CAT, atol=1e-3)


def test_crossing_boxes_survive_though_their_upright_boxes_are_the_same(tmp_path):
    rows = [[32, 32, 24, 4, 0.9, 0, 0.78], [32, 32, 24, 4, 0.8, 0, -0.78]]
    rows += [[32, 32, 24, 4, 0.7, 0, 0.8]] + [[0] * 7] * (exports.ANCHORS - 3)
    model = exports.save(tmp_path / "m.onnx", [np.float32(rows).T[None]], exports.METADATA)
    found = exports.infer(model, evo.DetectOriented())
    assert [each.angle for each in found] == pytest.approx([0.78, -0.78])


@pytest.mark.parametrize(
    ("other", "overlap"),  # as Ultralytics 8.4.190 measures it
    [
        ((50, 50, 60, 10, 0.1), 0.8003),
        ((50, 50, 60, 10, 0.5), 0.3532),
        ((58, 52, 50, 14, 0.05), 0.6810),
    ],
)
def test_the_overlap_is_probiou_within_a_class(other, overlap):
    boxes, same = np.array([(50, 50, 60, 10, 0), other]), np.zeros(2, int)
    assert rotated_suppression(boxes, overlap - 0.001, same).tolist() == [0]
    assert rotated_suppression(boxes, overlap + 0.001, same).tolist() == [0, 1]
    assert rotated_suppression(boxes, 0, np.arange(2)).tolist() == [0, 1]


@pytest.mark.parametrize("iou", [0, 0.3, 0.7, 1])
def test_the_spatial_index_changes_nothing(monkeypatch, iou):
    random = np.random.default_rng(0)
    boxes = random.uniform((0, 0, -2, -2, -1), (200, 200, 60, 60, 3), (600, 5))
    class_ids = random.integers(2, size=600)
    with_tree = rotated_suppression(boxes, iou, class_ids)
    monkeypatch.setattr(rotated_nms, "_MAX_BOXES_WITHOUT_TREE", 600)
    assert with_tree.tolist() == rotated_suppression(boxes, iou, class_ids).tolist()
    assert (len(with_tree) == 600) == (iou == 1)


def test_a_track_keeps_its_corners_and_draws_them(tmp_path):
    found = exports.infer(exports.orienter(tmp_path / "m.onnx", cat=ANGLE), "auto")
    tracker = evo.Tracker()
    for step in range(5):
        tracks = tracker.update(found, step / 10)
    assert tracks[0].detection is found[0]
    for value in found[:1], tracks[:1]:
        drawn = evo.draw(exports.WIDE, value).to_array("rgb").any(axis=2)
        assert drawn[224, 272] and not drawn[310, 144]  # on a turned side, and on an upright one


def test_supervision_gets_the_corners(tmp_path):
    pytest.importorskip("supervision")
    found = exports.infer(exports.orienter(tmp_path / "m.onnx"), "auto")
    assert evo.to_supervision(found).data["xyxyxyxy"].shape == (2, 4, 2)
