"""The approximated functions, against float64 over the whole range of floats."""

import math

import numpy as np
import pytest

from tests import nets
from tests.compiler.harness import compiled, run_guarded

SIZES = np.concatenate([np.geomspace(1e-30, 3e38, 2000), np.linspace(0, 110, 4000), [np.inf]])
X = np.concatenate([SIZES, -SIZES, [np.nan, 1e-45, 1e-39, 1 - 1e-7, 1 + 1e-6]]).astype(np.float32)
EXACT = {
    "Erf": np.vectorize(math.erf),
    "Exp": np.exp,
    "Log": np.log,
    "Relu": lambda x: np.maximum(x, 0),
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Softplus": lambda x: np.logaddexp(x, 0),
    "Tanh": np.tanh,
}


@pytest.mark.parametrize("operator", EXACT)
def test_the_relative_error_is_small(tmp_path, operator):
    model = nets.parse(f"g (float[{len(X)}] x) => (float[{len(X)}] y) {{ y = {operator}(x) }}")
    found = run_guarded(compiled(model, tmp_path), {"x": X})["y"]
    with np.errstate(all="ignore"):
        expected = EXACT[operator](X.astype(float)).astype(np.float32)
    # A sigmoid's argument is rounded once more, which shows where the result is far below 1e-9.
    tolerance = 1e-5 if operator == "Sigmoid" else 1e-6
    np.testing.assert_allclose(found, expected, rtol=tolerance, atol=1e-37)


@pytest.mark.parametrize(("operator", "exact"), [("Sin", np.sin), ("Cos", np.cos)])
def test_waves_are_accurate_up_to_large_angles(tmp_path, operator, exact):
    x = np.concatenate([X[~np.isfinite(X) | (abs(X) <= 1e6)], np.arange(99, dtype="f") * np.pi / 2])
    model = nets.parse(f"g (float[{len(x)}] x) => (float[{len(x)}] y) {{ y = {operator}(x) }}")
    found = run_guarded(compiled(model, tmp_path), {"x": x})["y"]
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(found, exact(x.astype(float)), rtol=1e-6, atol=1e-12)
