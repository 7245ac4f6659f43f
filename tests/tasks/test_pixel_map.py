import base64
import json

import cv2
import numpy as np
import pytest

import evo
from evo._util.tensors import TensorSpec
from evo.tasks.drawing import Canvas
from evo.tasks.task import ModelInfo
from tests import nets

# Red above on the left, green above on the right, and blue below.
REGIONS = np.full((40, 80), 2)
REGIONS[:20, :40], REGIONS[:20, 40:] = 0, 1
FRAME = evo.Frame(np.eye(3, dtype=np.uint8)[REGIONS] * 255, "rgb")
HALVED = "half = AveragePool<kernel_shape=[2,2], strides=[2,2]>(x)"
RED = f"{HALVED} red = Gather<axis=1>(half, zero)"


def save(folder, output, body):
    text = f"g (float[1,3,40,40] x) => ({output}) {{ {body} }}"
    constants = {"zero": np.array([0]), "half_way": np.float32(0.5), "gain": np.float32(40)}
    return nets.save(folder / "m.onnx", text, {"names": "{0: 'r', 1: 'g', 2: 'b'}"}, **constants)


def open_map(path, fit="letterbox"):
    recipe = evo.Preprocess(fit=fit)
    return evo.Engine(path, preprocess=recipe, postprocess=evo.PixelMap(), backend="onnxruntime")


def decode(record):
    png = np.frombuffer(base64.b64decode(record["png"]), np.uint8)
    return cv2.imdecode(png, cv2.IMREAD_UNCHANGED)


@pytest.mark.parametrize("fit", ["stretch", "letterbox", "center-crop"])
@pytest.mark.parametrize(
    ("output", "body"),
    [
        ("float[1,3,20,20] half", HALVED),
        ("float[1,20,20,3] y", f"{HALVED} y = Transpose<perm=[0,2,3,1]>(half)"),
        ("int64[1,20,20] y", f"{HALVED} y = ArgMax<axis=1, keepdims=0>(half)"),
    ],
)
def test_classes_come_back_in_the_frames_pixels(tmp_path, fit, output, body):
    expected = REGIONS.copy()
    if fit == "center-crop":
        expected[:, :20] = expected[:, 60:] = -1
    with open_map(save(tmp_path, output, body), fit) as engine:
        classes = engine.infer(FRAME).value
    assert classes.dtype == np.int32
    np.testing.assert_array_equal(classes, expected)


@pytest.mark.parametrize(("name", "last"), [("y", "Sigmoid(steep)"), ("logits", "Identity(steep)")])
def test_a_sigmoid_or_one_logit_is_a_matte(tmp_path, name, last):
    body = f"{RED} centred = Sub(red, half_way) steep = Mul(centred, gain) {name} = {last}"
    with open_map(save(tmp_path, f"float[1,1,20,20] {name}", body), "center-crop") as engine:
        matte = engine.infer(FRAME).value
    expected = REGIONS == 0
    expected[:, :20] = False
    np.testing.assert_array_equal(matte > 0.5, expected)
    assert (matte.dtype, matte.min(), matte.max()) == (np.float32, 0, pytest.approx(1))


def test_other_single_channels_keep_their_values_and_are_nan_where_cropped(tmp_path):
    path = save(tmp_path, "float[1,1,20,20] y", f"{RED} y = Mul(red, gain)")
    with open_map(path, "center-crop") as engine:
        depth = engine.infer(FRAME).value
    np.testing.assert_allclose(depth[5, [10, 25, 55, 70]], [np.nan, 40, 0, np.nan])
    record = json.loads(json.dumps(evo.PixelMap().to_json(depth), allow_nan=False))
    assert (record["kind"], record["min"], record["max"]) == ("depth", 0, 40)
    assert decode(record)[5, [10, 25, 55]].tolist() == [0, 65_535, 1]


@pytest.mark.parametrize("shape", [(1, 5000), (5000, 1), (1, 1)])
@pytest.mark.parametrize("fit", ["letterbox", "center-crop"])
def test_a_picture_of_any_shape_gets_a_map_of_that_shape(tmp_path, shape, fit):
    green = evo.Frame(np.full((*shape, 3), (0, 255, 0), np.uint8), "rgb")
    with open_map(save(tmp_path, "float[1,3,40,40] y", "y = Relu(x)"), fit) as engine:
        classes = engine.infer(green).value
    assert classes.shape == shape
    assert set(np.unique(classes)) - {-1} == {1}


def test_classes_are_stored_without_loss():
    pa = pytest.importorskip("pyarrow")
    task = evo.PixelMap(labels=list("rgb"))
    record = task.to_json(REGIONS)
    np.testing.assert_array_equal(decode(record), REGIONS)
    assert task.describe(record) == "b 50%, r 25%, g 25%"
    assert pa.array([record], task.arrow_type())[0].as_py()["classes"] == record["classes"]
    assert decode(evo.PixelMap().to_json(np.array([[300, -1]]))).tolist() == [[300, 65_535]]


def test_drawing_hides_only_a_mattes_background():
    picture = np.zeros((40, 80, 3), np.uint8)
    evo.PixelMap().draw(Canvas(picture), (REGIONS == 0).astype(np.float32))
    np.testing.assert_array_equal(picture.any(axis=2), REGIONS != 0)


@pytest.mark.parametrize(
    ("value", "reference", "expected"),
    [
        ([[0, 0, 1, 0]], [[0, 0, 1, 2]], (1, 2)),
        ([[0, 0.2, 0.9, 0.1]], [[0, 0, 1, 0.8]], (1, 2)),
        ([[0, 10.4, 5, np.nan]], [[0, 10, 6, np.nan]], (2, 3)),
    ],
)
def test_agreement_leaves_out_shared_background(value, reference, expected):
    matches = evo.PixelMap().match(np.array(value), np.array(reference))
    assert (matches.matched, matches.expected) == expected


def test_outputs_that_hold_no_map_are_an_error(colours):
    with pytest.raises(evo.ConfigError, match="a height and a width"):
        open_map(colours)
    with pytest.raises(evo.FrameError, match="NaN"):
        evo.PixelMap()({"y": np.full((1, 4, 4), np.nan)})


def test_a_numbered_label_file_without_the_background_fits_the_models_classes(tmp_path):
    (tmp_path / "labels.txt").write_text("1 road\n2 car\n")
    task = evo.PixelMap(labels=tmp_path / "labels.txt")
    path = save(tmp_path, "float[1,3,20,20] half", HALVED)
    with evo.Engine(
        path, preprocess=evo.Preprocess(), postprocess=task, backend="onnxruntime"
    ) as engine:
        assert np.unique(engine.infer(FRAME).value).tolist() == [0, 1, 2]


def test_a_detectors_table_is_not_read_as_depth(tmp_path):
    text = "g (float[1,6,84] x) => (float[1,6,84] output0) { output0 = Relu(x) }"
    path = nets.save(tmp_path / "m.onnx", text, {"task": "detect"})
    with pytest.raises(evo.ConfigError, match=r"not a map.*task is .detect."):
        evo.Engine(path, postprocess=evo.PixelMap())


@pytest.mark.parametrize(
    ("image", "scores"),
    [
        ((1, 3, 40, 80), (1, 5, 20, 40)),
        ((1, 3, 40, 80), (1, 20, 40, 5)),
        ((1, 40, 80, 3), (1, 5, 20, 40)),
        ((1, 3, 40, 80), (5, 20, 40)),
        (("n", 3, "h", "w"), ("n", 5, "h", "w")),
        ((1, 3, "h", "w"), (1, None, None, 5)),
        ((1, 3, "h", "w"), (1, 20, 20, 5)),
    ],
)
def test_a_wrong_label_count_is_refused_as_the_engine_opens(image, scores):
    model = ModelInfo(*([TensorSpec("t", shape, np.dtype("f"))] for shape in (scores, image)))
    assert evo.PixelMap(labels=list("abcde")).bind(model).labels == tuple("abcde")
    with pytest.raises(evo.ConfigError, match="2 labels for the model's 5 classes"):
        evo.PixelMap(labels=["a", "b"]).bind(model)


def test_a_class_count_that_only_a_frame_shows_is_checked_then():
    model = ModelInfo([TensorSpec("y", (1, "c", 20, 20), np.dtype("f"))])
    task = evo.PixelMap(labels=["a", "b"]).bind(model)
    with pytest.raises(evo.FrameError, match="2 labels for the model's 5 classes"):
        task({"y": np.zeros((1, 5, 20, 20), np.float32)})
