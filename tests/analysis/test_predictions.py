import json
import tomllib

import numpy as np
import onnx
import pytest

import evo
from evo.analysis.predict import fit, synthetic
from evo.analysis.predict.capacity_planning import plan
from evo.analysis.predict.deployment import deploy
from evo.analysis.predict.device_fit import Measurement, fit_device
from evo.backends.simulated.cost import CostModel, Workload
from evo.backends.simulated.profile import load_profile, parse_profile
from evo.backends.simulated.work import Work
from tests import nets
from tests.programs import evo_command


def test_eve_follows_tis_rule_on_an_untrained_design(tmp_path):
    text = """g (float[1,3,36,64] x, float[3] k, float[10,3,3,3] w1, float[16,10,3,3] w2)
        => (float[1,16,15,29] y) {
        a = BatchNormalization(x, k, k, k, k)
        b = Conv(a, w1)
        c = MaxPool<kernel_shape=[3,3], strides=[2,2], ceil_mode=1>(b)
        y = Conv(c, w2) }"""
    estimate = evo.estimate(nets.save(tmp_path / "m.onnx", text), "I8:EVE")
    assert (estimate.macs, estimate.cycles) == (1_207_742, 123_037)
    assert [layer.shape for layer in estimate.layers][1:3] == [(1, 10, 34, 62), (1, 10, 17, 31)]
    assert estimate.seconds == pytest.approx(123_037 / 535e6, rel=1e-5) == 1 / estimate.fps


def test_the_estimate_is_what_paces_the_simulation(tmp_path):
    text = "g (float[b,n] x) => (float[b,n] y) { a = Add(x, x)  b = Sin(a)  y = Add(b, a) }"
    model, x = nets.save(tmp_path / "m.onnx", text), np.ones((1, 5000), np.float32)
    with pytest.raises(evo.ConfigError, match="no fixed size"):
        evo.estimate(model, "FP16:MYRIAD")
    estimate = evo.estimate(model, "FP16:MYRIAD", shapes=x.shape)
    assert [layer.device for layer in estimate.layers] == ["MYRIAD", "CPU", "MYRIAD"]
    # x in and a out, then a and b in and y out, at two bytes an element.
    assert estimate.devices[0].transfers == pytest.approx(5 * 5000 * 2 / 0.4e9)
    for devices, cuts in ("FP16:MYRIAD", None), ("FP16:GPU,MYRIAD", ["a"]):
        with evo.Engine(model, devices, split_at=cuts) as engine:
            expected = evo.estimate(model, devices, split_at=cuts, shapes={"x": x.shape}).seconds
            assert engine.infer(x).timing.modelled == pytest.approx(expected)


def test_myriad_leaves_3d_convolutions_alone_to_the_cpu(tmp_path):
    text = """g (float[1,2,4,4,4] x) => (float[1,2,4,16] y) {
        a = Conv(x, w3)  b = Reshape(a, flat)  y = Conv(b, w2) }"""
    weights = {"w3": nets.noise(2, 2, 1, 1, 1), "w2": nets.noise(2, 2, 1, 1)}
    model = nets.save(tmp_path / "m.onnx", text, flat=np.array([1, 2, 4, 16]), **weights)
    printed = evo_command("inspect", model, "--devices", "FP16:MYRIAD", "--layers").stdout
    assert "a       Conv      1x2x4x4x4  CPU\n" in printed
    assert "gets 3 layers in 2 pieces.\nMYRIAD leaves 1 node to the CPU: a (Conv3D)." in printed


@pytest.mark.slow
def test_a_fit_recovers_the_profile_that_made_its_times():
    device = {"name": "NPU", "formats": ["FP16"], "streams": 2, "clock_mhz": 1000}
    rates = {"Conv": 200, "ConvWinograd": 400, "ConvThin": 50, "ConvDepthwise": 30, "MatMul": 150}
    rates |= {"Window": 20, "Sigmoid": 4, "Tanh": 4, "default": 10}
    numbers = {"memory_gb_per_s": 30, "weights_gb_per_s": 10, "link_gb_per_s": 2}
    numbers |= {"parallel_share": 0.8, "layer_overhead_us": 5, "frame_overhead_ms": 0.2}
    structure = {"fusable": ["Add", "BatchNormalization", "Clip", "LeakyRelu", "Relu"]}
    structure |= {"tile": {"channels": 16}}
    true = parse_profile(device | numbers | structure | {"macs_per_cycle": rates})
    measurements = []
    for name, network in synthetic.networks():
        costs = CostModel(network, true, true, "FP16")
        times = (costs.frame({}, units).seconds for units in (1, 2))
        measurements.append(Measurement(name, network, *times))
    keys = fit_device(device, measurements)
    assert {key: keys[key] for key in structure} == structure
    assert {key: keys[key] for key in numbers} == pytest.approx(numbers, rel=0.1)
    assert {key: keys["macs_per_cycle"][key] for key in rates} == pytest.approx(rates, rel=0.25)


def test_cross_validation_shows_an_error_that_the_fit_hides():
    guess = parse_profile(
        {"name": "A", "formats": ["I8"], "clock_mhz": 1e-6, "macs_per_cycle": {"default": 1}}
    )
    workload = Workload({Work(operations=100): 1}, 0, "I8")
    samples = [fit.Sample("quick", workload, 100), fit.Sample("slow", workload, 121)]
    fitted = fit.fit(guess, [("default",)], samples)
    assert workload.seconds(fitted, 1) == pytest.approx(110, rel=1e-3)
    ratios = fit.cross_validate(guess, [("default",)], samples)
    assert ratios == pytest.approx([1 / 1.21, 1.21], rel=1e-3)
    # 2.92 is the 95th percentile of Student's distribution with two degrees of freedom.
    assert fit.error_margin(ratios, 2) == pytest.approx(1.21**2.92 - 1, rel=1e-2)


def test_the_range_comes_from_each_profiles_margin(tmp_path):
    text = "g (float[500] x) => (float[500] y) { a = Neg(x)  y = Neg(a) }"
    model = nets.save(tmp_path / "m.onnx", text)
    for name, mhz, margin in ("FAST", 0.1, 0.25), ("SLOW", 0.03, 0.5):
        (tmp_path / f"{name}.toml").write_text(
            f'name = "{name}"\nformats = ["FP32", "I8"]\nclock_mhz = {mhz}\n'
            f"macs_per_cycle.default = 1\nerror_margin.FP32 = {margin}"
        )
    runtime = evo.Runtime(profiles=list(tmp_path.glob("*.toml")))
    both = evo.estimate(model, "FP32:FAST,SLOW", runtime)
    assert both.devices[0].fps_range == pytest.approx((80, 125))
    assert (both.fps_range, both.notes) == (pytest.approx((80 + 20, 125 + 45)), ())
    assert "Expect 100.0 to 170.0 frames a second" in str(both)
    split = evo.estimate(model, "FP32:FAST,SLOW", runtime, split_at=["a"])
    assert split.fps_range == pytest.approx((40, 90))
    deployment = deploy(model, "FP32:FAST,SLOW", runtime)
    report = plan(deployment, evo.parse_run_mode("throughput"), "priority", 1, 5, 1, 2)
    assert "Expect 100.0 to 170.0 frames a second" in str(report)

    unknown = evo.estimate(model, "I8:FAST,EVE", runtime)
    assert unknown.fps_range is None
    assert "Expect" not in str(unknown)
    assert "the error of FAST and EVE in I8 is not known" in str(unknown)


@pytest.mark.slow
def test_calibrate_writes_a_profile_that_estimate_reads(tmp_path):
    model, profile = nets.convnet(tmp_path / "net.onnx"), tmp_path / "cpu.toml"
    quickly = "--seconds", 0.1, "--backend", "onnxruntime"  # which compiles none of its networks
    assert evo_command("calibrate", *quickly, "-o", profile).returncode == 0
    assert tomllib.loads(profile.read_text())["format_speed"].keys() == {"FP16", "BF16", "I8"}
    done = evo_command("estimate", model, "--devices", "FP32:CPU", "--profile", profile, "--json")
    report = json.loads(done.stdout)
    assert (report["macs"], report["notes"]) == (1_667_424, [])
    assert report["fps_range"][0] < report["fps"] < report["fps_range"][1]
    assert "Only a real device can be measured" in evo_command("calibrate", "MYRIAD").stderr


@pytest.fixture
def planned(tmp_path):
    """FAST takes 10 ms a frame, and SLOW takes 100."""
    text = "g (float[500] x) => (float[500] y) { a = Neg(x)  y = Neg(a) }"
    model = nets.save(tmp_path / "m.onnx", text)
    for name, mhz in ("FAST", 0.1), ("SLOW", 0.01):
        keys = f'name = "{name}"\nformats = ["FP32"]\nclock_mhz = {mhz}\nmacs_per_cycle.default = 1'
        (tmp_path / f"{name}.toml").write_text(keys)
    runtime = evo.Runtime(profiles=list(tmp_path.glob("*.toml")))

    def run(devices, cameras, fps, dispatch="round-robin", in_flight=2, split_at=None):
        deployment = deploy(model, f"FP32:{devices}", runtime, split_at)
        return plan(
            deployment, evo.parse_run_mode("throughput"), dispatch, cameras, fps, 20, in_flight
        )

    return run


def test_a_plan_batches_the_frames_that_are_waiting(tmp_path):
    text = "g (float[1,500] x) => (float[1,500] y) { a = Neg(x)  y = Neg(a) }"
    model = nets.save(tmp_path / "m.onnx", text)
    keys = 'formats = ["FP32"]\nclock_mhz = 1\nmacs_per_cycle.default = 1\nframe_overhead_ms = 9'
    for name in "CARD", "CPU":  # a call takes 9 ms, and 1 ms for each frame
        (tmp_path / f"{name}.toml").write_text(f'name = "{name}"\n{keys}')
    runtime = evo.Runtime(profiles=list(tmp_path.glob("*.toml")))

    def run(devices, cameras, dispatch="round-robin", split_at=None):
        deployment = deploy(model, f"FP32:{devices}", runtime, split_at)
        mode = evo.parse_run_mode("throughput:batch(6)")
        return plan(deployment, mode, dispatch, cameras, 20, 10, 2)

    assert run("CARD", 1).latency.p99 == pytest.approx(0.010, rel=0.02)  # no frame waits for more
    assert (run("CARD", 15).dropped, run("CARD", 15).bottleneck) == (0, None)
    assert run("CARD", 40).fps == pytest.approx(6 / 0.015, rel=0.01)
    for dispatch in "round-robin", "earliest-finish":
        both = run("CARD,CPU", 40, dispatch)
        assert both.fps == pytest.approx(400 + 100, rel=0.01)
        assert "can take 500.0 frames a second" in both.verdict
        assert "Frames are not batched on CPU, because" in str(both)
    split = run("CARD,CARD.1", 40, split_at=["a"])
    assert split.fps == pytest.approx(1 / 0.0095, rel=0.01)
    assert "not batched on CARD and CARD.1, because a split model" in str(split)


def test_a_plan_finds_the_bottleneck(planned):
    easy = planned("FAST", 4, 10)
    assert (easy.dropped, easy.bottleneck, easy.fps) == (0, None, 40)
    assert easy.latency.p99 == pytest.approx(0.01, rel=0.02)
    hard = planned("FAST,SLOW", 10, 22)
    assert (hard.bottleneck, hard.fps) == ("devices", pytest.approx(110, rel=0.01))
    assert 0 <= hard.produced - hard.delivered - hard.dropped <= 30
    assert planned("SLOW,SLOW.1,SLOW.2", 1, 25, in_flight=1).bottleneck == "in_flight"
    split = planned("FAST,SLOW", 3, 10, split_at=["a"])
    assert (split.bottleneck, split.fps) == ("SLOW", pytest.approx(20, rel=0.01))


@pytest.mark.parametrize(
    ("dispatch", "frames"),
    [("round-robin", [50, 50]), ("priority", [100, 0]), ("earliest-finish", [0, 100])],
)
def test_a_plan_follows_the_dispatch_policy(planned, dispatch, frames):
    assert [each.frames for each in planned("SLOW,FAST", 1, 5, dispatch).devices] == frames


def test_products_in_disguise_are_counted_and_bodies_are_owned_up_to(tmp_path):
    text = """g (float[5,8] x, float[8,6] k) => (float[1,1,3] y) {
        a = Einsum<equation="ij,jk->ik">(x, k)
        b = If(yes) <then_branch = t () => (float[5,6] p) { p = Neg(a) },
                     else_branch = e () => (float[5,6] q) { q = Abs(a) }>
        c = Unsqueeze(b, axis)
        "", y = LSTM<hidden_size=3>(c, w, r) }"""
    weights = {"w": nets.noise(1, 12, 6), "r": nets.noise(1, 12, 3), "axis": np.array([1])}
    estimate = evo.estimate(
        nets.save(tmp_path / "m.onnx", text, yes=np.array(True), **weights), "I8:EVE"
    )
    assert [layer.macs for layer in estimate.layers] == [5 * 8 * 6, 30, 0, 5 * (72 + 36)]
    assert estimate.notes[0].startswith("The work of 1 layer, from 'b' on, is not counted")


def test_two_equal_layer_groups_overlap(planned):
    busy, alone = (planned("SLOW,SLOW.1", 1, 1000, in_flight=n, split_at=["a"]) for n in (4, 1))
    assert busy.fps >= 1.8 * alone.fps


def test_a_size_that_the_model_cannot_run_gets_no_estimate(tmp_path):
    text = """g (float[1,1,h,w] x) => (float[1,1,h,w] y) {
        half = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x)
        whole = Resize(half, , scales)
        y = Add(x, whole) }"""
    model = nets.save(tmp_path / "m.onnx", text, scales=nets.floats(1, 1, 2, 2))
    assert evo.estimate(model, "I8:EVE", shapes=(1, 1, 8, 8)).macs
    with pytest.raises(evo.ConfigError, match=r"y gets \(1, 1, 9, 8\) and \(1, 1, 8, 8\)"):
        evo.estimate(model, "I8:EVE", shapes=(1, 1, 9, 8))


def test_a_batch_pays_once_for_weights_and_overheads(tmp_path):
    text = "g (float[1,20] x) => (float[1,10] y) { y = MatMul(x, w) }"
    graph = onnx.load(nets.save(tmp_path / "m.onnx", text, w=nets.noise(20, 10)))
    (tmp_path / "slow.toml").write_text(
        """name = "SLOW"
        formats = ["FP32"]
        clock_mhz = 1e-6  # so a MAC, an element read or written, or one sent, takes a second
        macs_per_cycle.default = 1
        memory_gb_per_s = 4e-9
        link_gb_per_s = 4e-9
        layer_overhead_us = 3e6
        frame_overhead_ms = 7e3"""
    )
    profile = load_profile(tmp_path / "slow.toml")
    costs = CostModel(graph, profile, profile, "FP32")
    for batch in 1, 4:
        assert costs.frame({}, 1, batch).seconds == pytest.approx(batch * (200 + 30 + 30) + 210)
