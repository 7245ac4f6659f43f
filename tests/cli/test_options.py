"""An option means the same in every command that has it, and none is ignored in silence."""

import json
import re
import shutil
import tomllib
import warnings
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import typer.main
from PIL import Image
from typer.testing import CliRunner

import evo
from evo.cli import app
from evo.cli.engines import read_runtime_flags
from tests import clips, nets
from tests.tasks.test_detect import ROWS, fixed

COMMANDS = typer.main.get_command(app).commands
# Each of these commands gives the option a meaning of its own, which docs/cli.md lists.
OWN_MEANINGS = {
    "--config": {"check", "devices", "events"},
    "--json": {"events", "run"},
    "--layers": {"compare"},
    "--limit": {"events", "run"},
    "--output": {"events", "run", "tune"},
    "--plot": {"compare"},
    "--seconds": {"bench", "plan"},
}
OWN_DEFAULTS = {"--limit", "--seconds"}
CONFIG = """
runtime.cpu_threads = 1
engines.other.model = "gone.onnx"

[engines.main]
model = "free.onnx"
devices = "FP16:MYRIAD,CPU"
run_mode = "throughput"
dispatch = "priority"
backend = "onnxruntime"
preprocess = { width = 24, height = 16 }

[cameras]
a = { source = "a.mp4", engine = "main", max_fps = 5 }
b = { source = "b.mp4", engine = "main", max_fps = 4 }
c = { source = "c.mp4", engine = "other" }
"""
FROM_CONFIG = "--config evo.toml --engine main"
FROM_FLAGS = "free.onnx --devices FP16:MYRIAD,CPU --width 24 --height 16"


@pytest.fixture(autouse=True)
def folder(tmp_path, colours, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(colours, "m.onnx")
    nets.save(tmp_path / "free.onnx", "g (float[1,3,h,w] x) => (float[1,3,h,w] y) { y = Relu(x) }")
    Image.new("RGB", (9, 9), "red").save("a.png")
    np.save("a.npy", np.ones(3))
    Path("evo.toml").write_text(CONFIG)


def invoke(words):
    """Run a command in this process, and return its standard output and its warnings."""
    with warnings.catch_warnings(record=True, action="always", category=evo.EvoWarning) as caught:
        result = CliRunner().invoke(app, words.split(), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout, [str(warning.message) for warning in caught]


def options_by_flag():
    matrix = defaultdict(dict)
    for name, command in COMMANDS.items():
        for option in command.params:
            if option.opts[0].startswith("--"):
                matrix[option.opts[0]][name] = option
    return matrix


def test_an_option_is_the_same_in_every_command():
    for flag, options in options_by_flag().items():
        forms = {
            (tuple(each.opts), tuple(each.secondary_opts), each.is_flag, each.metavar)
            for each in options.values()
        }
        assert len(forms) == 1, flag
        assert len({(each.multiple, each.required) for each in options.values()}) == 1, flag
        defaults = {each.default for each in options.values()}
        assert len(defaults) == 1 or flag in OWN_DEFAULTS, flag
        usual = options.keys() - OWN_MEANINGS.get(flag, set())
        assert len({options[name].help for name in usual}) == 1, flag


def test_every_option_has_help_that_says_whether_it_repeats():
    for flag, options in options_by_flag().items():
        for option in options.values():
            assert ("May be repeated." in option.help) == option.multiple, flag


def test_a_command_that_takes_a_configs_engine_can_choose_it():
    matrix = options_by_flag()
    assert matrix["--config"].keys() - {"devices", "events"} == matrix["--engine"].keys()
    assert matrix["--devices"].keys() <= matrix["--profile"].keys()


@pytest.mark.parametrize(
    ("command", "flags"),
    [
        ("estimate", ""),
        ("inspect", "--backend onnxruntime"),
        ("plan", "--dispatch priority --run-mode throughput:cpu_threads(1) --cameras 2 --fps 5"),
    ],
)
def test_a_config_stands_for_the_model_and_its_flags(command, flags):
    from_config, from_flags = (
        re.sub(r"Name the task.*?\.", "", invoke(f"{command} {words} --json")[0])
        for words in (FROM_CONFIG, f"{FROM_FLAGS} {flags}")
    )
    assert from_config == from_flags
    overridden = json.loads(invoke(f"{command} {FROM_CONFIG} --devices FP16:MYRIAD --json")[0])
    assert [device["name"] for device in overridden["devices"]] == ["MYRIAD"]


def test_inspect_and_estimate_follow_the_engines_defaults():
    report = json.loads(invoke("inspect m.onnx --backend onnxruntime --json")[0])
    assert [(row["name"], row["backend"]) for row in report["devices"]] == [("CPU", "onnxruntime")]
    assert invoke("estimate m.onnx") == invoke("estimate m.onnx --devices FP32:CPU")


def test_check_can_check_one_engine_and_its_cameras():
    report = json.loads(invoke(f"check {FROM_CONFIG} --json")[0])
    assert (list(report["engines"]), list(report["cameras"])) == (["main"], ["a", "b"])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("estimate", "Give a model"),
        (f"plan m.onnx {FROM_CONFIG}", "and not both"),
        ("inspect --config evo.toml", "several engines"),
        ("inspect m.onnx --backend onnx", "onnxruntime"),
        ("inspect m.onnx --simulate newer", "'never'"),
        ("estimate m.onnx --engine main", "add --config"),
        ("check FP32:CPU --engine main", "add --config"),
        (f"tune {FROM_CONFIG} -o evo.toml", "would overwrite an input"),
        ("run m.onnx a.mp4 --track-anchor top", "--track-anchor"),
    ],
)
def test_a_mistake_is_refused(words, message):
    with pytest.raises(evo.ConfigError, match=message):
        invoke(words)


@pytest.mark.parametrize(
    ("words", "warning"),
    [
        ("compare a.npy a.npy --top 1 --devices FP32:CPU", "--devices and --top have no effect"),
        ("convert m.onnx FP16 half.onnx --method kl", "--method has no effect"),
        ("run m.onnx a.png -o o.jsonl --color rgb --no-live", "--no-live has no effect"),
        (
            "run m.onnx a.png -o o.jsonl --color rgb --calibration a.png",
            "--calibration has no effect",
        ),
        ("bench m.onnx --seconds 0.01 --max-fps 5", "--max-fps has no effect"),
    ],
)
def test_an_option_without_effect_gets_a_warning(words, warning):
    backend = " --backend onnxruntime" if words.startswith(("run", "bench")) else ""
    assert any(text.startswith(warning) for text in invoke(words + backend)[1])


def test_track_anchor_chooses_the_point_that_a_zone_follows(tmp_path):
    model = fixed(tmp_path, ROWS.T)
    clips.write(tmp_path / "a.mp4", [clips.flat(0, 640, 320)])
    run = f"run {model} a.mp4 --detect yolov8 --backend onnxruntime --track -o o.jsonl"
    invoke(run)
    x1, y1, x2, y2 = json.loads(Path("o.jsonl").read_text())["value"][0]["box"]
    upper = y1 + (y2 - y1) * 0.9
    run += f" --zone z={x1},{y1},{x2},{y1},{x2},{upper},{x1},{upper} --events e.jsonl"

    assert any("give --track-anchor" in text for text in invoke(f"{run} --anchor center")[1])
    assert '"id": 1,' not in Path("e.jsonl").read_text()
    invoke(f"{run} --track-anchor center")
    assert '"kind": "enter", "id": 1,' in Path("e.jsonl").read_text()


def test_a_profile_is_added_to_a_configs_runtime():
    sample = (Path(__file__).parents[2] / "samples/accelerator.toml").read_text()
    name = tomllib.loads(sample)["name"]
    for file, device in {"a": "A", "b": "B", "new_b": "B"}.items():
        Path(f"{file}.toml").write_text(sample.replace(f'"{name}"', f'"{device}"'))
    Path("evo.toml").write_text(f'runtime.profiles = ["a.toml", "b.toml"]\n{CONFIG}')
    spec = read_runtime_flags({"config": Path("evo.toml"), "profile": [Path("new_b.toml")]})
    assert ([path.stem for path in spec.profiles], spec.cpu_threads) == (["a", "new_b"], 1)
