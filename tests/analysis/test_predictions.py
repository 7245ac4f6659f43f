import json
import tomllib

import numpy as np
import onnx
import pytest

import evo
from evo.analysis.predict import synthetic
from evo.analysis.predict.capacity_planning import plan
from evo.analysis.predict.deployment import Deployment
from evo.analysis.predict.fit import Sample, fit
from evo.backends.simulated.cost import CostModel
from evo.backends.simulated.profile import built_in_profiles, load_profile
from evo.graph.layers import LayerCounter
from tests import nets
from tests.programs import evo_command

# Frames a second for ResNet-18, ResNet-50 and MobileNet-v2, in OpenVINO 2022.1's benchmark table.
PUBLISHED = {
    "FP16:MYRIAD": (97.8, 29.0, 86.3),
    "FP32:GPU": (255, 92, 478),
    "FP16:GPU": (568, 168, 873),
    "I8:GPU": (923, 397, 1969),
}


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


def test_the_built_in_profiles_fit_the_published_speeds(built_in, tmp_path):
    models = built_in("resnet18"), built_in("resnet50"), nets.mobilenet_v2(tmp_path / "m.onnx")
    for devices, speeds in PUBLISHED.items():
        assert [evo.estimate(each, devices).fps for each in models] == pytest.approx(
            speeds, rel=0.13
        )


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


def test_a_fit_recovers_the_profile_that_made_its_times():
    cpu, samples = built_in_profiles()["CPU"], []
    for _, network in synthetic.networks():
        costs, layers = CostModel(network, cpu, cpu, "FP32"), LayerCounter(network).count({}).layers
        samples.append(Sample(layers, 0, costs.frame({}, 1).seconds, costs.frame({}, 2).seconds))
    keys = fit(samples, cpu.streams, cpu.clock_mhz, 4)
    assert keys["macs_per_cycle"] == pytest.approx(cpu.macs_per_cycle)
    for key in "memory_gb_per_s", "parallel_share", "layer_overhead_us", "frame_overhead_ms":
        assert keys[key] == pytest.approx(getattr(cpu, key))


def test_calibrate_writes_a_profile_that_estimate_reads(tmp_path):
    model, profile = nets.convnet(tmp_path / "net.onnx"), tmp_path / "cpu.toml"
    quickly = "--seconds", 0.1, "--backend", "onnxruntime"  # which compiles none of its networks
    assert evo_command("calibrate", *quickly, "-o", profile).returncode == 0
    assert tomllib.loads(profile.read_text())["format_speed"].keys() == {"FP16", "BF16", "I8"}
    done = evo_command("estimate", model, "--devices", "FP32:CPU", "--profile", profile, "--json")
    report = json.loads(done.stdout)
    assert (report["macs"], report["notes"]) == (1_667_424, [])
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
        deployment = Deployment(model, f"FP32:{devices}", runtime, split_at)
        return plan(
            deployment, evo.parse_run_mode("throughput"), dispatch, cameras, fps, 20, in_flight
        )

    return run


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
