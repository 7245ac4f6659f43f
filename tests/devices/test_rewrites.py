"""Each rewritten graph against onnxruntime's own run of the graph as it was written."""

from collections import Counter

import numpy as np
import onnxruntime as ort
import pytest

import evo
from evo.analysis.layer_times import layer_times
from evo.devices.arithmetic import Arithmetic
from evo.devices.optimised import optimised
from evo.devices.rewrites.blocked import block_size
from evo.devices.rewrites.narrow import Narrow
from evo.models import graphs
from evo.models.model import open_model
from evo.zoo import BUILT_IN, find_model
from tests import nets

blocked = pytest.mark.skipif(not block_size(), reason="onnxruntime has no blocked layout here")
SAME = "pads=[1,1,1,1]"


def kernel(*shape, seed=0):
    return nets.noise(*shape, seed=seed, scale=np.prod(shape[1:]) ** -0.5)


@pytest.fixture
def check(tmp_path):
    """Compares the outputs, and counts the operators that the rewrites added."""

    def run(body, shape, declared=None, outputs="y", x=None, **settings):
        dimensions = ",".join(map(str, declared or shape))
        ends = ", ".join(f"float[{','.join('?' * len(shape))}] {name}" for name in outputs)
        text = f"g (float[{dimensions}] x) => ({ends}) {{ {body} }}"
        path = nets.save(tmp_path / "m.onnx", text, **settings)
        x = nets.noise(*shape, seed=9) if x is None else x
        expected = ort.InferenceSession(path).run(None, {"x": x})
        with evo.Engine(path) as engine:
            for found, wanted in zip(engine.infer(x).outputs.values(), expected, strict=True):
                np.testing.assert_allclose(found, wanted, rtol=1e-5, atol=5e-5, strict=True)
        nodes = graphs.read(optimised(open_model(path), Arithmetic()).path).graph.node
        return Counter(node.op_type for node in nodes if ", part " in node.name)

    return run


def test_the_blocked_layout_is_recognised_wherever_onnxruntime_uses_it(tmp_path):
    path = optimised(open_model(nets.convnet(tmp_path / "m.onnx")), Arithmetic()).path
    used = any("nchwc" in node.domain for node in graphs.read(path).graph.node)
    assert bool(block_size()) == used


@blocked
@pytest.mark.parametrize("height", [6, 7, 8, 9, 11, 14, 15, 23])
@pytest.mark.parametrize("pads", [SAME, "pads=[2,0,0,1]"])
def test_a_wide_convolution_of_any_height(check, height, pads):
    weights = {"w": kernel(80, 64, 3, 3), "b": nets.noise(80)}
    assert check(f"y = Conv<{pads}>(x, w, b)", (1, 64, height, 9), **weights)["MatMul"] == 2


@blocked
@pytest.mark.parametrize("channels", [64, 68])
@pytest.mark.parametrize("activation", ["Relu", "LeakyRelu<alpha=0.3>", "Identity"])
def test_a_residual_block_with_any_batch_keeps_its_layout_between_layers(
    check, activation, channels
):
    body = f"""a = Conv(x, first)  b = Conv<{SAME}>(a, u)  c = {activation}(b)
        d = Conv<{SAME}>(c, v)  e = Add(d, a)  y = {activation}(e)"""
    weights = {name: kernel(channels, channels, 3, 3, seed=n) for n, name in enumerate("uv")}
    added = check(
        body, (3, 16, 10, 7), ("n", 16, 10, 7), first=kernel(channels, 16, 1, 1), **weights
    )
    assert (added["MatMul"], added["Transpose"]) == (4, 2)


@blocked
@pytest.mark.parametrize(
    ("body", "inputs", "declared"),
    [
        ("y = Conv<strides=[2,1]>(x, w)", 128, None),
        ("y = Conv<dilations=[1,2]>(x, w)", 128, None),
        ("y = Conv<group=2>(x, w)", 64, None),
        ('y = Conv<auto_pad="SAME_UPPER">(x, w)', 128, None),
        ("c = Conv(x, w)  y = Tanh(c)", 128, None),
        ("y = Conv(x, w)", 128, (1, 128, "h", 16)),
    ],
)
def test_other_convolutions_stay_as_they_are(check, body, inputs, declared):
    assert not check(body, (1, 128, 16, 16), declared, w=kernel(128, inputs, 3, 3))


@pytest.mark.parametrize("scale", [0.7, 1.3, 2])
def test_a_size_that_onnxruntime_infers_wrongly_does_no_harm(check, scale):
    body = f"r = Resize(x, , scales)  y = Conv<{SAME}>(r, w)"
    weights = {"scales": nets.floats(1, 1, scale, scale), "w": kernel(64, 64, 3, 3)}
    added = check(body, (1, 64, 10, 10), **weights)
    assert added or scale != 2 or not block_size()


def test_the_rewrites_can_be_turned_off(check, monkeypatch):
    assert check("y = Softmax<axis=-1>(x)", (1100, 2))
    monkeypatch.setenv("EVO_CPU_REWRITES", "0")
    assert not check("y = Softmax<axis=-1>(x)", (1100, 2))


def test_a_rewrite_that_does_not_load_is_dropped(check, monkeypatch):
    monkeypatch.setattr(Narrow, "_swapped", lambda self, name, _: self._draft.add("Nonesuch", name))
    assert not check("y = Softmax<axis=-1>(x)", (1200, 2))


JOINED = """a = Conv(x, first)
    p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(a)  b = Conv(p, second)
    up = Resize<mode="nearest", coordinate_transformation_mode="asymmetric", nearest_mode="floor">
        (b, , scales)
    j = Concat<axis=1>({})  c = Conv{}(j, last, bias) """


@blocked
@pytest.mark.parametrize(("parts", "channels"), [("a, up", 48), ("up, a, up", 80), ("a, a", 32)])
@pytest.mark.parametrize(("ending", "outputs"), [("y = Relu(c)", "y"), ("y = Add(c, a)", "yj")])
@pytest.mark.parametrize("size", [1, 3])
def test_a_join_before_a_pointwise_convolution(check, parts, channels, ending, outputs, size):
    weights = {"first": kernel(16, 16, 1, 1), "second": kernel(32, 16, 1, 1)}
    weights |= {"last": kernel(16, channels, size, size), "bias": nets.noise(16)}
    body = JOINED.format(parts, f"<{SAME}>" * (size > 1)) + ending
    added = check(body, (2, 16, 6, 8), outputs=outputs, scales=nets.floats(1, 1, 2, 2), **weights)
    assert added["Conv"] == (len(parts.split()) if size == 1 else 0)


BOXES = """e = Exp(sizes)  s = Mul(e, priors)  m = Mul(centres, gains)  h = Div(s, two)
    low = Sub(m, h)  y = Concat<axis=2>(low, m)  z = Softmax<axis=2>(x)"""
PRIORS = {"priors": nets.noise(1, 1100, 2), "gains": nets.floats(2, 3), "two": np.float32(2)}


@pytest.mark.parametrize("batch", [2, "n"])
def test_boxes_are_decoded_transposed(check, batch):
    body = "centres = Slice(x, zero, half, last)  sizes = Slice(x, half, far, last)" + BOXES
    bounds = {
        k: np.array([v]) for k, v in {"zero": 0, "half": -2, "far": 2**62, "last": -1}.items()
    }
    added = check(body, (2, 1100, 4), (batch, 1100, 4), "yz", **bounds, **PRIORS)
    assert (added["Concat"], added["Max"]) == (1, 1)


def test_so_they_are_in_an_old_opset(check):
    body = """centres = Slice<starts=[0], ends=[2], axes=[2]>(x)
        sizes = Slice<starts=[2], ends=[4], axes=[2]>(x)"""
    assert check(body + BOXES, (1, 1100, 4), outputs="yz", opset=9, **PRIORS)["Transpose"] == 3


def test_a_softmax_keeps_extreme_values_and_spreads_no_nan(check):
    x = nets.noise(1100, 3)
    x[:3] = [[1e30, 0, -1e30], [-np.inf, 0, 0], [np.nan, 1, 2]]
    assert check("y = Softmax<axis=-1>(x)", x.shape, x=x)["Exp"] == 1


@pytest.mark.parametrize(
    "body",
    [
        "y = Softmax<axis=1>(x)",
        "y = Concat<axis=1>(x, x)",
        "y = Slice(x, one, far, one)",
        "y = Slice(x, one, far, two, two)",
    ],
)
def test_work_along_other_axes_stays_as_it_is(check, body):
    bounds = {name: np.array([n]) for name, n in {"one": 1, "two": 2, "far": 9999}.items()}
    assert not check(body, (1, 1100, 4), **{k: v for k, v in bounds.items() if k in body})


@blocked
@pytest.mark.parametrize("name", ["resnet18", "rfb320", "yolox_nano"])
def test_real_models_pass_their_trial(request, built_in, name):
    path = (
        built_in(name)
        if name in BUILT_IN
        else request.getfixturevalue("data") / f"models/{name}.onnx"
    )
    graph = graphs.read(optimised(find_model(path)[0], Arithmetic()).path).graph
    assert any(", part " in node.name for node in graph.node)


@blocked
def test_a_profile_counts_the_parts_as_their_layer(tmp_path):
    text = f"g (float[1,64,8,8] x) => (float[1,64,8,8] y) {{ y = Conv<{SAME}>(x, w) }}"
    model = open_model(nets.save(tmp_path / "m.onnx", text, w=kernel(64, 64, 3, 3)))
    times = layer_times(model, "FP32", 1, [{"x": nets.noise(1, 64, 8, 8)}])
    assert [each.op for each in times if "Reorder" not in each.op] == ["Conv"]
