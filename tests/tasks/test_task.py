"""A task's own methods are all that the engine, configs, outputs and comparisons rely on."""

import json
import pickle
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import evo
from evo._util.tensors import TensorSpec
from evo.cli.engines import read_engines
from evo.output.parquet import open_parquet_file
from evo.tasks.context import Context
from evo.tasks.registry import TASKS
from evo.tasks.task import Matches, ModelInfo, Task
from tests import programs
from tests.specs import built, task_in, written

COLOURS = "red", "lime", "blue"
PICTURES = [Image.new("RGB", (64, 64), colour) for colour in COLOURS]
RGB = evo.Preprocess()


class Level(NamedTuple):
    channel: int
    level: float


class Strongest(Task):
    def __init__(self, gain: float = 1.0):
        self.gain = gain

    def __call__(self, outputs, context):
        [levels] = outputs.values()
        return Level(levels.argmax(), levels.max() * self.gain)


class MatchedStrongest(Strongest):
    agreement_measure = "same channel"

    def match(self, value, reference):
        return Matches(int(value.channel == reference.channel), 1, 1)


class BestId(evo.Classify):
    def __init__(self, offset):
        super().__init__(top=1)
        self._offset = offset

    def __call__(self, outputs, context=None):
        return super().__call__(outputs, context)[0].class_id + self._offset


def three_boxes(outputs, context):
    return [[0, 0, 1, 1], [2, 2, 3, 3], [4, 4, 5, 5]], [0.9, 0.8, 0.7], [0, 1, 2]


def test_a_subclass_is_called_with_its_own_state(colours):
    with evo.Engine(colours, preprocess=RGB, postprocess=BestId(10)) as engine:
        assert [engine.infer(picture).value for picture in PICTURES] == [10, 11, 12]


def test_an_unbound_subclass_of_detect_is_called_once():
    class AllButBest(evo.Detect):
        def __call__(self, outputs, context):
            return super().__call__(outputs, context)[1:]

    assert [found.class_id for found in AllButBest(three_boxes)({}, Context())] == [1, 2]


def test_a_subclass_is_not_taken_for_its_parent():
    task = BestId(1)
    assert task.reads_pixels and task.arrow_type() is None
    assert not evo.Classify().reads_pixels and evo.Classify().arrow_type() is not None
    keys = [json.dumps(task.cache_key()) for task in (evo.Classify(1), task, BestId(2))]
    assert len(set(keys)) == 3
    assert pickle.loads(pickle.dumps(task)).cache_key() == task.cache_key()
    assert f'task = "{__name__}:BestId"' in written(BestId, None)

    class Local(BestId):
        pass

    with pytest.raises(evo.ConfigError, match="cannot name Local"):
        written(Local, None)


def test_the_built_in_tasks_keep_the_keys_of_cached_models():
    outputs = [TensorSpec("y", (1, 3549, 85), np.dtype("f"))]
    detect = evo.Detect("yolox", classes=["car"]).bind(ModelInfo(outputs))
    assert detect.cache_key() == ["yolox", 0.3, 0.45, [2]]
    assert evo.Classify(top=2).cache_key() == "classify"


def test_ray_rows_hold_what_a_subclass_returns(colours, tmp_path):
    PICTURES[2].save(tmp_path / "a.png")
    actor = evo.RayEngine(colours, preprocess=RGB, postprocess=BestId(10))
    [table] = actor({"path": np.array([str(tmp_path / "a.png")], object)})
    assert table["value"].to_pylist() == [12]


@pytest.mark.parametrize(
    ("task", "measure"),
    [(MatchedStrongest(), "same channel"), (Strongest(), None), (BestId(0), None)],
)
def test_compare_and_convert_use_the_tasks_measure_if_it_has_one(colours, tmp_path, task, measure):
    frames = PICTURES * 4
    with evo.Engine(colours, preprocess=RGB, postprocess=task) as engine:
        comparison = evo.compare(engine, engine, frames)
        by_outputs = evo.compare(np.ones(1), np.ones(1)).measure
    assert (comparison.measure, comparison.agreement) == (measure or by_outputs, 1)
    with pytest.warns(UserWarning):  # that the frames are few
        conversion = evo.convert(colours, "FP16", tmp_path / "half.onnx", frames, RGB, task)
    assert conversion.passed
    assert conversion.measure == (measure or "1 - relative distance")


def test_a_registered_task_with_only_a_call_works_in_evo_run(colours, tmp_path):
    PICTURES[2].save(tmp_path / "a.png")
    engine = {
        "model": str(colours),
        "preprocess": {"color": "rgb"},
        "postprocess": {"task": "strongest", "gain": "2"},
    }
    (tmp_path / "evo.json").write_text(json.dumps({"engines": {"a": engine}}))

    def run(flags):
        code = f"""
            import runpy, sys
            sys.path.insert(0, {str(programs.__file__).rpartition("tests")[0]!r})
            from evo.tasks.registry import TASKS
            TASKS["strongest"] = "tests.tasks.test_task:Strongest"
            sys.argv[1:] = "run --config evo.json a.png {flags}".split()
            runpy.run_module("evo", run_name="__main__")
        """
        return programs.python(code, cwd=tmp_path, run=programs.run_forked)

    expected = {"channel": 2, "level": pytest.approx(10)}
    assert json.loads(run("--json"))["value"] == expected
    assert '{"channel": 2, "level": ' in run("--annotate out")
    assert len(Image.open(tmp_path / "out/a.png").getcolors(4096)) > 1
    run("-o rows.parquet")
    assert pq.read_table(tmp_path / "rows.parquet")["value"].to_pylist() == [expected]


def test_a_registered_task_survives_a_written_config(tmp_path, monkeypatch):
    monkeypatch.setitem(TASKS, "strongest", f"{__name__}:Strongest")
    text = written(Strongest, tmp_path, gain=3.0)
    (tmp_path / "evo.toml").write_text(text)
    task = task_in(tmp_path / "evo.toml")
    assert (type(task), task.gain) == (Strongest, 3.0)


def test_inferred_parquet_types_may_go_empty_but_not_change(tmp_path):
    with open_parquet_file(tmp_path / "a.parquet") as write:
        write(pa.table({"value": [[{"a": 1}]]}))
        write(pa.table({"value": [[]]}))
        with pytest.raises(evo.ConfigError, match="define arrow_type"):
            write(pa.table({"value": [[{"a": 1, "b": 2}]]}))
    assert pq.read_table(tmp_path / "a.parquet")["value"].to_pylist() == [[{"a": 1}], []]


@pytest.mark.parametrize(
    ("labels", "classes", "class_ids"),
    [
        ('["1", "2", "3"]', '["1"]', [0]),
        ("[1, 2, 3]", "[1]", [1]),
        ("[007, 010, nan]", "[010, nan]", [1, 2]),
        ("[a, b, c]", '["1"]', [1]),
    ],
)
def test_digits_name_a_label_before_a_class_number(tmp_path, labels, classes, class_ids):
    task = f"{{task: detect, decoder: yolox, labels: {labels}, classes: {classes}}}"
    (path := tmp_path / "evo.yaml").write_text(f"engines: {{a: {{model: m, postprocess: {task}}}}}")
    outputs = [TensorSpec("y", (1, 3549, 8), np.dtype("f"))]
    configured = task_in(path)
    tasks = [configured, evo.Detect("yolox", labels=configured.labels, classes=configured.classes)]
    if isinstance(configured.classes[0], str):  # a flag has no other type
        flags = {"config": path, "classes": ",".join(configured.classes)}
        tasks.append(built(read_engines(None, flags).only))
    assert [task.bind(ModelInfo(outputs))._class_ids for task in tasks] == [set(class_ids)] * len(
        tasks
    )


def test_an_empty_label_file_is_reported(tmp_path):
    (tmp_path / "labels.txt").touch()
    with pytest.warns(UserWarning, match="labels.txt is empty"):
        evo.Detect(three_boxes, labels=tmp_path / "labels.txt")
