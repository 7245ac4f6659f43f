"""What a model that states no task is told to try."""

import json
import shlex

import numpy as np
import pytest
from PIL import Image

import evo
from evo._util.tensors import TensorSpec
from evo.tasks.context import Context
from evo.tasks.decoders.fitting import suggest_task
from evo.tasks.task import ModelInfo
from tests import programs
from tests.tasks import exports

DETECTORS = [
    ({"output0": (1, 25200, 85)}, "Detect('yolov5')"),
    ({"output": (1, 8400, 85)}, "Detect('yolox')"),
    ({"output0": (1, 8400, 85)}, "Detect('yolov5')"),
    ({"output0": (1, 7, 8400)}, "Detect('yolov8')"),
    ({"output0": (1, 300, 6)}, "Detect('yolov8')"),
    ({"output0": (1, 300, 84)}, "Detect('detr')"),
    ({"logits": (1, 100, 92), "pred_boxes": (1, 100, 4)}, "Detect('detr')"),
    ({"labels": ("n", "q"), "boxes": ("n", "q", 4), "scores": ("n", "q")}, "Detect('detr')"),
    ({"output0": (1, 56, 8400)}, "Pose()"),
]


def model_with(outputs, size=(640, 640)):
    specs = [TensorSpec(name, shape, np.dtype("f")) for name, shape in outputs.items()]
    return ModelInfo(specs, [TensorSpec("x", (1, 3, *size), np.dtype("f"))])


@pytest.mark.parametrize(("outputs", "task"), DETECTORS)
def test_a_detectors_outputs_name_its_task_and_are_no_map(outputs, task):
    assert suggest_task(model_with(outputs)).endswith(f"evo.{task}.")
    with pytest.raises(evo.ConfigError) as caught:
        evo.PixelMap().bind(model_with(outputs))
    assert f"evo.{task}" in str(caught.value)


@pytest.mark.parametrize("shape", [(1, 1000), (1, 640, 640), (1, 160, 160), (1, 21, 80, 80)])
def test_nothing_is_suggested_for_other_outputs(shape):
    assert suggest_task(model_with({"y": shape})) == ""


@pytest.mark.parametrize("outputs", [{"last_hidden_state": (1, 197, 192)}, {"y": (1, 1, 100, 7)}])
def test_other_tables_are_no_maps_unless_their_kind_is_stated(outputs):
    with pytest.raises(evo.ConfigError, match=r"not a map of the picture.*kind='depth'"):
        evo.PixelMap().bind(model_with(outputs))
    assert evo.PixelMap(kind="depth").bind(model_with(outputs)).kind == "depth"


def test_a_table_of_undeclared_shape_fails_its_frame():
    task = evo.PixelMap().bind(model_with({"y": ("n", "a", "b")}))
    with pytest.raises(evo.FrameError, match="not a map of the picture"):
        task({"y": np.zeros((1, 84, 8400), "f")}, Context(input_size=(640, 640)))


@pytest.mark.parametrize("flags", [[], ["--task", "auto"], ["--detect=ultraface"]])
def test_the_command_in_the_error_can_be_pasted(tmp_path, flags):
    table = exports.table("end to end", (), ())
    exports.save(tmp_path / "my model.onnx", [table], exports.METADATA | {"imgsz": "[64, 64]"})
    Image.new("RGB", (640, 320)).save(tmp_path / "a.png")
    command = "-m", "evo", "run", "my model.onnx", "a.png", "--json", *flags
    failed = programs.run_forked(*command, cwd=tmp_path)
    pasted = shlex.split(failed.stderr.splitlines()[-1])
    assert pasted == ["evo", "run", "my model.onnx", "a.png", "--json", "--detect", "yolov8"]
    printed = programs.output_of("-m", *pasted, cwd=tmp_path, run=programs.run_forked)
    assert [each["label"] for each in json.loads(printed)["value"]] == ["cat", "dog"]
