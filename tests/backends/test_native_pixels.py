"""Pixels that the compiled pass converts give what numpy's preprocessing gives."""

import numpy as np
import pytest

import evo
from evo._util.tensors import PixelFeed
from tests import nets

PICTURE = np.random.default_rng(0).integers(256, size=(30, 46, 3)).astype(np.uint8)
RECIPE = {"mean": (0.1, 0.5, 0.9), "std": (0.2, 0.3, 0.4), "fit": "letterbox", "pad": (9, 99, 199)}


def scaled_twice(path, shape):
    kind = f"float{list(shape)}"
    return nets.save(path, f"g ({kind} x) => ({kind} y) {{ y = Add(x, x) }}")


@pytest.mark.parametrize(
    ("shape", "recipe"),
    [((1, 3, 21, 37), RECIPE), ((1, 21, 37, 3), RECIPE), ((1, 30, 46), {"layout": "NCHW"})],
)
def test_every_layout_and_pixel_format(tmp_path, shape, recipe):
    path, recipe = scaled_twice(tmp_path / "m.onnx", shape), evo.Preprocess(**recipe)
    rgb = evo.Frame(PICTURE, "rgb")
    frames = [rgb, *(evo.Frame(rgb.to_array(x), x) for x in ("bgr", "nv12", "gray"))]
    with (
        evo.Engine(path, preprocess=recipe, backend="native") as engine,
        evo.Engine(path, preprocess=recipe, backend="onnxruntime") as plain,
    ):
        assert isinstance(engine._core.executor.processors.prepare(rgb).feed, PixelFeed)
        for found, expected in zip(engine.map(frames), plain.map(frames), strict=True):
            np.testing.assert_allclose(found.outputs["y"], expected.outputs["y"], atol=1e-5)
        tensor = nets.noise(*shape)
        np.testing.assert_array_equal(engine.infer(tensor).outputs["y"], 2 * tensor)


@pytest.mark.parametrize("order", ["rgb", "bgr"])
def test_a_picture_of_the_inputs_size_is_copied(tmp_path, order):
    path = scaled_twice(tmp_path / "m.onnx", (1, 3, 30, 46))
    with evo.Engine(
        path, preprocess=evo.Preprocess(), pixel_format=order, backend="native"
    ) as engine:
        feed = engine._core.executor.processors.detach(PICTURE).feed
    assert not np.shares_memory(feed["x"], PICTURE)
