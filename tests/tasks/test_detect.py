import json

import av
import numpy as np
import pytest

import evo
from tests import nets
from tests.clips import flat
from tests.nets import floats

NAMES = {"names": "{0: 'cat', 1: 'dog', 2: 'emu'}", "task": "detect", "imgsz": "[64, 64]"}
# Centre, size and class scores: a cat, its weaker double, a dog in the same place, a faint emu.
ROWS = floats(
    [32, 32, 16, 8, 0.9, 0, 0],
    [33, 32, 16, 8, 0.8, 0, 0],
    [32, 32, 16, 8, 0, 0.7, 0],
    [10, 30, 4, 4, 0, 0, 0.1],
)
TABLES = {
    "yolov8": ROWS.T,
    "yolov5": np.insert(ROWS, 4, 1, axis=1),
    "end to end": floats([24, 28, 40, 36, 0.9, 0], [24, 28, 40, 36, 0.7, 1], [0, 0, 0, 0, 0, 0]),
}
WIDE = evo.Frame(flat(0, 640, 320), "rgb")


def fixed(folder, table, metadata=NAMES):
    """A model of any input size whose output is always `table`."""
    text = f"""g (float[1,3,h,w] x) => (float[1,{table.shape[0]},{table.shape[1]}] y) {{
        low = ReduceMin<keepdims=0>(x)
        zero = Sub(low, low)
        y = Add(table, zero) }}"""
    return nets.save(folder / "m.onnx", text, metadata, table=table[None])


def detections(model, task, x=WIDE, **settings):
    with evo.Engine(model, postprocess=task, **settings) as engine:
        return engine.infer(x).value


def assert_match(found, expected, pixels, score):
    assert len(found) == len(expected)
    for wanted in expected:
        match = min(found, key=lambda each: abs(np.subtract(each.box, wanted["box"])).max())
        assert match.box == pytest.approx(wanted["box"], abs=pixels)
        assert match.score == pytest.approx(wanted["score"], abs=score)
        assert (match.class_id, match.label) == (wanted["class_id"], wanted.get("label", "face"))


@pytest.mark.usefixtures("no_compiling")
def test_yolox_finds_the_recorded_boxes(data):
    expected, video = (
        json.loads((data / "video/cars.yolox.json").read_text()),
        data / "video/cars.mp4",
    )
    task = evo.Detect("yolox")
    with (
        evo.Engine(data / "models/yolox_nano.onnx", postprocess=task) as engine,
        av.open(video) as file,
    ):
        for frame, picture in zip(evo.open_source(video), file.decode(video=0), strict=True):
            if boxes := expected["frames"].pop(str(frame.index), None):
                same_pixels = evo.Frame(picture.to_ndarray(format="bgr24"), "bgr")
                assert_match(engine.infer(same_pixels).value, boxes, 0.05, 0.001)
                assert_match(engine.infer(frame).value, boxes, 1, 0.03)
    assert expected["frames"] == {}


@pytest.mark.usefixtures("no_compiling")
def test_ultraface_finds_the_recorded_boxes(data):
    for name, image in json.loads((data / "faces/rfb320.json").read_text())["images"].items():
        found = detections(
            data / "models/rfb320.onnx", evo.Detect("ultraface"), data / "faces" / name
        )
        assert_match(found, image["detections"], 0.05, 0.001)


@pytest.mark.parametrize("decoder", ["yolov5", "yolov8", "ultraface"])
@pytest.mark.usefixtures("no_compiling")
def test_the_wrong_decoder_is_an_error(data, decoder):
    with pytest.raises(evo.EvoError, match="decoder"):
        detections(data / "models/yolox_nano.onnx", evo.Detect(decoder))


@pytest.mark.parametrize("kind", TABLES)
def test_ultralytics_layouts(tmp_path, kind):
    found = detections(
        fixed(tmp_path, TABLES[kind]), evo.Detect(kind if "yolo" in kind else "yolov8")
    )
    assert json.loads(json.dumps([each._asdict() for each in found])) == [
        {"box": [240, 120, 400, 200], "score": pytest.approx(0.9), "class_id": 0, "label": "cat"},
        {"box": [240, 120, 400, 200], "score": pytest.approx(0.7), "class_id": 1, "label": "dog"},
    ]


@pytest.mark.parametrize(
    ("fit", "box"), [("stretch", (240, 140, 400, 180)), ("center-crop", (280, 140, 360, 180))]
)
def test_boxes_are_in_source_pixels_for_every_fit(tmp_path, fit, box):
    model, recipe = fixed(tmp_path, ROWS.T), evo.Preprocess(fit=fit)
    assert detections(model, evo.Detect("yolov8"), preprocess=recipe)[0].box == box


@pytest.mark.parametrize(
    ("settings", "labels"),
    [
        ({"score": 0.05}, ["cat", "dog", "emu"]),
        ({"score": 0.95}, []),
        ({"iou": 0.95}, ["cat", "cat", "dog"]),
        ({"classes": ["dog"]}, ["dog"]),
        ({"classes": 0, "labels": ["a", "b", "c"]}, ["a"]),
    ],
)
def test_settings(tmp_path, settings, labels):
    found = detections(fixed(tmp_path, ROWS.T), evo.Detect("yolov8", **settings))
    assert [each.label for each in found] == labels


def test_a_users_decoder_gets_thresholds_suppression_and_mapping(tmp_path):
    def decode(outputs, context):
        return [[0, 0, 8, 8], [0, 0, 8, 9], [9, 9, 20, 20]], [0.5, 0.6, 0.1], [2, 2, 0]

    recipe = evo.Preprocess(width=64, height=32)
    found = detections(fixed(tmp_path, ROWS.T), evo.Detect(decode), preprocess=recipe)
    assert found == [((0, 0, 80, 90), 0.6, 2, "emu")]


@pytest.mark.parametrize(
    ("table", "metadata", "settings", "message"),
    [
        (ROWS.T, NAMES, {"classes": ["dgo"]}, "did you mean 'dog'"),
        (ROWS.T, NAMES, {"classes": [3]}, "from 0 to 2"),
        (ROWS.T, NAMES, {"labels": ["a"]}, "1 label for the model's 3 classes"),
        (ROWS.T, NAMES, {"score": 50}, "score must be"),
        (ROWS.T, NAMES | {"task": "pose"}, {}, "task is 'pose'"),
        (ROWS.T * np.float32("nan"), NAMES, {}, "NaN"),
    ],
)
def test_mistakes(tmp_path, table, metadata, settings, message):
    with pytest.raises(evo.EvoError, match=message):
        detections(fixed(tmp_path, table, metadata), evo.Detect("yolov8", **settings))


def test_a_stored_recipe_overrides_only_its_own_fields_of_the_decoders(tmp_path):
    stored = {"evo.preprocess": '{"version": 1, "fields": {"color": "bgr"}}'}
    found = detections(fixed(tmp_path, ROWS.T, NAMES | stored), evo.Detect("yolov8"))
    assert found[0].box == (240, 120, 400, 200)  # letterboxed, not stretched
