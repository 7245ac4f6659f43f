"""What holds for every command alike."""

import json
import shutil
from pathlib import Path

import pytest
from PIL import Image

from tests import clips, nets
from tests.programs import evo_command, run
from tests.tasks.test_detect import ROWS, fixed

PICTURES = "m.onnx in/a.png --color rgb"
REPORTS = {
    "bench": f"{PICTURES} --seconds 0.01 --run-mode latency",
    "cache": "",
    "check": "FP16:MYRIAD",
    "compare": f"m.onnx {PICTURES} --layers",
    "convert": "m.onnx FP16 half.onnx",
    "devices": "",
    "estimate": "m.onnx --devices FP16:MYRIAD",
    "inspect": "m.onnx",
    "plan": "m.onnx --devices FP16:MYRIAD --cameras 1 --fps 5",
    "profile": f"{PICTURES} --seconds 0.01",
    "run": f"{PICTURES} --classify",
    "tune": "m.onnx --seconds 0.01",
}
CAMERA = """
engines.dogs = { model = "m.onnx", postprocess = { task = "detect", decoder = "yolov8" } }

[cameras.door]
source = "a.mp4"
motion = true
zones.yard = [[100, 100], [500, 100], [500, 300], [100, 300]]
lines.gate = [[0, 50], [640, 50]]
"""


@pytest.fixture
def evo(tmp_path, colours):
    shutil.copy(colours, tmp_path / "m.onnx")
    (tmp_path / "in").mkdir()
    Image.new("RGB", (9, 9), "red").save(tmp_path / "in/a.png")
    return lambda words: evo_command(*words.split(), cwd=tmp_path)


def fields(value, prefix=""):
    if isinstance(value, list):
        return {field for each in value for field in fields(each, f"{prefix}[]")}
    if isinstance(value, dict) and value:
        return {field for key, each in value.items() for field in fields(each, f"{prefix}.{key}")}
    return {prefix}


def lost_fields(name, report):
    pinned = json.loads(Path(__file__).with_name("fields.json").read_text())[name].split()
    return set(pinned) - fields(report)


@pytest.mark.parametrize("command", REPORTS)
def test_no_json_field_is_lost(evo, command):
    report = json.loads(evo(f"{command} {REPORTS[command]} --json").stdout)
    assert lost_fields(command, report) == set()


@pytest.mark.slow
@pytest.mark.usefixtures("evo")
@pytest.mark.parametrize("command", REPORTS)
def test_a_command_imports_what_it_needs(tmp_path, command):
    """The other tests' commands start with most of Evo imported."""
    done = evo_command(command, *REPORTS[command].split(), cwd=tmp_path, run=run)
    assert done.returncode == 0, done.stderr


def test_a_run_without_tracks_does_not_import_scipy(evo, tmp_path):
    done = run("-X", "importtime", "-m", "evo", "run", *PICTURES.split(), cwd=tmp_path)
    assert (done.returncode, "numpy" in done.stderr, "scipy" in done.stderr) == (0, True, False)


@pytest.mark.slow
def test_no_json_field_of_cameras_is_lost(evo, tmp_path):
    fixed(tmp_path, ROWS.T)
    clips.write(tmp_path / "a.mp4", [clips.flat(0, 640, 320)])
    (tmp_path / "evo.toml").write_text(CAMERA)
    row = json.loads(evo("run --config evo.toml --events e.jsonl --json").stdout)
    event = json.loads((tmp_path / "e.jsonl").read_text().splitlines()[0])
    report = json.loads(evo("check --config evo.toml --json").stdout)
    assert lost_fields("run --track --motion", row) == set()
    assert lost_fields("run --events", event) == set()
    assert lost_fields("check --config", report) == set()


@pytest.mark.parametrize(
    "words",
    [
        "bench m.onnx in --color rgb --plot in/a.png",
        f"compare m.onnx {PICTURES} --plot in/a.png",
        "run m.onnx other.png --color rgb --calibration in -o in/a.png",
    ],
)
def test_no_output_replaces_an_input(evo, tmp_path, words):
    before = (tmp_path / "in/a.png").read_bytes()
    assert "would overwrite an input" in evo(words).stderr
    assert (tmp_path / "in/a.png").read_bytes() == before


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("bench m.onnx --plot chart.xyz", "file type 'xyz'"),
        (f"compare m.onnx {PICTURES} --plot nowhere/chart.png", "Cannot write"),
        (f"bench {PICTURES} --shape 1x3x8x8", "--shape sizes random tensors"),
    ],
)
def test_a_mistake_is_found_before_the_work(evo, words, message):
    done = evo(words)
    assert (done.returncode, done.stdout, message in done.stderr) == (2, "", True)


def test_a_quantised_model_runs_as_i8_and_as_nothing_else(evo, tmp_path):
    text = """g (float[1,3,8,8] x) => (float[1,3,8,8] y) {
        q = QuantizeLinear(x, step)  y = DequantizeLinear(q, step) }"""
    nets.save(tmp_path / "m.onnx", text, step=nets.floats(0.1))
    assert evo(f"run {PICTURES}").returncode == 0
    for command in "estimate m.onnx", "inspect m.onnx":
        assert "Use I8" in evo(f"{command} --devices FP16:MYRIAD").stderr


def test_a_flag_can_turn_a_configs_task_off(evo, tmp_path):
    (tmp_path / "evo.toml").write_text('engines.a = {model = "m.onnx", postprocess = "classify"}')
    done = evo("run --config evo.toml in --color rgb --task none --json")
    assert json.loads(done.stdout)["value"] is None
