import json

import numpy as np
import pytest

import evo
from tests.nets import floats, noise

TOKENS = noise(1, 5, 4)


def test_the_vector_has_length_one_unless_told_otherwise():
    vector = evo.Embed()({"y": floats([3, 4]).astype(np.float16)})
    assert vector.dtype == np.float32
    np.testing.assert_allclose(vector, [0.6, 0.8])
    assert evo.Embed(normalize=False)({"y": floats([3, 4]).reshape(1, 2, 1, 1)}).tolist() == [3, 4]


@pytest.mark.parametrize(
    ("outputs", "name", "expected"),
    [
        ({"last_hidden_state": TOKENS}, None, TOKENS[0, 0]),
        ({"last_hidden_state": TOKENS.reshape(1, 5, 2, 2)}, None, TOKENS[0].mean(axis=1)),
        ({"last_hidden_state": TOKENS, "pooler_output": floats([1, 2])}, None, [1, 2]),
        ({"a": floats([1, 2]), "b": floats([3, 4])}, "b", [3, 4]),
    ],
)
def test_which_output_is_read(outputs, name, expected):
    np.testing.assert_allclose(evo.Embed(name, normalize=False)(outputs), expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("outputs", "name", "error", "message"),
    [
        ({"a": floats([1, 2]), "b": floats([3, 4])}, None, evo.ConfigError, "output='a'"),
        ({"pooled": floats([1, 2])}, "poled", evo.ConfigError, "did you mean 'pooled'"),
        ({"boxes": TOKENS}, None, evo.ConfigError, "one vector"),
        ({"y": floats([1, np.inf])}, None, evo.FrameError, "NaN or infinity"),
        ({"y": floats([0, 0])}, None, evo.FrameError, "all zeros"),
    ],
)
def test_outputs_that_hold_no_embedding_are_an_error(outputs, name, error, message):
    with pytest.raises(error, match=message):
        evo.Embed(name)(outputs)


def test_json_is_short_and_exact():
    task, vector = evo.Embed(), floats(0.1, 1e-9, 1 / 3)
    assert json.dumps(task.to_json(vector)) == "[0.1, 1e-09, 0.33333334]"
    assert task.describe(task.to_json(vector)) == "3 numbers: 0.100, 0.000, 0.333"


def test_agreement_is_the_cosine():
    matches = evo.Embed().match(floats(3, 4), floats(2, 0))
    assert (matches.matched / matches.expected, matches.error) == pytest.approx((0.6, 0.4))


def test_a_face_is_nearer_to_its_mirror_image_than_to_another_picture(data):
    scene = next(iter(evo.open_source(data / "faces/1.jpg"))).to_array("rgb")
    recipe = evo.Preprocess(width=112, height=112, scale=1)
    with evo.Engine(
        data / "models/mobilefacenet.onnx",
        preprocess=recipe,
        postprocess=evo.Embed(),
        pixel_format="rgb",
        backend="onnxruntime",
    ) as engine:
        face = scene[230:262, 79:109]
        vector, mirrored, other = (engine.infer(x).value for x in (face, face[:, ::-1], scene))
    assert vector.shape == (128,)
    assert vector @ mirrored > 0.7 > 0.4 > vector @ other
