"""Winograd's rounding never reaches a pixel from a far larger one in its tile."""

import numpy as np
import pytest

from evo.compiler.kernels import winograd
from evo.compiler.verification import first_mismatch
from tests import nets
from tests.compiler.harness import (
    LANE_COUNTS,
    assert_close,
    compiled,
    kernels_of,
    reference,
    run_guarded,
)

SHAPE = 1, 24, 22, 27
NORMALISED = """r = Relu(c) m = Conv(r, mix) norm = ReduceL2<axes=[1]>(m)
    safe = Max(norm, tiny) y = Div(m, safe)"""


def build(folder, tail="y = Identity(c)", lanes=16, filters=35, pad=1):
    text = f"""g (float{list(SHAPE)} x) => (float[n,k,h,w] y) {{
        c = Conv<pads={[pad] * 4}>(x, taps) {tail} }}"""
    model = nets.parse(
        text,
        taps=nets.noise(filters, 24, 3, 3, scale=0.1),
        mix=nets.noise(16, filters, 1, 1, seed=1),
        tiny=np.array(1e-12, "f"),
    )
    executable = compiled(model, folder, lanes)
    assert "WinogradConvolution" in kernels_of(executable)
    return model, executable


def scattered(background):
    """A few pixels near 1, on a background of this size."""
    chosen = np.random.default_rng(1).random(SHAPE[2:]) < 0.03
    return nets.noise(*SHAPE) * np.where(chosen, 1, background).astype("f")


@pytest.mark.parametrize("lanes", LANE_COUNTS)
def test_a_normalisation_has_no_rounding_to_magnify(tmp_path, lanes):
    model, executable = build(tmp_path, NORMALISED, lanes)
    for background in 0, 1e-7, 1e-4, 1e-2, 0.1:
        feed = {"x": scattered(background)}
        assert_close(run_guarded(executable, feed, threads=3), reference(model, feed), 2e-4)


@pytest.mark.parametrize("pad", [0, 1, 2])
def test_a_marker_value_leaves_its_neighbours_alone(tmp_path, pad):
    model, executable = build(tmp_path, pad=pad)
    for marker in -9999, 1e9, np.inf, np.nan:
        for row, column in [*np.ndindex(5, 5), (-1, -1)]:
            x = nets.noise(*SHAPE)
            x[0, 7, row, column] = marker
            found, expected = run_guarded(executable, {"x": x}), reference(model, {"x": x})
            is_apart = (abs(expected["y"]) < 10).all(axis=1, keepdims=True)
            ours, theirs = (np.where(is_apart, outputs["y"], 0) for outputs in (found, expected))
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-4)
            assert_close(found, expected)


def test_ordinary_tiles_are_not_computed_twice(tmp_path, monkeypatch):
    def mark(self, group, filters, *pixel):
        return [self.kernel.number(np.nan, filters.count)] * self.height * self.width

    monkeypatch.setattr(winograd._Winograd, "_convolve_directly", mark)
    _, executable = build(tmp_path, filters=32)
    for x in nets.noise(*SHAPE), nets.noise(*SHAPE, scale=1e9), np.zeros(SHAPE, "f"):
        assert np.isfinite(run_guarded(executable, {"x": x})["y"]).all()
    assert np.isnan(run_guarded(executable, {"x": scattered(0)})["y"]).any()


def test_the_opening_check_would_see_magnified_rounding(tmp_path, monkeypatch):
    model, executable = build(tmp_path, NORMALISED)
    assert first_mismatch(executable, lambda feed: reference(model, feed)) is None
    monkeypatch.setattr(winograd._Winograd, "_is_inaccurate", lambda *_: winograd.I1(0))
    _, executable = build(tmp_path, NORMALISED)
    assert "differs" in first_mismatch(executable, lambda feed: reference(model, feed)).description


def test_a_blank_stream_beside_a_busy_one_stays_blank(tmp_path):
    text = """g (float[1,32,20,20] x) => (float[1,32,20,20] y) { y = Conv<pads=[1,1,1,1]>(x, w) }"""
    weights, x = nets.noise(32, 32, 3, 3), nets.noise(1, 32, 20, 20)
    weights[::2, 1::2] = weights[1::2, ::2] = x[0, ::2, :10] = 0
    found = run_guarded(compiled(nets.parse(text, w=weights), tmp_path), {"x": x})["y"]
    assert found[0, 1::2].all() and not found[0, ::2, :9].any()
