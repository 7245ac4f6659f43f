"""Products in which each row of inputs gets its own 8-bit range, with each instruction."""

import numpy as np
import pytest

from evo.compiler import dot_products
from evo.graph.passes import row_quantisation
from evo.graph.passes.node_names import name_nodes
from tests import nets
from tests.compiler.harness import assert_close, kernels_of, reference, run_guarded
from tests.compiler.quantised import row_layer
from tests.compiler.test_narrow import KINDS, arithmetic_of, build
from tests.marks import seeds

pytestmark = pytest.mark.usefixtures("always_narrow")

WIDE_ENOUGH = [name for name in KINDS if name.startswith(("vnni", "word_pairs", "sdot"))]


@pytest.mark.parametrize("is_real", [True, False], ids=["instruction", "twin"])
@pytest.mark.parametrize("name", WIDE_ENOUGH)
@pytest.mark.parametrize("seed", seeds(6, quick=1))
def test_rows_that_lie_on_their_own_steps_are_exact(tmp_path, seed, name, is_real):
    kind, lanes = KINDS[name]
    model, feed = row_layer([seed, lanes])
    executable = build(model, tmp_path, kind, lanes, is_real)
    assert arithmetic_of(executable) == ["I8"]
    found, expected = run_guarded(executable, feed, 3)["y"], reference(model, feed)["y"]
    for row, truth in zip(found, expected, strict=True):  # whose sizes are far apart
        assert_close({"y": row}, {"y": truth}, 2e-5)


def product(weights):
    depth, columns = weights.shape
    text = f"g (float[5,{depth}] x) => (float[5,{columns}] y) {{ y = MatMul(x, w) }}"
    model = nets.parse(text, w=weights)
    name_nodes(model.graph)
    return model, row_quantisation.convertible_nodes(model)


def test_the_largest_sums_do_not_saturate_without_vnni(tmp_path):
    weights = np.ones((4096, 16), "f") * np.resize(nets.floats(1, -1), 16)
    weights[0] = 1 / 127  # or else fewer steps would hold them all
    model, layers = product(weights)
    rounded, feed = row_quantisation.round_weights(model, layers), {"x": np.ones((5, 4096), "f")}
    words = build(rounded, tmp_path / "words", dot_products.WORD_PAIRS, 8, is_real=True)
    assert arithmetic_of(words) == ["I8"]
    assert_close(run_guarded(words, feed), reference(model, feed), 1e-6)
    assert arithmetic_of(build(rounded, tmp_path / "bytes", dot_products.BYTE_PAIRS)) == ["FP32"]


def test_the_emulation_rounds_as_the_code_does(tmp_path):
    (model, layers), feed = product(nets.noise(70, 24)), {"x": nets.noise(5, 70, seed=1)}
    found = run_guarded(build(row_quantisation.round_weights(model, layers), tmp_path), feed)
    assert_close(found, reference(row_quantisation.emulate(model, layers), feed), 1e-5)
    assert_close(found, reference(model, feed), 0.02)


def test_a_blank_row_is_exact_and_a_bad_one_is_nan(tmp_path):
    (model, layers), x = product(nets.noise(70, 24)), nets.noise(5, 70)
    x[0], x[1, 69], x[2, 3] = 0, np.nan, -np.inf
    executable = build(row_quantisation.round_weights(model, layers), tmp_path)
    found = run_guarded(executable, {"x": x})["y"]
    assert not found[0].any()
    assert np.isnan(found[1:3]).all()
    assert np.isfinite(found[3:]).all()


def test_a_dynamically_quantised_file_uses_the_same_kernels_and_shares_its_rows(tmp_path):
    layer = """s{0} = MatMulInteger(q, w{0}, zero) f{0} = Cast<to=1>(s{0})
        both{0} = Mul(scale, step) y{0} = Mul(f{0}, both{0})"""
    text = f"""g (float[9,40] x) => (float[9,32] y0, float[9,32] y1)
        {{ q, scale, zero = DynamicQuantizeLinear(x) {layer.format(0)} {layer.format(1)} }}"""
    w0, w1 = np.random.default_rng(0).integers(-127, 128, (2, 40, 32), np.int8)
    model, x = nets.parse(text, w0=w0, w1=w1, step=np.array(0.01, "f")), nets.noise(9, 40)
    x[0] *= 100  # which would leave the other rows a few steps of one shared range
    executable = build(model, tmp_path)
    assert arithmetic_of(executable) == ["I8", "I8"]
    assert kernels_of(executable).count("QuantiseRows") == 1
    found = run_guarded(executable, {"x": x})["y1"]
    assert_close({"y": found[1:]}, {"y": x[1:] @ w1.astype("f") / 100}, 0.02)


def test_8_bit_weights_alone_do_not_allow_rounding_the_input(tmp_path):
    text = """g (float[5,64] x) => (float[5,32] y) { w = DequantizeLinear(steps, step)
        y = MatMul(x, w) }"""
    steps = np.random.default_rng(0).integers(-127, 128, (64, 32), np.int8)
    model = nets.parse(text, steps=steps, step=np.array(0.01, "f"))
    assert arithmetic_of(build(model, tmp_path)) == ["FP32"]
