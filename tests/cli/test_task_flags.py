"""How commands choose a task from flags, a config and the model's own files."""

import json
import sys
import warnings

import numpy as np
import pytest
from evo.cli.task_flags import lend_stored_stages, share_thresholds
from typer.testing import CliRunner

import evo
from evo.cli import app
from evo.cli.arguments import engine_arguments, open_engine
from evo.config import config_text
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
    (tmp_path / "own_tasks.py").write_text(OWN_TASK)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield tmp_path
    sys.modules.pop("own_tasks", None)
    registry.local_modules.clear()


def value(model="model.onnx", **flags):
    with open_engine(model, {"backend": "onnxruntime", **flags}, for_images=False) as engine:
        return engine.infer(RED).value


def configured(folder, keys, **flags):
    (folder / "evo.toml").write_text(f'[engines.a]\nmodel = "model.onnx"\n{keys}')
    return value(None, config=folder / "evo.toml", **flags)


def labels(predictions):
    return [prediction.label for prediction in predictions]


def test_the_models_own_task_is_the_default_and_flags_refine_it(folder):
    assert labels(value()) == ["bleu", "rouge", "vert"]
    assert labels(value(top=1)) == labels(value(top=1, classify=True)) == ["bleu"]
    (folder / "labels.txt").write_text("x\ny\nz")
    assert labels(value(top=1, labels="labels.txt")) == ["z"]
    assert value(task="none") is None and value(classify=False) is None
    assert value(task="embed").argmax() == 2  # by the model's own recipe


def test_given_pixel_values_replace_the_recipe_unless_auto_is_named():
    with pytest.warns(evo.EvoWarning, match="--task auto"):
        assert labels(value(top=1, scale="1/255", std="0.1")) == ["rouge"]
    assert labels(value(top=1, scale="1/255", task="auto")) == ["bleu"]


def test_files_that_do_not_fit_cost_a_warning_and_not_the_run(folder):
    export(folder, CONFIG | {"id2label": {str(number): "a" for number in range(9)}})
    with pytest.warns(evo.EvoWarning, match="without a task.*9 labels"):
        assert value(color="rgb") is None
    assert labels(value(top=1, scale="1/255")) == ["0"]
    with pytest.raises(evo.ConfigError, match="9 labels"):
        value(task="auto")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"task": "clasify"}, "classify"),
        ({"task": "detect"}, "--detect DECODER"),
        ({"task": "none", "top": 1}, "does not go with"),
        ({"task": "pose", "classify": True}, "does not go with"),
        ({"task": "embed", "score": 0.5}, "does not apply to Embed"),
        ({"task": "own_tasks:Missing"}, "Cannot import"),
        ({"task": "pathlib:Path"}, "not a subclass of evo.Task"),
    ],
)
def test_a_wrong_task_is_refused(flags, message):
    with pytest.raises(evo.ConfigError, match=message):
        value(**flags)


def test_a_config_takes_auto_and_none(folder):
    assert labels(configured(folder, "", top=1)) == ["bleu"]
    assert configured(folder, 'postprocess = "none"\npreprocess = {}') is None
    assert len(configured(folder, 'postprocess = { task = "auto", top = "2" }')) == 2
    (folder / "evo.toml").write_text(
        config_text(engine_arguments("model.onnx", {"top": 1}), folder)
    )
    with evo.load_config("evo.toml") as engines:
        assert labels(engines["main"].infer(RED).value) == ["bleu"]


def test_a_users_own_task_is_found_in_their_folder_and_never_replaced(folder):
    assert value(task="own_tasks:Scaled") == 4
    keys = 'preprocess = {}\npostprocess = { task = "own_tasks:Scaled", factor = 7 }'
    assert configured(folder, keys) == 7
    with pytest.raises(evo.ConfigError, match="--top does not apply to Scaled"):
        configured(folder, keys, top=1)
    assert labels(configured(folder, keys, top=1, classify=True)) == ["bleu"]


@pytest.mark.filterwarnings("ignore:Without sample frames")
def test_compare_judges_both_models_at_the_stored_thresholds(folder):
    evo.convert("model.onnx", "FP16", "half.onnx", postprocess=evo.Classify(top=2))
    tested, reference = engine_arguments("half.onnx", {}), engine_arguments("model.onnx", {})
    share_thresholds(tested, reference)
    assert reference["postprocess"].settings == {"top": 2}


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
    tested, reference = engine_arguments(str(half), {}), engine_arguments(str(bare), {})
    lend_stored_stages(reference, tested)
    with pytest.warns(evo.EvoWarning, match="bare.onnx has no recipe"):
        lend_stored_stages(tested, reference)
    assert reference["preprocess"].color == "bgr"
    assert isinstance(reference["postprocess"], evo.PixelMap)


def test_a_letterbox_that_the_task_adds_to_a_users_recipe_is_announced(tmp_path):
    text = "g (float[1,3,2,14] x) => (float[1,6,14] y) { y = Reshape(x, shape) }"
    metadata = {"task": "detect", "names": "['a', 'b']"}
    path = str(nets.save(tmp_path / "yolo.onnx", text, metadata, shape=np.array([1, 6, 14])))
    with pytest.warns(evo.EvoWarning, match="adds fit=letterbox"):
        engine_arguments(path, {"color": "rgb"})
    with warnings.catch_warnings(action="error"):
        engine_arguments(path, {"color": "rgb", "fit": "stretch"})


def test_a_model_without_a_recipe_is_refused_before_an_engine_opens(tmp_path, monkeypatch):
    (tmp_path / "alone").mkdir()  # away from the JSON files
    text = "g (float[1,3,8,8] x) => (float[1,3,8,8] y) { y = Relu(x) }"
    bare = nets.save(tmp_path / "alone/bare.onnx", text)
    monkeypatch.setattr("evo.cli.arguments.Engine", lambda **_: pytest.fail("An engine opened."))
    with pytest.raises(evo.ConfigError, match="no known recipe"):
        open_engine(str(bare), {}, for_images=True)
