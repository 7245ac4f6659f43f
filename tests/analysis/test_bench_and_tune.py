import json
from dataclasses import astuple

import pytest
from PIL import Image

import evo
from evo.analysis.measure.tune import candidates, tune
from evo.engine.spec import DEFAULT_RUNTIME, EngineSpec
from evo.scheduling.machine import Machine
from tests import clips, nets
from tests.programs import evo_command


def test_bench_covers_both_modes_and_draws_them(colours, tmp_path):
    clip, chart = clips.write(tmp_path / "a.mp4", [clips.flat(9)] * 3), tmp_path / "chart.png"
    flags = "--instances", "1,3", "--seconds", 0.05, "--devices", "FP16:GPU", "--plot", chart
    report = json.loads(
        evo_command("bench", colours, clip, "--color", "rgb", *flags, "--json").stdout
    )
    assert (report["simulated"], report["input"]) == (True, "frames")
    assert [(row["run_mode"], row["instances"]) for row in report["rows"]] == [
        (mode, count) for mode in ("latency", "throughput") for count in (1, 3)
    ]
    for row in report["rows"]:
        assert 0 < row["latency"]["p50"] <= row["latency"]["p99"]
        assert min(row["first"], row["fps"], row["frames"], row["peak_memory"]) > 0
    assert chart.read_bytes().startswith(b"\x89PNG")


def test_bench_makes_up_tensors_of_a_given_shape(tmp_path):
    model = nets.identity(tmp_path / "m.onnx", [1, "n"])
    assert "has no fixed size" in evo_command("bench", model).stderr
    flags = "--shape", "1x9", "--seconds", 0.01, "--run-mode", "latency:cpu_threads(1)"
    lines = evo_command("bench", model, *flags).stdout.splitlines()
    assert (len(lines), lines[1].split()[:2]) == (3, ["latency:cpu_threads(1)", "1"])


@pytest.mark.slow
def test_the_tuned_config_opens_and_gives_the_same_answers(colours, tmp_path):
    Image.new("RGB", (8, 8), "blue").save(picture := tmp_path / "blue.png")
    (config := tmp_path / "conf/evo.toml").parent.mkdir()
    flags = "--color", "bgr", "--top", 1, "--goal", "latency", "--seconds", 0.1, "-o", config
    done = evo_command("tune", colours, picture, *flags)
    assert (done.stdout, done.stderr.count("<- chosen")) == (config.read_text(), 1)
    with evo.load_config(config) as engines:
        assert engines["main"].plan.mode == "latency"
        assert [each.label for each in engines["main"].infer(picture).value] == ["red"]


def test_a_candidate_whose_outputs_differ_is_left_out(tmp_path):
    frames = nets.feeds(24, 1, 3, 32, 32)
    spec = EngineSpec(nets.convnet(tmp_path / "net.onnx"), calibration=frames)
    report = tune(spec, DEFAULT_RUNTIME, [20 * x for x in frames[:4]], "throughput", 1, 0.05)
    assert report.best.devices != "I8:CPU"
    quantised = [each for each in report.candidates if each.settings.devices == "I8:CPU"]
    assert quantised
    assert all(each.fps is None and "outputs differ" in each.error for each in quantised)


@pytest.mark.usefixtures("openvino")
def test_the_candidates_cover_backends_plans_formats_and_accelerators():
    found = {
        astuple(x) for x in candidates(Machine(4, 8), ["NPU"], ["FP32", "FP16"], "throughput", 0)
    }
    modes = [
        "throughput",
        *(f"throughput:{x}" for x in ("streams(2)", "streams(1)", "cpu_threads(8)")),
    ]
    backends = "native", "onnxruntime", "openvino"
    assert found == {
        *(("FP32:CPU", m, b, "round-robin") for m in modes for b in backends),
        ("FP16:NPU", "throughput", "auto", "round-robin"),
        ("FP16:NPU,CPU", "throughput", "auto", "earliest-finish"),
    }
