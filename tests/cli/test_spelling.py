"""Advice is in the user's own terms: an argument, a flag or a config's key."""

import re

import numpy as np
import pytest
from typer.testing import CliRunner

import evo
from evo.cli import app
from tests import nets

MISTAKES = {
    "simulate": (
        {"devices": "FP16:MYRIAD", "simulate": "never"},
        ["simulate='missing'", "--simulate missing", 'simulate = "missing"'],
    ),
    "task": (
        {"postprocess": "auto"},
        ["postprocess=evo.Classify()", "--task NAME", 'postprocess = "classify"'],
    ),
}


def invoke(command):
    CliRunner().invoke(app, command.split(), catch_exceptions=False)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, no_compiling):
    monkeypatch.chdir(tmp_path)
    nets.identity(tmp_path / "m.onnx", (1, 3, 8, 8))


def write_config(folder, settings):
    keys = "".join(f'{key} = "{value}"\n' for key, value in settings.items())
    (folder / "evo.toml").write_text(f'[engines.a]\nmodel = "m.onnx"\n{keys}')


def raises(advice):
    return pytest.raises(evo.EvoError, match=re.escape(advice))


@pytest.mark.parametrize("mistake", MISTAKES)
def test_advice_suits_each_way_in(mistake, tmp_path):
    settings, (in_code, as_flag, as_key) = MISTAKES[mistake]
    flags = " ".join(f"--{key} {value}" for key, value in settings.items())
    write_config(tmp_path, settings)
    with raises(in_code):
        evo.Engine("m.onnx", **settings)
    with raises(as_flag):
        invoke(f"compile m.onnx {flags.replace('postprocess', 'task')}")
    with raises(as_key):
        evo.load_config("evo.toml")
    with raises(as_key):
        invoke("compile --config evo.toml")


def test_a_flag_that_overrides_a_config_is_named_as_a_flag(tmp_path):
    write_config(tmp_path, {"devices": "FP16:MYRIAD"})
    with raises("--simulate missing"):
        invoke("compile --config evo.toml --simulate never")


def test_a_configs_engine_without_a_recipe_names_keys_at_its_first_picture(tmp_path):
    write_config(tmp_path, {})
    with evo.load_config("evo.toml") as engines, raises("mean and std in preprocess"):
        engines["a"].infer(evo.Frame(np.zeros((8, 8, 3), np.uint8), "rgb"))


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("run m.onnx a.mp4 --timeout -1", "--timeout must be above 0"),
        ("run m.onnx a.mp4 --raw-format nv21", "unknown --raw-format 'nv21'"),
        ("run m.onnx a.yuv --raw-size 0x8", "Each side of --raw-size must be"),
        ("compile m.onnx --size 8x99999", "Each side of --size must be"),
        ("compare m.onnx m.onnx a.png --scale 1 --layer z", "--layer has an unknown tensor"),
    ],
)
def test_a_bad_value_stops_a_command_and_names_its_flag(command, message):
    with raises(message):
        invoke(command)


def test_compile_warns_of_a_size_that_changes_nothing():
    with pytest.warns(evo.EvoWarning, match="--size has no effect"):
        invoke("compile m.onnx --size 64x48")
