"""The models here were converted by commit 08c10a6, which also computed the outputs."""

from pathlib import Path

import numpy as np
import pytest

import evo

HERE = Path(__file__).parent


@pytest.mark.parametrize("backend", ["native", "onnxruntime"])
@pytest.mark.parametrize(("format", "tolerance"), [("I8", 0.05), ("FP16", 2e-3)])
def test_they_open_with_their_recipe_and_give_the_same_answers(format, tolerance, backend):
    picture = np.random.default_rng(0).integers(256, size=(24, 24, 3)).astype(np.uint8)
    path, expected = HERE / f"{format.lower()}.onnx", np.load(HERE / f"{format.lower()}_output.npy")
    with evo.Engine(path, f"{format}:CPU", pixel_format="rgb", backend=backend) as engine:
        found = engine.infer(picture).outputs["y"]
        assert engine.plan.devices[0].compiled_share == (backend == "native")
    assert np.linalg.norm(found - expected) <= tolerance * np.linalg.norm(expected)
