"""Evo's tensors and answers against those of transformers, for each family in docs/tasks.md.

The slow tests export tiny models with the real optimum, in the Python that EVO_TEST_TRANSFORMERS
names. The quick ones use what such a run recorded in transformers.jsonl. To record it again:

    EVO_TEST_TRANSFORMERS=PYTHON python -m tests.models.formats.test_transformers
"""

import json
import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime as ort
import pytest
from PIL import Image

import evo
from evo.models.resolve import resolve
from evo.models.spec import ModelSpec, TaskSpec
from tests import nets

PYTHON = os.environ.get("EVO_TEST_TRANSFORMERS")
RECORD = Path(__file__).with_name("transformers.jsonl")
RECORDED = {row["name"]: row for row in map(json.loads, RECORD.read_text().splitlines())}
SIZES = {"wide": (203, 97), "tall": (122, 171), "small": (29, 19)}
CONFIG_KEYS = "model_type", "architectures", "id2label", "problem_type", "num_channels"
MAX_RECORDED_OUTPUT = 200  # values; maps are compared only by the slow tests


def picture(name):
    """Return waves of three colours, which show a shift of one pixel or a swap of channels."""
    width, height = SIZES[name]
    y, x = np.mgrid[:height, :width] / min(width, height)
    waves = np.sin(9 * x + 4 * y * y), np.cos(11 * y - 3 * x), np.sin(7 * x * y + 1)
    return Image.fromarray((127 + 120 * np.dstack(waves)).round().astype(np.uint8))


def export_all(folder):
    for name in SIZES:
        picture(name).save(folder / f"{name}.png")
    script = Path(__file__).with_name("export_with_transformers.py")
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    subprocess.run([PYTHON, script, folder], check=True, env=environment)


def sample(tensor):
    return tensor.ravel()[np.linspace(0, tensor.size - 1, 13).astype(int)]


def check_tensor(model, name, shape, expected, choose=np.asarray):
    resolved = resolve(ModelSpec(model, postprocess=TaskSpec("auto")))
    tensor, _ = resolved.preprocessor(evo.Frame(np.asarray(picture(name)), "rgb"))
    assert list(tensor.shape) == list(shape)
    level = np.max(np.divide(resolved.recipe.scale, resolved.recipe.std))
    np.testing.assert_allclose(choose(tensor), expected, rtol=0, atol=1.01 * level)


def check_answer(engine, name, expected):
    value = engine.infer(picture(name)).value
    if "vector" in expected:
        np.testing.assert_allclose(value, expected["vector"], atol=0.005)
    elif "classes" in expected:
        assert len(np.unique(expected["classes"])) > 1
        assert (value == expected["classes"]).mean() > 0.98
    elif "depth" in expected:  # which transformers enlarges with a cubic filter
        assert abs(value - expected["depth"]).mean() < 0.02 * np.ptp(expected["depth"])
    else:
        order = np.argsort(expected["score"], kind="stable")[::-1]
        assert len(value) == len(order)
        for index in order:
            assert any(is_close(record, expected, index, SIZES[name]) for record in value)


def is_close(record, expected, index, size):
    if "box" in expected:
        box = np.clip(expected["box"][index], 0, size * 2)
        if not np.allclose(record.box, box, rtol=0, atol=0.1):
            return False
    score = pytest.approx(expected["score"][index], abs=0.002)
    return (record.label, record.score) == (expected["label"][index], score)


def open_engine(model, expected):
    """Open a model with its own task, which is to keep every box and leave a vector's length."""
    settings = {"score": 0} if "box" in expected else {}
    settings |= {"normalize": False} if "vector" in expected else {}
    return evo.Engine(model, postprocess=TaskSpec("auto", settings), backend="onnxruntime")


def stand_in(folder, row):
    """Save a model with an export's input and JSON files, that gives its recorded outputs."""
    (folder / "config.json").write_text(json.dumps(row["config"]))
    (folder / "preprocessor_config.json").write_text(json.dumps(row["processor"]))
    outputs = row.get("outputs", {"map": np.zeros((1, 3, 8, 8))})
    declared = (f"float{list(np.shape(values))} {name}" for name, values in outputs.items())
    shape = ",".join(map(str, row["input"]))
    text = f"""g (float[{shape}] pixel_values) => ({",".join(declared)}) {{
        low = ReduceMin<keepdims=0>(pixel_values)
        zero = Sub(low, low)
        {" ".join(f"{name} = Add(c_{name}, zero)" for name in outputs)} }}"""
    constants = {f"c_{name}": np.float32(values) for name, values in outputs.items()}
    return nets.save(folder / "model.onnx", text, **constants)


@pytest.mark.parametrize("row", RECORDED.values(), ids=RECORDED)
def test_what_transformers_recorded(tmp_path, row):
    model = stand_in(tmp_path, row)
    for name, (shape, values) in row["tensors"].items():
        check_tensor(model, name, shape, values, sample)
    if "answer" in row:
        with open_engine(model, row["answer"]) as engine:
            check_answer(engine, "wide", row["answer"])


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    if not PYTHON:
        pytest.skip("`make test-slow` installs transformers and optimum")
    folder = tmp_path_factory.mktemp("exports")
    export_all(folder)
    assert {path.parent.name for path in folder.glob("*/model.onnx")} == RECORDED.keys()
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("family", RECORDED)
def test_a_real_export_gives_what_transformers_does(exports, family):
    model = exports / family / "model.onnx"
    references = {name: dict(np.load(exports / family / f"{name}.npz")) for name in SIZES}
    with open_engine(model, references["wide"]) as engine:
        for name, expected in references.items():
            check_tensor(model, name, expected["tensor"].shape, expected["tensor"])
            check_answer(engine, name, expected)


def to_row(folder):
    """Return what the quick tests need of one export."""

    def rounded(array):
        return (array.astype(float).round(4) if array.dtype.kind == "f" else array).tolist()

    config = json.loads((folder / "config.json").read_text())
    session = ort.InferenceSession(folder / "model.onnx")
    references = {name: dict(np.load(folder / f"{name}.npz")) for name in SIZES}
    tensors = {name: arrays.pop("tensor") for name, arrays in references.items()}
    row = {
        "name": folder.name,
        "config": {key: config[key] for key in CONFIG_KEYS if key in config},
        "processor": json.loads((folder / "preprocessor_config.json").read_text()),
        "input": session.get_inputs()[0].shape,
        "tensors": {name: (each.shape, rounded(sample(each))) for name, each in tensors.items()},
    }
    outputs = session.run(None, {"pixel_values": tensors["wide"]})
    if sum(output.size for output in outputs) <= MAX_RECORDED_OUTPUT:
        names = [output.name for output in session.get_outputs()]
        row["outputs"] = dict(zip(names, map(rounded, outputs), strict=True))
        row["answer"] = {key: rounded(array) for key, array in references["wide"].items()}
    return row


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        export_all(Path(scratch))
        rows = [to_row(path.parent) for path in sorted(Path(scratch).glob("*/model.onnx"))]
    RECORD.write_text("".join(json.dumps(row) + "\n" for row in rows))
