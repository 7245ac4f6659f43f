"""Each folder's files were written by the commit that it is named after, as were the outputs."""

from pathlib import Path

import numpy as np
import pytest

import evo

HERE = Path(__file__).parent
PICTURE = np.random.default_rng(0).integers(256, size=(24, 24, 3)).astype(np.uint8)
TOLERANCES = {"I8": 0.05, "FP16": 2e-3, "BF16": 0.02}


@pytest.mark.parametrize("backend", ["native", "onnxruntime"])
@pytest.mark.parametrize(
    "name", ["08c10a6/i8", "08c10a6/fp16", "792c915/i8", "792c915/fp16", "792c915/bf16"]
)
def test_they_open_with_their_recipe_and_give_the_same_answers(name, backend):
    format, expected = name.partition("/")[2].upper(), np.load(HERE / f"{name}_output.npy")
    path = HERE / f"{name}.onnx"
    with evo.Engine(path, f"{format}:CPU", pixel_format="rgb", backend=backend) as engine:
        found = engine.infer(PICTURE).outputs["y"]
        assert engine.plan.devices[0].compiled_share == (backend == "native")
    assert np.linalg.norm(found - expected) <= TOLERANCES[format] * np.linalg.norm(expected)


@pytest.mark.parametrize("name", ["i8", "fp16", "bf16"])
def test_they_keep_their_task_and_labels(name):
    path = HERE / f"792c915/{name}.onnx"
    with evo.Engine(path, pixel_format="rgb", postprocess="auto", backend="onnxruntime") as engine:
        assert [best.label for best in engine.infer(PICTURE).value] == ["n°4", "n°2"]
