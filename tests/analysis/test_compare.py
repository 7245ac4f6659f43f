import json
import math

import numpy as np
import pytest
from PIL import Image

import evo
from evo.analysis.compare.layers import find_first_divergence
from evo.analysis.compare.report import LayerComparison
from evo.precision.agreement import Agreement
from evo.precision.metrics import Difference
from evo.tasks.detect import Detection
from tests import clips, nets
from tests.programs import evo_command

NAN, INF = math.nan, math.inf


def test_the_metrics_by_hand():
    report, epsilon = evo.compare([1, 2, 3, 6], [0, 2, 4, 4]), 2**-23
    p, q = np.array([epsilon, 0.2, 0.4, 1]), np.array([epsilon, 0.5, 1, 1])
    metrics = dict(report.metrics)
    assert metrics.pop("StandardDeviation") == {
        "tested": {"mean": 3, "std": pytest.approx(3.5**0.5)},
        "reference": {"mean": 2.5, "std": pytest.approx(2.75**0.5)},
    }
    assert metrics == pytest.approx(
        {
            "CosineSimilarity": 40 / (50**0.5 * 6),
            "MaxAbsoluteError": 2,
            "MeanAbsoluteError": 1,
            "RootMeanSquareError": 1.5**0.5,
            "AccumulatedRelativeError": 0.75,
            "MaxRelativeError": 0.5,
            "MeanRelativeError": 0.1875,
            "RelativeEuclideanDistance": 6**0.5 / 6,
            "KullbackLeiblerDivergence": sum(p / p.sum() * np.log(p / p.sum() / (q / q.sum()))),
            "ShareWithinThreshold": 0.25,
        }
    )
    assert (report.agreement, report.passed) == (0.25, False)


@pytest.mark.parametrize(
    ("x", "y", "settings", "passed"),
    [
        ([0] * 19 + [1], [0] * 20, {}, True),
        ([0] * 18 + [1, 1], [0] * 20, {}, False),
        ([100.5], [100], {}, False),
        ([100.5], [100], {"relative": True}, True),
        ([5], [0], {"relative": True}, False),
        ([0] * 99 + [NAN], [0] * 100, {"required": 0}, False),
        ([0] * 100, [0] * 99 + [INF], {}, False),
        ([INF], [-INF], {}, False),
        ([NAN], [NAN], {}, False),
        ([NAN, INF, 0], [NAN, INF, 0], {}, True),
        (np.uint8([0]), np.uint8([1]), {"threshold": 1}, True),
    ],
)
def test_what_passes(x, y, settings, passed):
    report = evo.compare(x, y, **settings)
    assert json.loads(json.dumps(report.to_dict(), allow_nan=False))["passed"] is passed


def test_frames_add_up_to_one_array():
    x, y, difference = nets.noise(3, 50) + 1e4, nets.noise(3, 50, seed=1), Difference()
    for pair in zip(x, y, strict=True):
        difference.add(*pair)
    parts, whole = difference.metrics(), dict(evo.compare(x, y).metrics)
    assert parts["StandardDeviation"]["tested"] == pytest.approx(
        whole.pop("StandardDeviation")["tested"]
    )
    del whole["KullbackLeiblerDivergence"]
    assert {name: parts[name] for name in whole} == pytest.approx(whole)


@pytest.mark.parametrize(("x", "y"), [(np.ones((3, 4)), np.ones((4, 3))), ([], []), (["a"], ["a"])])
def test_arrays_that_cannot_be_compared(x, y):
    with pytest.raises(evo.FrameError):
        evo.compare(x, y)


def test_a_box_matches_once_in_its_own_class_and_invented_ones_count():
    car, count = Detection((0, 0, 10, 10), 0.9, 2, "car"), Agreement(evo.Detect("yolox"))
    count.add([car._replace(box=(0, 0, 10, 6))], [car, car])
    count.add([car._replace(class_id=3), car._replace(box=(0, 0, 10, 4)), car, car], [car])
    assert (count.matched, count.expected, count.total) == (2, 3, 5)


def test_engines_are_judged_on_their_task(colours):
    frames = [evo.Frame(clips.flat(colour), "rgb") for colour in np.eye(3) * 255]
    with (
        evo.Engine(
            colours, preprocess=evo.Preprocess(color="bgr"), postprocess=evo.Classify()
        ) as a,
        evo.Engine(colours, preprocess=evo.Preprocess(), postprocess=evo.Classify()) as b,
    ):
        report = evo.compare(a, b, frames)
    assert str(report).endswith("FAILED: 33.3% (top-1 agreement) over 3 frames; 95.0% is required.")


@pytest.mark.filterwarnings("ignore:FP16 overflow", "ignore:Without sample frames")
@pytest.mark.parametrize("converted", [False, True])
def test_the_layer_that_overflows_is_named(tmp_path, converted):
    tested = model = nets.overflowing(tmp_path / "m.onnx")
    if converted:
        tested = evo.convert(model, "FP16", tmp_path / "h.onnx").path
    with (
        evo.Engine(tested, "FP16:MYRIAD", postprocess=evo.Classify()) as ours,
        evo.Engine(model, postprocess=evo.Classify()) as theirs,
    ):
        report = evo.compare(ours, theirs, nets.feeds(2, 1, 64), layers=True)
        named = evo.compare(ours, theirs, nets.feeds(1, 1, 64), layers=["grown"])
        with pytest.raises(evo.ConfigError, match="did you mean 'square'"):
            evo.compare(ours, theirs, [], layers=["sqare"])
    assert [layer.name for layer in report.layers] == ["grown", "square", "root", "y"]
    assert (report.suspect, report.passed, report.simulated) == ("square", False, True)
    assert [(layer.name, layer.mismatched) for layer in named.layers] == [("grown", 0)]


@pytest.mark.filterwarnings("ignore::evo.EvoWarning")
def test_the_layer_where_the_error_grows_is_named(tmp_path):
    model, frames = nets.fragile(tmp_path / "m.onnx"), nets.feeds(8, 1, 4, 8, 8)
    report = evo.convert(model, "I8", tmp_path / "i8.onnx", frames, tolerance=1, keep_float="first")
    with evo.Engine(report.path, "I8:CPU") as ours, evo.Engine(model) as theirs:
        layers = {
            each.name: each.distance for each in evo.compare(ours, theirs, frames, True).layers
        }
        assert evo.compare(ours, theirs, frames, layers=["first", "back", "y"]).suspect == "back"
    assert layers["first"] == 0 < layers["second"] < 0.02 < 0.5 < layers["back"]


def test_the_command_is_a_gate_for_arrays(tmp_path):
    np.save(tmp_path / "a.npy", [1.0, 2.0]), np.save(tmp_path / "b.npy", [1.0, 2.5])
    (tmp_path / "c.npy").touch()
    done = evo_command("compare", "a.npy", "b.npy", "--json", cwd=tmp_path)
    assert (done.returncode, json.loads(done.stdout)["metrics"]["MaxAbsoluteError"]) == (1, 0.5)
    assert (
        evo_command(*["compare", "a.npy", "b.npy", "--threshold", "0.5"], cwd=tmp_path).returncode
        == 0
    )
    assert evo_command("compare", "a.npy", "c.npy", cwd=tmp_path).returncode == 2


@pytest.mark.slow
def test_the_commands_convert_from_a_video_and_compare_by_layer(tmp_path):
    nets.convnet(tmp_path / "m.onnx")
    clips.write(tmp_path / "a.mp4", [clips.flat((8 * n, 255 - 8 * n, 90)) for n in range(30)])
    command = "convert m.onnx I8 i8.onnx --calibration a.mp4 --color rgb --classify --json"
    assert json.loads(evo_command(*command.split(), cwd=tmp_path).stdout)["frames"] == 30
    command = "compare i8.onnx m.onnx a.mp4 --color rgb --classify --plot layers.png"
    done = evo_command(*command.split(), cwd=tmp_path)
    assert (done.returncode, "(top-1 agreement) over 30 frames" in done.stdout) == (0, True)
    with Image.open(tmp_path / "layers.png") as chart:
        assert chart.size == (1000, 450)


def test_harmless_clipping_before_a_sigmoid_is_no_suspect():
    rows = [("clipped", "Conv", 0.3), ("gate", "Sigmoid", 0.002), ("broken", "Conv", 0.2)]
    layers = [LayerComparison(n, op, {"RelativeEuclideanDistance": d}, 0) for n, op, d in rows]
    assert find_first_divergence(layers) == "broken"


@pytest.mark.filterwarnings("ignore:FP16 overflow")
def test_dispatch_cannot_hide_an_overflow(tmp_path):
    model, frames = nets.overflowing(tmp_path / "m.onnx"), nets.feeds(1, 1, 64)
    with (
        evo.Engine(model, "FP16:CPU,MYRIAD", dispatch="priority") as both,
        evo.Engine(model, "FP16:CPU") as cpu,
    ):
        assert not evo.compare(both, cpu, frames).passed
        assert "no overflow could show" in str(evo.compare(cpu, cpu, frames))
