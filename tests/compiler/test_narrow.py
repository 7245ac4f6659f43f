"""Convolutions on 8-bit and 16-bit values, with each instruction and with its twin in plain IR."""

import dataclasses

import ml_dtypes
import numpy as np
import pytest
from onnx import helper, numpy_helper

from evo.compiler import dot_products, target
from evo.compiler.algorithms import Options
from evo.compiler.assembly import build_program
from evo.compiler.integer_weights import integer_weights
from evo.compiler.runtime.executable import Executable
from evo.graph.passes.relax_quantisation import relax
from tests import nets
from tests.compiler.harness import assert_close, lowered, reference, run_guarded, target_with
from tests.compiler.quantised import random_layer
from tests.marks import seeds

KINDS = {
    f"{kind.name}-{lanes}": (kind, lanes)
    for kind, lane_counts in [
        (dot_products.VNNI, (16, 8)),
        (dot_products.BYTE_PAIRS, (16, 8)),
        (dot_products.WORD_PAIRS, (16, 8)),
        (dot_products.SDOT, (4,)),
        (dot_products.BFLOAT16_PAIRS, (16,)),
    ]
    for lanes in lane_counts
}


def build(model, folder, kind=dot_products.VNNI, lanes=16, is_real=False, options=None):
    """Compile with this dot product wherever it applies, however small the layer."""
    host = target.host_target()
    is_present = kind in host.dot_products and lanes <= host.lanes
    if is_real and not is_present:
        pytest.skip(f"this CPU lacks {kind.name} with {lanes} lanes")
    chosen = dataclasses.replace(
        target_with(lanes),
        cpu=host.cpu,
        features=host.features,
        dot_products=(kind,),
        emulates_dot_products=not is_real,
    )
    build_program(lowered(*relax(model)), chosen, folder, options or Options())
    return Executable(folder)


def arithmetic_of(executable):
    return [layer.arithmetic for layer in executable.program.layers if layer.macs]


@pytest.mark.usefixtures("always_narrow")
@pytest.mark.parametrize("is_real", [True, False], ids=["instruction", "twin"])
@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("seed", seeds(6, quick=1))
def test_a_random_layer_is_exact(tmp_path, seed, name, is_real):
    kind, lanes = KINDS[name]
    is_integer = kind is not dot_products.BFLOAT16_PAIRS
    model, feed = random_layer([seed, lanes, len(name), is_real], kind.max_weight, is_integer)
    executable = build(model, tmp_path, kind, lanes, is_real, Options(bfloat16="rounded"))
    assert arithmetic_of(executable) == ["I8" if is_integer else "BF16"]
    assert_close(run_guarded(executable, feed, threads=2), reference(model, feed), 1e-6)


@pytest.mark.usefixtures("always_narrow")
@pytest.mark.parametrize(("largest", "arithmetic"), [(64, "I8"), (127, "FP32")])
def test_byte_pairs_are_used_only_where_they_cannot_saturate(tmp_path, largest, arithmetic):
    text = """g (float[1,32,4,4] x) => (float[1,16,4,4] y) {
        q = QuantizeLinear(x, one) d = DequantizeLinear(q, one)
        w = DequantizeLinear(steps, one) y = Conv(d, w) }"""
    steps = np.full((16, 32, 1, 1), largest, np.int8)
    steps[:, 0] = largest - 1
    model = nets.parse(text, one=np.array(1, "f"), steps=steps)
    feed = {"x": np.full((1, 32, 4, 4), 255, "f")}
    executable = build(model, tmp_path, dot_products.BYTE_PAIRS, 8, is_real=True)
    assert arithmetic_of(executable) == [arithmetic]
    np.testing.assert_array_equal(run_guarded(executable, feed)["y"], 255 * (32 * largest - 1))


@pytest.mark.slow
@pytest.mark.usefixtures("always_narrow")
def test_producers_store_integers_through_pools_and_joins(tmp_path):
    def pair(name, step):
        return f"{name}_q = QuantizeLinear({name}, {step}, zero) {name}_d = DequantizeLinear({name}_q, {step}, zero)"  # noqa: E501

    text = f"""g (float[1,8,8,16] image) => (float[1,4,4,16] out) {{
        x = Transpose<perm=[0,3,1,2]>(image) {pair("x", "fine")}
        w = DequantizeLinear(steps, small) wide = DequantizeLinear(more_steps, small)
        a = Conv(x_d, w) {pair("a", "fine")} b = Conv(a_d, w) s = Add(b, a_d) {pair("s", "fine")}
        j = Concat<axis=1>(s_d, x_d) {pair("j", "coarse")}
        p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(j_d) {pair("p", "coarse")}
        y = Conv(p_d, wide) out = Transpose<perm=[0,2,3,1]>(y) }}"""
    random = np.random.default_rng(0)
    model = nets.parse(
        text,
        fine=np.array(0.03, "f"),
        coarse=np.array(0.05, "f"),
        small=np.array(0.003, "f"),
        zero=np.array(100, np.uint8),
        steps=random.integers(-127, 128, (16, 16, 1, 1), np.int8),
        more_steps=random.integers(-127, 128, (16, 32, 1, 1), np.int8),
    )
    executable, feed = build(model, tmp_path), {"image": nets.noise(1, 8, 8, 16)}
    kernels = [layer.kernel for layer in executable.program.layers]
    # The input is quantised once, and again for the join's coarser step. Nothing else is a pass.
    assert sorted(kernels) == [*["Elementwise"] * 2, *["NarrowConvolution"] * 3, "Pool"]
    assert executable.program.arena_bytes <= 8 * 8 * (16 + 16 + 32)
    assert_close(run_guarded(executable, feed), reference(model, feed), 0.03)


def test_a_quantiser_that_stays_in_float_still_saturates(tmp_path):
    text = """g (float[64] x) => (float[64] y) {
        q = QuantizeLinear(x, step) y = DequantizeLinear(q, step) }"""
    x = np.linspace(-3, 9, 64, dtype="f")
    executable = build(nets.parse(text, step=np.array(6 / 255, "f")), tmp_path)
    np.testing.assert_allclose(run_guarded(executable, {"x": x})["y"], x.clip(0, 6), 1e-6)


@pytest.mark.usefixtures("always_narrow")
@pytest.mark.parametrize("is_real", [True, False], ids=["instruction", "twin"])
def test_bfloat16_rounds_to_the_nearest_and_keeps_nan(tmp_path, is_real):
    graph = nets.parse("g (float[1,2,1,999] x) => (float[1,1,1,999] y) { }")
    graph.graph.node.append(helper.make_node("Conv", ["x", "w"], ["y"]))
    graph.graph.initializer.append(
        numpy_helper.from_array(nets.floats(1, 1).reshape(1, 2, 1, 1), "w")
    )
    x = np.zeros((1, 2, 1, 999), "f")
    x[0, 0, 0] = [np.nan, np.inf, -np.inf, 1 + 2**-8, 1 + 3 * 2**-8, *nets.noise(994)]
    kind = dot_products.BFLOAT16_PAIRS
    executable = build(graph, tmp_path, kind, 16, is_real, Options(bfloat16="all"))
    expected = x[:, :1].astype(ml_dtypes.bfloat16).astype("f")
    np.testing.assert_array_equal(run_guarded(executable, {"x": x})["y"], expected)


def test_integers_are_recovered_from_dequantised_weights():
    random = np.random.default_rng(0)
    steps = np.array([random.integers(-n, n + 1, 200) for n in (0, 1, 5, 64, 100, 127)])
    steps = np.vstack([steps, np.arange(200) - 128])
    weights = (steps * random.random((7, 1))).astype("f")
    found, scales = integer_weights(weights)
    np.testing.assert_allclose(found * scales[:, None], weights, 1e-6)
    lopsided = (np.arange(256, dtype="f") - 40)[None] * 0.01
    found, scales = integer_weights(lopsided)
    np.testing.assert_allclose(found * scales[:, None], lopsided, atol=0.01)
    assert integer_weights(nets.noise(4, 200)) is None


@pytest.mark.usefixtures("always_narrow")
@pytest.mark.parametrize(("added", "value"), [(1, 0), (2, 0), (2, -7), (3, 0.5), (8, 0), (17, 2)])
def test_padded_channels_are_stored_in_bfloat16(tmp_path, added, value):
    text = """g (float[1,8,9,9] x) => (float[n,c,h,w] y) {
        p = Pad(x, pads, value) y = Conv<strides=[2,2]>(p, taps) }"""
    model = nets.parse(
        text,
        pads=np.array([0, 0, 0, 0, 0, added, 0, 0]),
        value=np.array(value, "f"),
        taps=nets.noise(33, 8 + added, 4, 4, scale=4).round(),
    )
    feed, kind = {"x": nets.noise(1, 8, 9, 9, scale=4).round()}, dot_products.BFLOAT16_PAIRS
    executable = build(model, tmp_path, kind, is_real=True, options=Options(bfloat16="all"))
    assert "BF16" in arithmetic_of(executable)
    assert_close(run_guarded(executable, feed), reference(model, feed), 1e-6)
