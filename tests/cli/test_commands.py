import json
import shutil

import numpy as np
import pytest
from PIL import Image

from tests.programs import evo_command


@pytest.fixture
def folder(tmp_path, colours):
    shutil.copy(colours, tmp_path / "m.onnx")
    (tmp_path / "in").mkdir()
    for name, colour in {"2.png": "red", "10.PNG": "blue", "[red]é.png": "lime"}.items():
        Image.new("RGB", (9, 9), colour).save(tmp_path / "in" / name)
    (tmp_path / "in/notes.txt").write_text("not an image")
    return tmp_path


def lines(text):
    return [json.loads(line) for line in text.splitlines()]


def test_run_prints_a_table_and_a_summary(folder):
    done = evo_command(
        *["run", "m.onnx", "in", "--color", "rgb", "--top", "1", "--devices", "FP16:MYRIAD"],
        cwd=folder,
    )
    assert done.stdout == (
        "source         device              result\n"
        "in/2.png       MYRIAD (simulated)  red 99%\n"
        "in/10.PNG      MYRIAD (simulated)  blue 99%\n"
        "in/[red]é.png  MYRIAD (simulated)  green 99%\n"
    )
    assert "MYRIAD (simulated)  3" in done.stderr
    assert done.returncode == 0


def test_a_bad_file_is_reported_and_the_rest_go_on(folder):
    (folder / "in/3.png").touch()
    done = evo_command(
        *["run", "m.onnx", "in/?.png", "gone*", "--scale", "1/255", "--classify", "--json"],
        cwd=folder,
    )
    outcomes = {r["source"]: r["error"] or r["value"][0]["label"] for r in lines(done.stdout)}
    assert outcomes == {
        "in/2.png": "red",
        "in/3.png": "in/3.png is empty.",
        "gone*": "No file matches gone*.",
    }
    assert "error: in/3.png is empty." in done.stderr
    assert done.returncode == 1


def test_flags_override_a_config_and_tensors_never_overwrite_each_other(folder):
    (folder / "evo.yaml").write_text(
        "engines: {a: {model: gone.onnx}, b: {model: m.onnx, preprocess: {scale: 1}}}"
    )
    flags = "--config evo.yaml --engine b --color bgr --tensors raw -o out.jsonl"
    done = evo_command("run", "in/2.png", "in/2.png", *flags.split(), cwd=folder)
    assert (done.returncode, done.stdout) == (0, "")
    assert len(lines((folder / "out.jsonl").read_text())) == 2
    for name in "2.npz", "2-2.npz":
        with np.load(folder / "raw" / name) as saved:
            assert saved["scores"].tolist() == [[0, 0, 5 * 255]]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("run m.onnx in", "--color, --scale"),
        ("run m.onnx", "at least one input"),
        ("run gone.onnx in", "does not exist"),
        ("run m.onnx in --mean a,b", "--mean takes numbers"),
        ("run m.onnx in --engine a", "add --config"),
        (
            "run m.onnx in --scale 1 -o no/such/out",
            "name a file in a folder that can be written to",
        ),
        ("run m.onnx in --scale 1 -o in/2.png", "would overwrite an input"),
        ("run m.onnx in --scale 1 -o m.onnx", "would overwrite an input"),
        ("check FP32:GPU,MYRIAD", "Did you mean 'FP16:GPU,MYRIAD'?"),
        ("check FP32:CPU Latency", "Did you mean 'latency'?"),
    ],
)
def test_a_mistake_gets_a_message_and_status_2(folder, command, message):
    done = evo_command(*command.split(), cwd=folder)
    assert message in done.stderr
    assert done.returncode == 2


def test_check_explains_the_plan_and_needs_no_hardware():
    done = evo_command("check", "FP16:CPU,MYRIAD", "throughput:cpu_threads(1)")
    assert "CPU     on auto    1 of 1 thread  FP16 weights, computed in FP32" in done.stdout
    done = evo_command("check", "I8:NPU", "--json")
    assert (done.returncode, json.loads(done.stdout)["plan"]) == (0, None)


@pytest.mark.slow
def test_devices_says_what_is_real():
    report = json.loads(evo_command("devices", "--json").stdout)
    found = {each["name"]: each for each in report["devices"]}
    assert (found["CPU"]["simulated"], found["MYRIAD"]["simulated"]) == (False, True)
    assert (found["CPU"]["status"], found["MYRIAD"]["status"]) == ("real", "simulated")
    assert "OpenVINO 2022.3" in evo_command("devices").stdout
