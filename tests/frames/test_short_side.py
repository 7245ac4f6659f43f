import math

import numpy as np
import pytest

import evo
from evo.frames.geometry import nearest_side_size, short_side_size
from tests import nets

DETR = {"fit": "short-side", "short_side": 800, "long_side": 1333}


@pytest.mark.parametrize(
    ("source", "rule", "expected"),
    [
        ((640, 480), (800, 1333, 1), (1066, 800)),
        ((427, 640), (800, 1333, 1), (800, 1199)),
        ((1920, 1080), (800, 1333, 1), (1333, 750)),
        ((500, 500), (800, 1333, 1), (800, 800)),
        ((640, 480), (518, 2072, 14), (686, 518)),
        ((1000, 100), (32, 100, 32), (96, 32)),
        ((640, 427), (512, 1333, 16, math.floor), (752, 512)),
        ((100_000, 1), (800, 1333, 1), (1333, 1)),
        ((1, 2000), (800, 1333, 1), (1, 1333)),
    ],
)
def test_sizes(source, rule, expected):
    assert short_side_size(source, *rule) == expected


@pytest.mark.parametrize(
    ("source", "expected"),
    [((1280, 720), (924, 518)), ((320, 240), (518, 392)), ((10_000, 600), (2072, 126))],
)
def test_the_nearest_side_is_the_one_that_changes_less(source, expected):
    assert nearest_side_size(source, 518, 2072, 14) == expected


def open_free(tmp_path, shape=(1, 3, "h", "w"), **recipe):
    def corner(outputs, context):
        return context.input_size, context.map_points([context.input_size]).round(6).tolist()

    path = nets.identity(tmp_path / "m.onnx", shape)
    return evo.Engine(path, preprocess=evo.Preprocess(**recipe), postprocess=corner)


def test_the_input_follows_each_picture_up_to_four_times_its_short_side(tmp_path):
    sizes = {(60, 40): (30, 20), (10, 25): (20, 50), (4000, 100): (80, 2)}
    with open_free(tmp_path, fit="short-side", short_side=20) as engine:
        for (width, height), expected in sizes.items():
            result = engine.infer(evo.Frame(np.full((height, width, 3), 255, np.uint8), "rgb"))
            assert result.value == (expected, [[width, height]])
            np.testing.assert_array_equal(result.outputs["y"], np.ones((1, 3, *expected[::-1])))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"fit": "short-side"}, "needs short_side"),
        ({**DETR, "long_side": 700}, "must lie between"),
        ({**DETR, "shape": (1, 3, 8, 8)}, "free width and height"),
        ({"fit": "short-side", "short_side": 16_000}, "limit for a tensor"),
    ],
)
def test_a_rule_that_cannot_work_is_refused(tmp_path, settings, message):
    with pytest.raises(evo.ConfigError, match=message):
        open_free(tmp_path, **settings)


@pytest.mark.parametrize("fit", [{"short_side": 8}, DETR])
def test_a_field_of_another_fit_gets_a_warning(tmp_path, fit):
    with pytest.warns(evo.EvoWarning, match="no effect"):
        open_free(tmp_path, width=8, height=8, **fit).close()


@pytest.mark.slow
def test_pictures_of_different_shapes_calibrate_and_compare(tmp_path):
    text = "g (float[1,3,h,w] x) => (float[1,2,h,w] y) { y = Conv(x, k) }"
    path = nets.save(tmp_path / "m.onnx", text, k=np.eye(2, 3, dtype="f").reshape(2, 3, 1, 1))
    random = np.random.default_rng(0)
    sizes = [(20 + 3 * index, 50 - 2 * index, 3) for index in range(12)]
    frames = [evo.Frame(random.integers(256, size=size, dtype=np.uint8), "rgb") for size in sizes]
    options = {
        "preprocess": evo.Preprocess(fit="short-side", short_side=16, multiple_of=4),
        "postprocess": evo.PixelMap(),
    }
    with pytest.warns(evo.EvoWarning):  # of so few frames
        evo.convert(path, "I8", tmp_path / "i8.onnx", calibration=frames, **options)
    with (
        evo.Engine(tmp_path / "i8.onnx", "I8:CPU", postprocess=evo.PixelMap()) as tested,
        evo.Engine(path, **options) as reference,
    ):
        comparison = evo.compare(tested, reference, frames)
    assert comparison.measure == "pixel agreement"
    assert comparison.agreement > 0.9
