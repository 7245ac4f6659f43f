"""Dense layers by Winograd's inner product, which any CPU can test."""

import dataclasses

import numpy as np
import pytest

from evo.compiler import algorithms
from evo.compiler.assembly import build_program
from evo.compiler.errors import OutOfRangeError
from evo.compiler.operations import WinogradProduct
from evo.compiler.runtime.executable import Executable
from tests import nets
from tests.compiler.harness import (
    assert_close,
    kernels_of,
    lowered,
    reference,
    run_guarded,
    target_with,
)
from tests.marks import seeds

ROWS, DEPTH, COLUMNS = 20, 1000, 48


@pytest.fixture(autouse=True)
def use_it_wherever_allowed(monkeypatch):
    monkeypatch.setattr(algorithms, "_cost", lambda x, _: not isinstance(x, WinogradProduct))
    monkeypatch.setattr("evo.compiler.assembly._MIN_PIECE_MACS", 1)


def build(model, folder):
    target = dataclasses.replace(target_with(16), has_spare_adders=True)
    build_program(lowered(model), target, folder)
    return Executable(folder)


def product(weights, folder):
    text = f"g (float[{ROWS},{DEPTH}] x) => (float[{ROWS},{COLUMNS}] y) {{ y = MatMul(x, w) }}"
    return build(nets.parse(text, w=weights), folder)


@pytest.mark.parametrize("seed", seeds(20, quick=3))
def test_a_random_layer_matches_on_any_number_of_threads(tmp_path, seed):
    random = np.random.default_rng(seed)

    def pick(*options, count=None):
        return random.choice(options, count).tolist()

    depth, filters, taps = pick(32, 33, 49, 130), pick(32, 33, 48, 100), pick(1, 1, 2, 3, count=2)
    shape = [pick(1, 2), depth, *pick(5, 8, 23, count=2)]
    settings = f"strides={pick(1, 2, count=2)}, dilations={pick(1, 2, count=2)}"
    text = f"""g (float{shape} x) => (float[n,c,h,w] y) {{
        c = Conv<{settings}, pads={pick(0, 0, 1, 2, count=4)}>(x, w, bias)
        y = {pick("Relu", "Sigmoid")}(c) }}"""
    weights = nets.noise(filters, depth, *taps, scale=0.1)
    model, feed = nets.parse(text, w=weights, bias=nets.noise(filters)), {"x": nets.noise(*shape)}
    executable = build(model, tmp_path)
    assert "WinogradProduct" in kernels_of(executable)
    alone = run_guarded(executable, feed)
    assert_close(alone, reference(model, feed), 1e-5)
    assert np.array_equal(run_guarded(executable, feed, 3, at_start=True)["y"], alone["y"])


@pytest.mark.parametrize("kind", ["signed", "positive", "outliers"])
def test_each_output_is_accurate_whatever_the_scales(tmp_path, kind):
    """Rows, channels and filters each differ in size by up to twelve powers of ten."""
    random = np.random.default_rng(0)
    rows, channels, filters = (10 ** random.uniform(-6, 6, n) for n in (ROWS, DEPTH, COLUMNS))
    x = abs(nets.noise(ROWS, DEPTH)) if kind == "positive" else nets.noise(ROWS, DEPTH)
    if kind == "outliers":
        x[:, :: DEPTH // 3 + 1] *= 1000  # which are paired with each other
    x = (x * rows[:, None] * channels).astype("f")
    weights = (nets.noise(DEPTH, COLUMNS, seed=1) / channels[:, None] * filters).astype("f")
    executable = product(weights, tmp_path)
    assert "WinogradProduct" in kernels_of(executable)
    error = run_guarded(executable, {"x": x})["y"] - x.astype(float) @ weights
    typical = np.outer(np.linalg.norm(x / channels, axis=1), filters)
    assert abs(error / typical).max() < 5e-5
    assert np.sqrt(np.mean((error / typical) ** 2)) < (1e-5 if kind == "outliers" else 2e-6)


def test_blank_rows_and_filters_give_exact_zeros_and_nan_stays_in_its_row(tmp_path):
    weights, x = nets.noise(DEPTH, COLUMNS), nets.noise(ROWS, DEPTH)
    weights[:, 5], weights[7], x[0], x[1, -1] = 0, 0, 0, np.nan
    found = run_guarded(product(weights, tmp_path), {"x": x})["y"]
    assert not found[0].any()
    assert np.isnan(found[1]).all()
    assert not found[2:, 5].any()
    assert np.isfinite(found[2:]).all()


@pytest.mark.parametrize("value", [1e25, -np.inf])
def test_a_value_whose_square_overflows_leaves_the_frame_to_onnxruntime(tmp_path, value):
    x = nets.noise(ROWS, DEPTH)
    x[3, 3] = value
    with pytest.raises(OutOfRangeError):
        run_guarded(product(nets.noise(DEPTH, COLUMNS), tmp_path), {"x": x})


@pytest.mark.parametrize(
    "weights", [np.eye(DEPTH, COLUMNS, dtype="f"), np.ones((DEPTH, COLUMNS), "f")]
)
def test_weights_that_select_or_only_add_are_multiplied_plainly(tmp_path, weights):
    assert "WinogradProduct" not in kernels_of(product(weights, tmp_path))
