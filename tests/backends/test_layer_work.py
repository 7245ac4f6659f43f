import numpy as np
import onnx
import pytest

import evo
from evo.backends.simulated.cost import layer_seconds
from evo.backends.simulated.profile import parse_profile
from evo.backends.simulated.work import Work, WorkCounter
from evo.graph.layers import LayerCounter
from tests import nets

N = 8 * 10 * 10  # elements of x
WEIGHTS = {
    "w": (8, 8, 1, 1),
    "square": (8, 8, 3, 3),
    "line": (8, 8, 1, 7),
    "grouped": (8, 4, 3, 3),
    "each": (8, 1, 3, 3),
    "k": (8,),
    "gain": (8, 1, 1),
}
FUSABLE = ["Add", "BatchNormalization", "Concat", "Mul", "Relu", "Sigmoid"]


def profile_with(rates=(), **keys):
    device = {"name": "A", "formats": ["FP32", "I8"], "clock_mhz": 1e-6}
    return parse_profile(device | keys | {"macs_per_cycle": dict.fromkeys([*rates, "default"], 1)})


@pytest.fixture
def work(tmp_path):
    """Return each layer's work, by the name of its output."""

    def count(body, rates=(), format="FP32", **keys):
        text = f"g (float[1,8,10,10] x) => (float[a,b,c,d] y) {{ {body} }}"
        weights = {name: nets.noise(*shape) for name, shape in WEIGHTS.items()}
        scales = nets.floats(1, 1, 2, 2)
        model = onnx.load(nets.save(tmp_path / "m.onnx", text, scales=scales, **weights))
        layers = LayerCounter(model).count({}).layers
        found = WorkCounter(model.graph, layers).count(layers, profile_with(rates, **keys), format)
        return {layer.name: amount for layer, amount in zip(layers, found, strict=True)}

    return count


@pytest.mark.parametrize(
    ("body", "launched"),
    [
        ("c = Conv(x, w)  n = BatchNormalization(c, k, k, k, k)  y = Relu(n)", "c"),
        ("c = Conv(x, w)  i = Identity(c)  s = Sigmoid(i)  y = Mul(i, s)", "c"),
        ("c = Conv(x, w)  y = Sub(c, gain)", "c"),  # as a batch normalisation
        ("c = Conv(x, w)  y = Sub(c, x)", "cy"),
        ("y = Relu(x)", "y"),
        # c must be stored for the sum, so its activation is a step of its own.
        ("c = Conv(x, w)  r = Relu(c)  d = Conv(r, w)  y = Add(d, c)", "crd"),
        ("c = Conv(x, w)  g = GlobalAveragePool(c)  s = Sigmoid(g)  y = Mul(c, s)", "cgy"),
        ("c = Conv(x, w)  d = Conv(c, w)  j = Concat<axis=1>(c, d)  y = Relu(j)", "cdy"),
    ],
)
def test_a_layer_is_fused_only_into_one_whose_result_need_not_be_stored(work, body, launched):
    found = work(body, fusable=FUSABLE)
    assert "".join(name for name in found if found[name].is_launched) == launched


def test_a_fused_layer_pays_for_other_operands_and_for_a_rate_of_its_own(work):
    body = "c = Conv(x, w)  s = Sigmoid(c)  m = Mul(c, s)  y = Add(m, x)"
    found = work(body, ["Sigmoid"], fusable=FUSABLE)
    assert [found[name] for name in "smy"] == [Work("Sigmoid", N), Work(), Work(activations=N)]


def test_a_convolution_stores_only_what_its_fused_pooling_keeps(work):
    body = "c = Conv<pads=[1,1,1,1]>(x, square)  r = Relu(c)  y = MaxPool<{}>(r)"
    halved = work(body.format("kernel_shape=[2,2], strides=[2,2]"), fusable=["MaxPool", "Relu"])
    assert (halved["c"].activations, halved["y"]) == (N + N / 4, Work())
    sliding = work(body.format("kernel_shape=[3,3], pads=[1,1,1,1]"), fusable=["MaxPool", "Relu"])
    assert (sliding["c"].activations, sliding["y"].activations) == (2 * N, 2 * N)


def test_a_result_is_written_into_one_join_and_copied_into_the_rest(work):
    body = "c = Conv(x, w)  j = Concat<axis=1>(c, x)  y = Concat<axis=1>(j, c, c)"
    found = work(body, fusable=FUSABLE)
    assert (found["j"].activations, found["y"].activations) == (2 * N, 4 * N)
    assert work(body)["y"].activations == 8 * N


@pytest.mark.parametrize(
    ("layer", "rate", "operations"),
    [
        ("Conv(x, w)", "ConvFlat", N * 8),
        ("Conv<pads=[0,3,0,3]>(x, line)", "ConvFlat", N * 56),
        ("Conv<pads=[2,2,2,2], dilations=[2,2]>(x, square)", "ConvFlat", N * 72),
        ("Conv<pads=[1,1,1,1]>(x, square)", "ConvWinograd", N * 72),
        ("Conv<pads=[1,1,1,1], strides=[2,2]>(x, square)", "Conv", N * 18),
        ("MaxPool<kernel_shape=[5,5], pads=[2,2,2,2]>(x)", "Window", N * 25),
        ("GlobalAveragePool(x)", "Window", N),
        ("LRN<size=5>(x)", "Window", N * 5),
        ('Resize<mode="linear">(x, , scales)', "Window", N * 16),
        ("Resize(x, , scales)", "default", N * 4),
    ],
)
def test_each_kind_of_layer_has_its_rate_and_count(work, layer, rate, operations):
    found = work(f"y = {layer}", ["Conv", "ConvFlat", "ConvWinograd", "Window"])["y"]
    assert (found.rate, found.operations) == (rate, operations)


def test_winograds_method_is_for_floats(work):
    assert work("y = Conv(x, square)", ["Conv", "ConvWinograd"], "I8")["y"].rate == "Conv"


@pytest.mark.parametrize(
    ("layer", "factor"),
    [
        ("Conv(x, w)", 16 / 8 * 12 / 10),
        ("Conv<group=2>(x, grouped)", 16 / 4),
        ("Conv<group=8>(x, each)", 16 / 8),
    ],
)
def test_a_convolution_computes_whole_tiles(work, layer, factor):
    padded = work(f"y = {layer}", tile={"channels": 16, "width": 4})["y"]
    assert padded.operations == pytest.approx(work(f"y = {layer}")["y"].operations * factor)


def test_weights_with_a_bandwidth_of_their_own_arrive_while_the_layer_computes():
    profile = profile_with(memory_gb_per_s=1e-9, weights_gb_per_s=1e-9)  # a byte a second
    work = Work("default", operations=100, activations=1, weights=50)
    assert layer_seconds(profile, work, "FP32", 1) == pytest.approx(200 + 4)
    assert layer_seconds(profile, work, "FP32", 1, batch=3) == pytest.approx(300 + 12)


def test_a_profile_without_the_newer_keys_keeps_its_times(tmp_path):
    """The expected times are what Evo 0.1.0 gave."""
    (tmp_path / "old.toml").write_text(OLD_PROFILE)
    weights = {"wide": nets.noise(64, 64, 3, 3), "line": nets.noise(64, 64, 1, 7)}
    weights |= {"thin": nets.noise(64, 3, 3, 3), "k": np.ones(128, np.float32)}
    model = nets.save(tmp_path / "m.onnx", OLD_MODEL, **weights)
    runtime = evo.Runtime(profiles=[tmp_path / "old.toml"])
    for format, expected in OLD_TIMES.items():
        estimate = evo.estimate(model, f"{format}:OLD", runtime)
        assert (estimate.seconds, estimate.fps) == pytest.approx(expected, rel=1e-9)


OLD_PROFILE = """
name = "OLD"
formats = ["FP16", "I8"]
streams = 2
clock_mhz = 100
macs_per_cycle = { Conv = 90, ConvWide = 140, ConvThin = 30, MaxPool = 2, default = 3 }
memory_gb_per_s = 1
link_gb_per_s = 0.1
parallel_share = 0.8
layer_overhead_us = 20
frame_overhead_ms = 0.5
fused = ["BatchNormalization"]
"""
OLD_MODEL = """g (float[1,3,21,21] x) => (float[1,128,1,1] y) {
    a = Conv(x, thin)  b = Relu(a)  c = Conv<pads=[1,1,1,1]>(b, wide)
    d = Conv<pads=[0,3,0,3]>(c, line)  e = Concat<axis=1>(c, d)
    f = BatchNormalization(e, k, k, k, k)  g = MaxPool<kernel_shape=[3,3]>(f)
    y = GlobalAveragePool(g) }"""
OLD_TIMES = {"FP16": (0.00481750201905, 262.73693836), "I8": (0.00862390986667, 143.355270566)}
