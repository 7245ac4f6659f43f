from pathlib import Path

import numpy as np
import pytest

import evo
from evo.backends.simulated import profile
from tests import nets
from tests.nets import floats

STICK = """
name = "STICK"
formats = ["FP16", "FP32"]
streams = 2
clock_mhz = 1
macs_per_cycle = { Conv = 10, default = 2 }
frame_overhead_ms = 3
"""


@pytest.fixture
def runtime_with(tmp_path):
    def load(text):
        (tmp_path / "stick.toml").write_text(text)
        return evo.Runtime(profiles=[tmp_path / "stick.toml"])

    return load


def scaled(path, weight):
    text = "g (float[n] x) => (float[n] y) { a = Mul(x, w)  y = Sqrt(a) }"
    return nets.save(path, text, w=floats(weight))


def output(model, devices, x):
    with evo.Engine(model, devices) as engine:
        return engine.infer(floats(x)).outputs["y"][0]


def test_fp16_rounds_weights_on_the_cpu_and_activations_too_when_simulated(tmp_path):
    model, half = scaled(tmp_path / "m.onnx", 0.1), lambda x: np.float32(np.float16(x))
    assert output(model, "FP32:GPU", 7.7) == np.sqrt(np.float32(7.7) * np.float32(0.1))
    assert output(model, "FP16:CPU", 7.7) == np.sqrt(np.float32(7.7) * half(0.1))
    assert output(model, "FP16:MYRIAD", 7.7) == half(np.sqrt(half(half(7.7) * half(0.1))))


def test_overflow_shows_with_a_warning(tmp_path):
    with pytest.warns(evo.EvoWarning, match="overflow on the simulated GPU.*output 'y'"):
        assert output(scaled(tmp_path / "a.onnx", 1000), "FP16:GPU", 1000) == np.inf
    with pytest.warns(evo.EvoWarning, match="weights 'w'"):
        assert output(scaled(tmp_path / "b.onnx", 1e6), "FP16:GPU", 1) == np.inf
    assert output(tmp_path / "b.onnx", "FP16:CPU", 1) == 1000


@pytest.mark.parametrize(
    ("devices", "run_mode", "extra", "seconds"),
    [
        ("FP16:STICK", "latency", "", 0.013),
        ("FP16:STICK.1", "throughput", "", 0.023),
        ("FP32:STICK", "latency", "", 0.023),
        ("FP32:STICK", "latency", "format_speed = {FP32 = 0.25}", 0.043),
        ("FP16:STICK", "latency", "fused = ['Add']", 0.003),
        ("FP16:STICK", "latency", "memory_gb_per_s = 0.12", 0.014),
        ("FP16:STICK", "latency", "link_gb_per_s = 0.04", 0.015),
        ("FP16:STICK", "latency", "layer_overhead_us = 500", 0.0135),
        ("FP16:STICK", "latency", "parallel_share = 0.5", 0.018),
    ],
)
def test_a_frame_is_held_for_its_modelled_time(
    double, runtime_with, devices, run_mode, extra, seconds
):
    with evo.Engine(double, devices, run_mode, runtime=runtime_with(STICK + extra)) as engine:
        timing = engine.infer(np.ones(20_000, np.float32)).timing
    assert timing.modelled == pytest.approx(seconds)
    assert timing.inference >= seconds * 0.99
    assert "(simulated)" in str(engine.stats())


def test_the_timeout_is_judged_by_modelled_time(double, runtime_with):
    swift = runtime_with(
        STICK.replace("overhead_ms = 3", "overhead_ms = 0").replace("mhz = 1", "mhz = 999")
    )
    with evo.Engine(double, "FP32:STICK", device_timeout=1e-6, runtime=swift) as engine:
        assert engine.infer(floats(1)).timing.inference > 1e-6
    runtime = runtime_with(STICK)
    with evo.Engine(double, "FP16:STICK", device_timeout=1e-3, runtime=runtime) as engine:
        assert "modelled at 0.003 s" in str(engine.submit(floats(1)).exception())


@pytest.mark.parametrize("fault", ["fail_after", "hang_after"])
def test_losing_a_device_can_be_rehearsed(double, runtime_with, fault):
    runtime = runtime_with(f"{STICK}faults = {{ {fault} = 2 }}")
    settings = {"dispatch": "priority", "device_timeout": 1, "runtime": runtime}
    with evo.Engine(double, "FP16:STICK,CPU", **settings) as engine:
        devices = [engine.infer(floats(1)).device for _ in range(4)]
    assert devices == ["STICK", "STICK", "CPU", "CPU"]


def test_a_missing_device_is_warned_of_once_or_refused(double):
    with pytest.warns(evo.SimulatedDeviceWarning) as caught, evo.Engine(double, "FP16:MYRIAD,CPU"):
        evo.Engine(double, "FP16:MYRIAD").close()
        evo.Engine(double, "FP16:GPU", simulate="always").close()
    assert [(str(each.message)[:20], each.filename) for each in caught] == [
        ("MYRIAD is simulated:", __file__)
    ]
    with pytest.raises(evo.DeviceError, match="MYRIAD is missing"):
        evo.Engine(double, "FP16:MYRIAD", simulate="never")
    with pytest.raises(evo.DeviceError, match=r"NPU is missing.*only on real hardware"):
        evo.Engine(double, "FP16:NPU")


def test_a_profile_belongs_to_its_own_runtime(double, runtime_with):
    with pytest.raises(evo.FormatError, match="STICK does not support I8"):
        evo.Engine(double, "I8:STICK", runtime=runtime_with(STICK))
    with pytest.raises(evo.DescriptorError, match="Unknown device 'STICK'"):
        evo.Engine(double, "FP16:STICK")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("streams", "stream", "unknown key 'stream'; did you mean 'streams'"),
        ("clock_mhz = 1", "", "'clock_mhz' is missing"),
        ("clock_mhz = 1", "clock_mhz = 0", "clock_mhz must be at least 1e-09, not 0"),
        ("Conv", "conv", "unknown operator 'conv'; did you mean 'Conv'"),
        (", default = 2", "", "macs_per_cycle: the key 'default' is missing"),
        ("streams = 2", "fusable = ['Window']", "unknown operator 'Window'"),
        ("streams = 2", "tile = { width = 0 }", "tile: width must be"),
        ("streams = 2", "error_margin = { I8 = 0.1 }", "error_margin: unknown key 'I8'"),
        ('"FP32"', '"F32"', "did you mean 'FP32'"),
        ("streams = 2", "streams = true", "streams must be a whole number, not True"),
        ("streams = 2", "streams = 2000", "streams must be at most 1,024, not 2000"),
        ("streams = 2", "parallel_share = nan", "parallel_share must be"),
        ("streams = 2", "fused = 'Relu'", "fused must be a list, not 'Relu'"),
        ("default = 2", "default = '2,5'", "macs_per_cycle: default must be a number, not '2,5'"),
        ("STICK", "my stick", "name must be capitals"),
        ('"STICK"', '"CPU"\nunsupported = ["Add"]', "the CPU runs every operator"),
    ],
)
def test_bad_profiles(runtime_with, old, new, message):
    with pytest.raises(evo.ConfigError, match=rf"stick\.toml: .*{message}"):
        runtime_with(STICK.replace(old, new))


def test_the_built_in_profiles_pass_the_checks_that_they_are_spared():
    files = Path(profile.__file__).with_name("profiles").glob("*.toml")
    assert {x.name: x for x in map(profile.load_profile, files)} == profile.built_in_profiles()


def test_fp16_on_the_cpu_keeps_an_epsilon(tmp_path):
    text = "g (float[n] x) => (float[n] y) { d = Add(x, epsilon)  y = Div(x, d) }"
    assert output(nets.save(tmp_path / "m.onnx", text, epsilon=floats(1e-12)), "FP16:CPU", 0) == 0


@pytest.mark.parametrize("devices", ["FP16:CPU", "FP16:GPU"])
def test_arithmetic_on_shapes_is_never_rounded(tmp_path, devices):
    text = """g (float[n] x) => (float[m] y) {
        size = Shape(x)
        real = Cast<to=1>(size)
        part = Mul(real, share)
        end = Cast<to=7>(part)
        y = Slice(x, start, end) }"""
    model = nets.save(tmp_path / "m.onnx", text, share=floats(0.7), start=np.array([0]))
    with evo.Engine(model, devices) as engine:
        assert len(engine.infer(np.ones(10_000, np.float32)).outputs["y"]) == 7000
