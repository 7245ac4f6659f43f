"""Each command either runs an engine's tiles or says that it cannot."""

import json

import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

import evo
from evo.cli import app
from tests import nets

CONFIG = """
[engines.a]
model = "m.onnx"
backend = "onnxruntime"
preprocess = {}
postprocess = "tests.cli.test_tiles:Spots"
tiles = 64
"""
SPOT = 30, 10, 36, 16  # which is too narrow to be found in the whole picture


class Spots(evo.Detect):
    def __init__(self):
        super().__init__(find_spot)


def find_spot(outputs, context):
    rows, columns = (outputs["y"][0, 0] > 0.9).nonzero()
    if len(set(columns)) < 4:
        return [], [], []
    return [(columns.min(), rows.min(), columns.max() + 1, rows.max() + 1)], [0.9], [0]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, no_compiling):
    monkeypatch.chdir(tmp_path)
    nets.identity(tmp_path / "m.onnx", (1, 3, 64, 64))
    (tmp_path / "evo.toml").write_text(CONFIG)
    picture = Image.new("RGB", (160, 64))
    picture.paste("white", SPOT)
    picture.save("wide.png")


def run(command):
    words = [*command.split(), "--config", "evo.toml"]
    return CliRunner().invoke(app, words, catch_exceptions=False).stdout


@pytest.mark.parametrize("command", ["plan", "estimate"])
def test_speed_is_not_predicted(command):
    with pytest.raises(evo.ConfigError, match="with tiles cannot be predicted"):
        run(command)
    with pytest.raises(evo.ConfigError, match="with --tiles cannot be predicted"):
        run(f"{command} --tiles 32")


@pytest.mark.parametrize("command", ["bench", "tune"])
def test_speed_is_not_measured_on_tensors(command):
    with pytest.raises(evo.ConfigError, match="With tiles, the speed depends"):
        run(command)


def test_compare_judges_what_the_tiles_find():
    report = json.loads(run("compare m.onnx wide.png --json"))
    assert (report["measure"], report["agreement"]) == (Spots().agreement_measure, 1)
    settings = {"preprocess": evo.Preprocess(), "postprocess": Spots()}
    with (
        evo.Engine("m.onnx", tiles=64, **settings) as tiled,
        evo.Engine("m.onnx", **settings) as whole,
    ):
        assert evo.compare(whole, tiled, ["wide.png"]).agreement == 0


def test_convert_says_that_tiles_are_not_stored():
    with pytest.warns(evo.EvoWarning) as caught:
        run("convert FP16 small.onnx")
    assert "does not store tiles" in str(caught[0].message)


def test_a_ray_actor_runs_tiles():
    pytest.importorskip("pyarrow")

    actor = evo.RayEngine(config="evo.toml")
    with actor._engine:
        [table] = actor({"path": np.array(["wide.png"], object)})
    [[found]] = table["value"].to_pylist()
    assert tuple(found["box"]) == SPOT
