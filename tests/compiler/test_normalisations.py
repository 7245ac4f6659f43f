"""Layer normalisation, softmax and GELU each take one step, however they were written."""

import math

import numpy as np
import pytest

from evo.compiler.kernels.functions import FUNCTIONS
from tests import nets
from tests.compiler.harness import (
    LANE_COUNTS,
    assert_close,
    compiled,
    kernels_of,
    reference,
    run_guarded,
)

CENTRED = "m = ReduceMean<axes=[2]>(x) c = Sub(x, m)"
DEVIATION = "v = ReduceMean<axes=[2]>(s) e = Add(v, small) d = Sqrt(e)"
FORMS = {
    "LayerNormalization": "y = LayerNormalization(x, gain, gain)",
    "torch, opset 16": f"{CENTRED} s = Pow(c, two) {DEVIATION} n = Div(c, d) y = Mul(n, gain)",
    "Paddle": f"""t = Transpose<perm=[0,2,1]>(x) m = ReduceMean<axes=[1]>(t) u = Sub(t, m)
        c = Transpose<perm=[0,2,1]>(u) s = Pow(c, two) {DEVIATION} y = Div(c, d)""",
    "by channels": """m = ReduceMean<axes=[1]>(x) c = Sub(x, m) s = Mul(c, c)
        v = ReduceMean<axes=[1]>(s) e = Add(small, v) d = Sqrt(e) y = Div(c, d)""",
    "RMS": f"s = Pow(x, two) {DEVIATION} r = Reciprocal(d) y = Mul(x, r)",
    "Softmax": "y = Softmax(x)",
    "Softmax by channels": "y = Softmax<axis=1>(x)",
}
LOOKALIKES = [
    f"m = ReduceMean<axes=[1]>(x) c = Sub(x, m) s = Pow(c, two) {DEVIATION} y = Div(c, d)",
    f"{CENTRED} s = Pow(x, two) {DEVIATION} y = Div(c, d)",
    f"{CENTRED} s = Pow(c, two) {DEVIATION} y = Div(x, d)",
    f"{CENTRED} s = Pow(c, two) {DEVIATION} t = Transpose<perm=[0,2,1]>(d) y = Div(c, t)",
    f"{CENTRED} s = Pow(c, two) {DEVIATION} t = Transpose<perm=[1,0,2]>(d) y = Div(c, t)",
    f"m = ReduceMax<axes=[2]>(x) c = Sub(x, m) s = Pow(c, two) {DEVIATION} y = Div(c, d)",
]
GELUS = {
    "Gelu": "y = Gelu(x)",
    "torch": "a = Div(x, root) e = Erf(a) g = Add(e, one) p = Mul(x, g) y = Mul(p, half)",
    "dynamo": "a = Div(x, root) e = Erf(a) g = Add(e, one) p = Mul(half, g) y = Mul(x, p)",
    "by hand": "p = Mul(x, half) a = Div(x, root) e = Erf(a) g = Add(one, e) y = Mul(p, g)",
}


def model_of(form, shape, opset=17):
    numbers = {"two": 2, "small": 0.01, "one": 1, "half": 0.5, "root": math.sqrt(2)}
    constants = {name: np.array(value, "f") for name, value in numbers.items()}
    text = f"g (float{list(shape)} x) => (float{list(shape)} y) {{ {form} }}"
    return nets.parse(text, opset, 9, gain=nets.noise(shape[-1]), **constants)


@pytest.mark.parametrize("form", FORMS)
def test_each_form_is_one_step(tmp_path, form):
    model, feed = model_of(FORMS[form], (2, 19, 83)), {"x": nets.noise(2, 19, 83) + 3}
    executable = compiled(model, tmp_path)
    assert kernels_of(executable) in (["Normalise"], ["Normalise", "Elementwise"])
    assert_close(run_guarded(executable, feed), reference(model, feed))


@pytest.mark.parametrize("form", LOOKALIKES)
def test_lookalikes_are_right(tmp_path, form):
    model, feed = model_of(form, (9, 9, 9)), {"x": nets.noise(9, 9, 9)}
    assert_close(run_guarded(compiled(model, tmp_path), feed), reference(model, feed))


@pytest.mark.parametrize("lanes", LANE_COUNTS)
@pytest.mark.parametrize("size", [1, 2, 9, 65])
@pytest.mark.parametrize("form", ["LayerNormalization", "Softmax"])
def test_rows_of_any_length_far_from_zero(tmp_path, form, size, lanes):
    model, feed = model_of(FORMS[form], (1, 5, size)), {"x": nets.noise(1, 5, size) * 4 - 200}
    assert_close(run_guarded(compiled(model, tmp_path, lanes), feed), reference(model, feed))


@pytest.mark.parametrize(
    "form", ["y = LayerNormalization(x, gain, gain)", "y = InstanceNormalization(x, gain, gain)"]
)
def test_a_constant_row_gives_exactly_the_bias(tmp_path, form):
    model, feed = model_of(form, (1, 37, 37, 37)), {"x": np.full((1, 37, 37, 37), 123.456, "f")}
    found = run_guarded(compiled(model, tmp_path), feed)["y"]
    assert np.array_equal(found[0].diagonal().diagonal(), nets.noise(37))


@pytest.mark.parametrize("form", GELUS)
def test_gelu_is_one_accurate_function(tmp_path, monkeypatch, form):
    monkeypatch.delitem(FUNCTIONS, "erf")
    sizes = np.concatenate([np.geomspace(1e-30, 3e38, 500), np.linspace(0, 8, 2000)])
    x = np.concatenate([sizes, -sizes, [np.inf, np.nan]]).astype("f")
    found = run_guarded(compiled(model_of(GELUS[form], x.shape, 20), tmp_path), {"x": x})["y"]
    expected = x * np.vectorize(math.erfc)(x.astype(float) / -math.sqrt(2)) / 2
    np.testing.assert_allclose(found, expected, rtol=1e-6, atol=3e-7)
    np.testing.assert_allclose(found[abs(x) < 1], expected[abs(x) < 1], rtol=3e-6)
