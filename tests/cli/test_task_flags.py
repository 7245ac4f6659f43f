"""How commands choose a task from flags, a config and the model's own files."""

import json
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

import evo
from evo.analysis.compare.pairing import matched
from evo.cli import app
from evo.cli.engines import read_engines
from evo.config.writing import config_text
from evo.tasks import registry
from tests import nets
from tests.models.test_auto_task import CONFIG, MEANS, RED, export

OWN_TASK = """
import evo

class Scaled(evo.Task):
    def __init__(self, factor=1):
        self.factor = factor

    def __call__(self, outputs, context):
        return round(float(next(iter(outputs.values())).max()) * self.factor)
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    export(tmp_path)
    RED.save(tmp_path / "red.png")
    (tmp_path / "own_tasks.py").write_text(OWN_TASK)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield tmp_path
    sys.modules.pop("own_tasks", None)
    registry.local_modules.clear()


def value(flags="", model="model.onnx"):
    words = f"run {model} red.png --backend onnxruntime -o rows.jsonl {flags}".split()
    CliRunner().invoke(app, words, catch_exceptions=False)
    return json.loads(Path("rows.jsonl").read_text())["value"]


def configured(folder, keys, flags=""):
    (folder / "evo.toml").write_text(f'[engines.a]\nmodel = "model.onnx"\n{keys}')
    return value(flags, "--config evo.toml")


def labels(predictions):
    return [prediction["label"] for prediction in predictions]


def test_the_models_own_task_is_the_default_and_flags_refine_it(folder):
    assert labels(value()) == ["bleu", "rouge", "vert"]
    for flags in "--top 1", "--top 1 --classify", "--top 1 --task auto", "--set top=1":
        assert labels(value(flags)) == ["bleu"]
    (folder / "labels.txt").write_text("x\ny\nz")
    assert labels(value("--top 1 --labels labels.txt")) == ["z"]
    assert value("--task none") is None
    vector = value("--task embed")  # by the model's own recipe
    assert max(vector) == vector[2]


@pytest.mark.parametrize("task", ["", "--task auto", "--classify"])
def test_a_flag_overrides_its_own_field_and_no_other(task):
    assert labels(value(f"--top 1 --scale 1/255 --std 0.1 {task}")) == ["bleu"]
    assert labels(value(f"--top 1 --mean 0 {task}")) == ["rouge"]


def test_a_flag_comes_before_the_config_and_the_config_before_the_files(folder):
    keys = "preprocess = { mean = [0, -9, 0] }\npostprocess = { task = 'classify', top = 2 }"
    assert labels(configured(folder, keys)) == ["vert", "rouge"]
    assert labels(configured(folder, keys, "--std 2 --top 1")) == ["vert"]
    assert labels(configured(folder, keys, "--mean 0,0,-9")) == ["bleu", "rouge"]


def test_files_that_do_not_fit_cost_a_warning_and_not_the_run(folder):
    export(folder, CONFIG | {"id2label": {str(number): "a" for number in range(9)}})
    with pytest.warns(evo.EvoWarning, match="without a task.*9 labels"):
        assert value() is None
    with pytest.raises(evo.ConfigError, match="9 labels"):
        value("--task auto")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--task clasify", "classify"),
        ("--task detect", "--detect DECODER"),
        ("--task none --top 1", "--top does not go with"),
        ("--task pose --classify", "--classify does not go with --task pose"),
        ("--task embed --score 0.5", "--score does not apply to Embed"),
        ("--task own_tasks:Missing", "Cannot import"),
        ("--task pathlib:Path", "not a subclass of evo.Task"),
        ("--set top", "--set: expected KEY=VALUE"),
        ("--classify --set topp=1", "--set: unknown key 'topp'.*'top'"),
        ("--top 0", "--top must be"),
        ("--crop-fraction 7", "--crop-fraction must be"),
        ("--device-timeout 0", "--device-timeout must be above 0"),
    ],
)
def test_a_mistake_is_refused_by_its_flags_name(flags, message):
    with pytest.raises(evo.ConfigError, match=message):
        value(flags)


def test_a_configs_mistake_is_refused_by_its_keys_name(folder):
    with pytest.raises(evo.ConfigError, match="engine 'a': device_timeout must be above 0"):
        configured(folder, "device_timeout = 0", "--device-timeout 3")


def test_a_config_takes_auto_and_none(folder):
    assert labels(configured(folder, "", "--top 1")) == ["bleu"]
    assert configured(folder, 'postprocess = "none"\npreprocess = {}') is None
    assert len(configured(folder, 'postprocess = { task = "auto", top = "2" }')) == 2
    spec = read_engines("model.onnx", {"top": 1})
    (folder / "evo.toml").write_text(config_text(spec.only, spec.runtime, folder, "main"))
    with evo.load_config("evo.toml") as engines:
        assert [best.label for best in engines["main"].infer(RED).value] == ["bleu"]


def test_a_users_own_task_is_found_in_their_folder_and_never_replaced(folder):
    assert value("--task own_tasks:Scaled") == 4
    assert value("--task own_tasks:Scaled --set factor=2") == 8
    keys = 'preprocess = { mean = 0 }\npostprocess = { task = "own_tasks:Scaled", factor = 7 }'
    assert configured(folder, keys) == 7
    assert configured(folder, keys, "--set factor=3") == 3
    with pytest.raises(evo.ConfigError, match="--top does not apply to Scaled"):
        configured(folder, keys, "--top 1")
    assert labels(configured(folder, keys, "--top 1 --classify")) == ["rouge"]


def pair(tested, reference):
    return matched(read_engines(str(tested), {}).only, read_engines(str(reference), {}).only)


@pytest.mark.filterwarnings("ignore:Without sample frames")
def test_compare_judges_both_models_at_the_stored_thresholds(folder):
    evo.convert("model.onnx", "FP16", "half.onnx", postprocess=evo.Classify(top=2))
    _, reference = pair("half.onnx", "model.onnx")
    assert reference.postprocess.settings == {"top": 2}


@pytest.mark.filterwarnings("ignore:Without sample frames")
def test_convert_and_compare_take_a_config(folder):
    configured(folder, "preprocess = { mean = 0 }")
    for words in "convert FP16 half.onnx", "compare half.onnx red.png":
        done = CliRunner().invoke(app, [*words.split(), "--config", "evo.toml"])
        assert done.exit_code == 0, done.exception
    assert labels(value("--top 1", "half.onnx")) == ["rouge"]


def test_inspect_shows_what_was_found_and_takes_a_shape(folder):
    def inspect(*words):
        result = CliRunner().invoke(app, ["inspect", *words, "--devices", "FP16:MYRIAD"])
        assert result.exit_code == 0, result.output
        return result.stdout

    text = inspect("model.onnx")
    assert "task    classify" in text and "preprocessor_config.json" in text and "'bleu'" in text
    (folder / "free").mkdir()
    nets.save(
        folder / "free/m.onnx", MEANS.replace("[1,3,8,8]", "[n,3,h,w]").replace("[1,3]", "[n,3]")
    )
    report = json.loads(inspect("free/m.onnx", "--shape", "2x3x5x7", "--json"))
    assert report["outputs"][0]["shape"] == report["layers"][0]["shape"] == [2, 3]
    assert report["auto"]["postprocess"] is None


@pytest.mark.filterwarnings("ignore:Without sample frames")
def test_compare_runs_a_bare_original_as_its_converted_copy_runs(tmp_path):
    text = "g (float[1,3,8,8] x) => (float[1,3,8,8] y) { y = Relu(x) }"
    (tmp_path / "alone").mkdir()  # away from the JSON files
    bare, half = nets.save(tmp_path / "alone/bare.onnx", text), tmp_path / "half.onnx"
    recipe = evo.Preprocess(color="bgr")
    evo.convert(bare, "FP16", half, preprocess=recipe, postprocess=evo.PixelMap())
    with pytest.warns(evo.EvoWarning, match="bare.onnx has no recipe"):
        _, reference = pair(half, bare)
    assert reference.preprocess.color == "bgr"
    assert isinstance(reference.postprocess, evo.PixelMap)


def test_a_model_without_a_recipe_is_refused_before_an_engine_opens(tmp_path, monkeypatch):
    (tmp_path / "alone").mkdir()  # away from the JSON files
    text = "g (float[1,3,8,8] x) => (float[1,3,8,8] y) { y = Relu(x) }"
    bare = nets.save(tmp_path / "alone/bare.onnx", text)
    monkeypatch.setattr("evo.cli.engines.HostedEngine", lambda *_: pytest.fail("An engine opened."))
    with pytest.raises(evo.ConfigError, match="no known recipe"):
        value(model=bare)
