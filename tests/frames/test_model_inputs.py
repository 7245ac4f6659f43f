"""Pictures for exports with a fixed batch, one channel, or an input for the picture's size."""

import numpy as np
import pytest

import evo
from evo._util.tensors import PixelFeed
from evo.engine.engine import engine_core
from tests import nets

RECIPE = evo.Preprocess()
BACKENDS = pytest.mark.parametrize("backend", ["native", "onnxruntime"])


def plain(*colour):
    return evo.Frame(np.full((30, 50, 3), colour, np.uint8), "rgb")


def pictures():
    return [plain(*np.roll((200 + index, 40, 10), index)) for index in range(12)]


def batch_of_three(folder):
    """Gives each picture's mean colour, and wants the size before the pictures."""
    text = """g (int64[3,2] orig_target_sizes, float[3,3,96,128] x)
        => (float[3,3] scores, float[3,2] size) {
        mixed = Conv<group=3>(x, w)
        scores = ReduceMean<axes=[2,3], keepdims=0>(mixed)
        size = Cast<to=1>(orig_target_sizes) }"""
    return nets.save(folder / "m.onnx", text, w=np.full((3, 1, 5, 5), 1 / 25, "f"))


@pytest.mark.slow
@BACKENDS
def test_a_fixed_batch_is_filled_and_only_the_pictures_row_returns(tmp_path, backend):
    task = evo.Classify(1, list("rgb"))
    path = batch_of_three(tmp_path)
    with evo.Engine(path, preprocess=RECIPE, postprocess=task, backend=backend) as engine:
        feed = engine_core(engine).executor.processors.prepare(plain(0, 0, 0)).feed
        assert isinstance(feed, PixelFeed) == (backend == "native")
        green = plain(0, 255, 51)
        for result in engine.infer(green), engine.submit(green).result(), *engine.map([green]):
            np.testing.assert_allclose(result.outputs["scores"], [[0, 1, 0.2]], atol=1e-5)
            assert result.outputs["size"].tolist() == [[128, 96]]
            assert result.value[0].label == "g"


def test_tensors_keep_every_row(tmp_path):
    feed = {"x": nets.noise(3, 3, 96, 128), "orig_target_sizes": np.arange(6).reshape(3, 2)}
    with evo.Engine(batch_of_three(tmp_path), preprocess=RECIPE) as engine:
        for result in engine.infer(feed), engine.submit(feed).result():
            np.testing.assert_array_equal(result.outputs["size"], feed["orig_target_sizes"])


def test_such_a_model_is_calibrated_and_compared_on_pictures(tmp_path):
    path, options = batch_of_three(tmp_path), {"preprocess": RECIPE, "postprocess": evo.Classify()}
    with pytest.warns(evo.EvoWarning):  # of so few frames, and perhaps of I8's speed
        evo.convert(path, "I8", tmp_path / "i8.onnx", calibration=pictures(), **options)
    with (
        evo.Engine(tmp_path / "i8.onnx", "I8:CPU", **options) as tested,
        evo.Engine(path, **options) as reference,
    ):
        comparison = evo.compare(tested, reference, pictures())
    assert (comparison.measure, comparison.agreement) == ("top-1 agreement", 1)


def test_a_batch_whose_outputs_have_no_rows_is_refused(tmp_path):
    text = "g (float[2,3,8,8] x) => (float[1,1,1,1] y) { y = ReduceMean(x) }"
    with pytest.raises(evo.ConfigError, match="no row for each"):
        evo.Engine(nets.save(tmp_path / "m.onnx", text), preprocess=RECIPE)


def echoing(folder, name, shape):
    text = f"""g (float[n,3,h,w] x, float{shape} {name}) => (float{shape} told, float[n,3,h,w] y) {{
        told = Identity({name})
        y = Identity(x) }}"""
    return nets.save(folder / "m.onnx", text)


@pytest.mark.parametrize(
    ("name", "shape", "expected"),
    [
        ("orig_target_sizes", "[n,2]", [[10, 6]]),
        ("im_shape", "[n,2]", [[6, 10]]),
        ("image_shape", "[2]", [6, 10]),
        ("scale_factor", "[n,2]", [[1, 1]]),
        ("im_info", "[1,3]", [[6, 10, 1]]),
        ("pixel_mask", "[n,h,w]", np.ones((1, 6, 10)).tolist()),
        ("pixel_mask", "[n,4,4]", np.ones((1, 4, 4)).tolist()),
    ],
)
def test_an_input_is_filled_by_its_name(tmp_path, name, shape, expected):
    recipe = evo.Preprocess(fit="short-side", short_side=6)
    with evo.Engine(echoing(tmp_path, name, shape), preprocess=recipe) as engine:
        assert engine.infer(plain(0, 0, 0)).outputs["told"].tolist() == expected


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [("size", "[1,2]", "only if they are named"), ("im_shape", "[1,5]", "its name implies")],
)
def test_an_input_that_would_have_to_be_guessed_is_refused(tmp_path, name, shape, message):
    with pytest.raises(evo.ConfigError, match=message):
        evo.Engine(echoing(tmp_path, name, shape), preprocess=evo.Preprocess(width=8, height=8))


@BACKENDS
def test_a_tasks_colour_recipe_turns_grey_but_the_users_does_not(tmp_path, backend):
    class Brightness(evo.Classify):
        recipe = evo.Preprocess(color="bgr", scale=1, mean=(6, 6, 6))

        def __call__(self, outputs, context):
            return outputs["y"].item()

    text = "g (float[1,1,8,8] x) => (float[1,1,1,1] y) { y = GlobalAveragePool(x) }"
    path = nets.save(tmp_path / "m.onnx", text)
    with evo.Engine(path, postprocess=Brightness(), backend=backend) as engine:
        assert engine.infer(plain(255, 0, 0)).value == pytest.approx(0.299 * 255 - 6, abs=0.5)
    with pytest.raises(evo.ConfigError, match="color='rgb'"):
        evo.Engine(path, preprocess=evo.Preprocess(color="rgb"), postprocess=Brightness())
