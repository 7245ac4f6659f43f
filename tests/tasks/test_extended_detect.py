"""Segment, Pose and DetectOriented work wherever Detect does."""

import json
import pickle

import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image

import evo
from evo._util.tensors import TensorSpec
from evo.tasks.task import ModelInfo
from tests import programs
from tests.specs import task_in, written
from tests.tasks.exports import METADATA, WIDE, infer, orienter, poser, segmenter

KINDS = {"segment": (evo.Segment, segmenter), "pose": (evo.Pose, poser)}
KINDS["oriented"] = evo.DetectOriented, lambda path, cat=0.6: orienter(path, cat=cat)
MOVED_CAT = {"segment": (-1, 0), "pose": [(40, 30, 0.9), (40, 36, 0.2)], "oriented": -0.6}


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


@pytest.fixture
def task(kind):
    return KINDS[kind][0]()


@pytest.fixture
def model(kind, tmp_path):
    return KINDS[kind][1](tmp_path / "m.onnx")


@pytest.fixture
def photo(tmp_path):
    Image.new("RGB", (640, 320)).save(tmp_path / "a.png")
    return tmp_path / "a.png"


def test_a_model_for_another_task_is_refused_by_name(tmp_path):
    with pytest.raises(evo.ConfigError, match="task is 'pose', and Segment reads 'segment'"):
        infer(poser(tmp_path / "a.onnx"), evo.Segment())
    with pytest.raises(evo.ConfigError, match="task is 'segment', and Pose reads 'pose'"):
        infer(segmenter(tmp_path / "b.onnx"), evo.Pose())


def test_labels_are_counted_without_the_extra_values(task, model):
    with pytest.raises(evo.ConfigError, match="3 labels"):
        infer(model, type(task)(labels=["a", "b", "c"]))


@pytest.mark.parametrize("stated", [{"end2end": "True"}, {"args": "{'nms': True}"}])
def test_metadata_tells_an_end_to_end_table_whose_columns_are_dynamic(stated):
    outputs = [TensorSpec("y", ("batch", 300, "n"), np.dtype("f"))]
    metadata = METADATA | {"kpt_shape": "[2, 3]"} | stated
    assert evo.Pose(classes="dog").bind(ModelInfo(outputs, metadata=metadata))._class_ids == {1}


def test_evo_run_gives_the_same_records_in_every_form(kind, task, model, photo, tmp_path):
    engine = {"model": str(model), "postprocess": {"task": kind}}
    (tmp_path / "evo.json").write_text(json.dumps({"engines": {"a": engine}}))

    def run(*flags):
        arguments = "-m", "evo", "run", "--config", "evo.json", "a.png", *flags
        return programs.output_of(*arguments, cwd=tmp_path, run=programs.run_forked)

    expected = task.to_json(infer(model, task))
    assert json.loads(run("--json"))["value"] == expected
    run("-o", "rows.parquet", "--annotate", "out")
    assert pq.read_table(tmp_path / "rows.parquet")["value"].to_pylist() == [expected]
    x, y = (40, 80) if kind == "oriented" else (200, 140)
    assert np.asarray(Image.open(tmp_path / "out/a.png"))[y, x].any()
    assert task.describe(expected) == "cat 90%, dog 70%"


def test_it_survives_a_written_config(task, tmp_path):
    task = type(task)(score=0.5, classes=["dog"])
    (tmp_path / "evo.toml").write_text(written(type(task), tmp_path, **task.settings()))
    read = task_in(tmp_path / "evo.toml")
    assert (type(read), read.settings()) == (type(task), task.settings())


@pytest.mark.parametrize("score", [0.25, 0.99])
def test_ray_rows_have_one_type_with_or_without_objects(task, model, photo, score):
    task = pickle.loads(pickle.dumps(type(task)(score)))
    [table] = evo.RayEngine(model, postprocess=task)({"path": np.array([str(photo)], object)})
    assert table["value"].type == task.arrow_type()
    assert table["value"].to_pylist() == [task.to_json(infer(model, task))]


def test_a_pipeline_yields_the_records(task, model):
    with (
        evo.Engine(model, postprocess=task) as engine,
        evo.Pipeline({"a": [WIDE] * 3}, lambda frame: engine.infer(frame).value) as pipeline,
    ):
        assert [item.value for item in pipeline] == [engine.infer(WIDE).value] * 3


def test_the_same_boxes_with_another_mask_or_pose_do_not_agree(kind, task, model, tmp_path):
    moved = KINDS[kind][1](tmp_path / "moved.onnx", cat=MOVED_CAT[kind])
    with evo.Engine(model, postprocess=task) as a, evo.Engine(moved, postprocess=task) as b:
        same, different = evo.compare(a, a, [WIDE]), evo.compare(a, b, [WIDE])
        errors = [task.match(c.infer(WIDE).value, a.infer(WIDE).value).error for c in (a, b)]
    assert (same.measure, same.agreement) == (task.agreement_measure, 1)
    assert different.agreement == 0.5
    assert errors[0] == 0 < errors[1]


def test_convert_checks_by_the_tasks_measure(task, model, tmp_path):
    frames = [Image.new("RGB", (640, 320), colour) for colour in ("red", "lime", "blue")]
    with pytest.warns(UserWarning):  # that the frames are few
        conversion = evo.convert(model, "FP16", tmp_path / "half.onnx", frames, None, task)
    assert (conversion.passed, conversion.measure) == (True, task.agreement_measure)
