import cv2
import numpy as np
import pytest
from PIL import Image
from skimage import data as photos

import evo
from evo._util.tensors import TensorSpec
from evo.frames.preprocessor import Preprocessor
from evo.tasks.context import Context
from tests import nets

CAT = photos.chelsea()  # 451x300


def bound(shape=(1, 3, 32, 48), dtype="float32", **recipe):
    return Preprocessor(evo.Preprocess(**recipe), [TensorSpec("x", shape, np.dtype(dtype))])


def pixels(picture, **recipe):
    return bound((1, 32, 48, 3), "uint8", **recipe)(evo.Frame(picture, "rgb"))[0][0]


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("shape", [(1, 3, 32, 48), ("n", 32, 48, 3), (3, 32, 48)])
def test_the_value_follows_the_formula_in_any_layout(shape, dtype):
    mean, std = np.array([0.1, 0.2, 0.3]), np.array([0.5, 0.6, 0.7])
    tensor, _ = bound(shape, dtype, color="bgr", mean=mean, std=std)(evo.Frame(CAT, "rgb"))
    expected = (cv2.resize(CAT, (48, 32))[..., ::-1] / 255 - mean) / std
    expected = expected if shape[-1] == 3 else expected.transpose(2, 0, 1)
    assert (tensor.dtype, tensor.ndim) == (dtype, len(shape))
    np.testing.assert_allclose(tensor.squeeze(), expected.astype(dtype), atol=1e-6)


@pytest.mark.parametrize("shape", [(1, 1, 32, 48), (1, 32, 48, 1)])
def test_a_model_with_one_channel_gets_grey(shape):
    tensor, _ = bound(shape, scale=1)(evo.Frame(CAT, "rgb"))
    assert tensor.shape == shape
    assert (tensor.squeeze() == cv2.cvtColor(cv2.resize(CAT, (48, 32)), cv2.COLOR_RGB2GRAY)).all()


@pytest.mark.parametrize(("anchor", "left"), [("center", 8), ("top-left", 0)])
def test_letterbox_pads(anchor, left):
    expected = np.full((32, 48, 3), (1, 2, 3), np.uint8)
    expected[:, left : left + 32] = cv2.resize(CAT[:, :300], (32, 32))
    assert (pixels(CAT[:, :300], fit="letterbox", anchor=anchor, pad=(1, 2, 3)) == expected).all()


@pytest.mark.parametrize("size", [(451, 300), (96, 64), (72, 80), (7, 5)])
def test_nearest_exact_is_pillows(size):
    picture = CAT[: size[1], : size[0]]
    expected = Image.fromarray(picture).resize((48, 32), Image.NEAREST)
    assert (pixels(picture, interpolation="nearest-exact") == expected).all()


def test_center_crop_is_torchvisions():
    recipe = {"fit": "center-crop", "crop_fraction": 0.875, "interpolation": "cubic-antialias"}
    tensor, _ = bound((1, 224, 224, 3), "uint8", **recipe)(evo.Frame(CAT, "rgb"))
    expected = Image.fromarray(CAT).resize((384, 256), Image.BICUBIC).crop((80, 16, 304, 240))
    errors = abs(tensor[0].astype(int) - expected)
    assert (errors.max() <= 1, errors.mean() < 0.001) == (True, True)


@pytest.mark.parametrize("fit", ["stretch", "letterbox", "center-crop"])
@pytest.mark.parametrize("size", [(8, 1200), (1200, 8), (1, 1), (1, 100_000)])
def test_extreme_shapes_fit(fit, size):
    found = pixels(np.full((*size, 3), 200, np.uint8), fit=fit)
    assert (found.shape, found[15:17, 23:25].max()) == ((32, 48, 3), 200)


@pytest.mark.parametrize("fit", ["stretch", "letterbox", "center-crop"])
@pytest.mark.parametrize("width", [500, 8000])
def test_a_box_maps_back_to_source_pixels(fit, width):
    box = [width // 2 - 100, 80, width // 2 + 60, 220]
    picture = np.zeros((300, width), np.uint8)
    picture[box[1] : box[3], box[0] : box[2]] = 255
    frame = evo.Frame(picture, "gray")
    tensor, at = bound((1, 1, 2000, 2000), "uint8", fit=fit)(frame)
    x, y, w, h = cv2.boundingRect((tensor[0, 0] > 127).astype(np.uint8))
    mapped = Context(frame, (2000, 2000), at).map_boxes(
        [[x, y, x + w, y + h], [-1e6, -1e6, 1e6, 1e6]]
    )
    np.testing.assert_allclose(mapped, [box, [0, 0, width, 300]], atol=1 + width / 4000)


def test_every_kind_of_image_gives_the_same_tensor(tmp_path):
    Image.fromarray(CAT).save(path := tmp_path / "cat.png")
    model = nets.identity(tmp_path / "m.onnx", (1, "h", "w", 3), "uint8")
    bgr = CAT[..., ::-1]
    with evo.Engine(model, preprocess=evo.Preprocess(width=48, height=32), pixel_format="bgr") as e:
        inputs = [
            path,
            str(path),
            path.read_bytes(),
            Image.fromarray(CAT),
            evo.Frame(CAT, "rgb"),
            bgr,
        ]
        for result in (*map(e.infer, inputs), *e.map(inputs)):
            assert (result.outputs["y"][0] == cv2.resize(CAT, (48, 32))).all()


def test_a_field_that_the_fit_ignores_is_warned_of(colours):
    with pytest.warns(evo.EvoWarning, match="pad has no effect without fit='letterbox'"):
        evo.Engine(colours, preprocess=evo.Preprocess(pad=114)).close()


def test_set_fields_alone_override_a_recipe():
    merged = evo.Preprocess(fit="letterbox", pad=114, scale=1) | evo.Preprocess(pad=0)
    assert merged == evo.Preprocess(fit="letterbox", pad=0, scale=1)


def test_a_mean_on_the_wrong_scale_is_warned_of():
    with pytest.warns(evo.EvoWarning, match="set scale=1"):
        bound(mean=(123, 117, 104))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"fit": "letterbx"}, "did you mean 'letterbox'"),
        ({"std": 0}, "std must be above 0"),
        ({"mean": (1, 2)}, "one number or three"),
        ({"width": 50}, "width=50 does not fit"),
        ({"color": "gray"}, "does not fit"),
        ({"shape": (1, 3, "h", "w")}, "set width"),
        ({"shape": (1, 3, 8, 3)}, "set layout"),
        ({"shape": (1, 10)}, "not an image"),
        ({"dtype": "uint8", "scale": 1 / 255}, "cannot hold"),
    ],
)
def test_a_recipe_that_cannot_work_is_refused(settings, message):
    with pytest.raises(evo.ConfigError, match=message):
        bound(**settings)
