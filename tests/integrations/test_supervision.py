import sys
from types import SimpleNamespace

import numpy as np
import pytest
import supervision as sv

import evo
from evo.tasks.classify import Prediction
from evo.tasks.detect import Detection

FOUND = [Detection((1, 2, 30, 40), 0.75, 3, "cat"), Detection((5, 6, 7, 8), 0.5, 0, "dog")]


def test_detections_keep_every_field():
    detections = evo.to_supervision(FOUND)
    assert detections.xyxy.tolist() == [[1, 2, 30, 40], [5, 6, 7, 8]]
    assert (detections.confidence.tolist(), detections.class_id.tolist()) == ([0.75, 0.5], [3, 0])
    assert detections[detections.confidence < 0.6]["class_name"].tolist() == ["dog"]
    assert (detections.mask, detections.tracker_id) == (None, None)


def test_a_track_gives_its_id_and_its_detections_mask():
    detection = SimpleNamespace(mask=np.eye(50, dtype=bool), keypoints=np.ones((17, 3)))
    track = SimpleNamespace(id=9, detection=detection, **FOUND[0]._asdict())
    detections = evo.to_supervision([track])
    assert (detections.tracker_id.tolist(), detections.area.tolist()) == ([9], [50])
    assert detections["keypoints"].shape == (1, 17, 3)


@pytest.mark.parametrize("count", [0, 2])
def test_supervisions_own_tools_take_the_result(count):
    detections = evo.to_supervision(FOUND[:count])
    picture = sv.BoxAnnotator().annotate(np.zeros((50, 50, 3), np.uint8), detections)
    assert sv.LabelAnnotator().annotate(picture, detections).any() == bool(count)
    assert len(sv.Detections.merge([detections, evo.to_supervision(FOUND)])) == count + 2


@pytest.mark.parametrize("value", [[Prediction(0, "cat", 0.5)], np.ones(4), None], ids=type)
def test_values_without_boxes_are_refused(value):
    with pytest.raises(evo.ConfigError, match="box"):
        evo.to_supervision(value)


def test_the_missing_package_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "supervision", None)
    with pytest.raises(evo.ConfigError, match=r"pip install .*supervision>=0\.34"):
        evo.to_supervision(FOUND)
