"""Depthwise layers computed a row at a time with the dense layers around them."""

import numpy as np
import pytest

from evo.compiler import bands, dot_products
from evo.compiler.algorithms import Options
from tests import nets
from tests.compiler.harness import (
    LANE_COUNTS,
    assert_close,
    compiled,
    kernels_of,
    reference,
    run_guarded,
)
from tests.compiler.test_narrow import build
from tests.marks import seeds


@pytest.fixture(autouse=True)
def join_any_size(monkeypatch):
    monkeypatch.setattr(bands, "_MIN_TENSOR_BYTES", 0)
    monkeypatch.setattr(bands, "_MIN_WIDTH", 0)
    monkeypatch.setattr("evo.compiler.assembly._MIN_PIECE_MACS", 1)


def random_block(seed, outputs=""):
    """Return an inverted residual block with awkward sizes, and a feed."""
    random = np.random.default_rng(seed)

    def pick(*options, count=None):
        return random.choice(options, count).tolist()

    depth, wide, first = pick(3, 4, 7), pick(5, 16, 40), pick(1, 1, 3)
    shape, taps = [pick(1, 2), depth, *pick(9, 20, 37, count=2)], pick(2, 3, 3, 5, count=2)
    text = f"""g (float{shape} x) => (float[n,c,h,w] y {outputs}) {{
        a = Conv<pads={pick(0, 1, count=4)}, strides={pick(1, 1, 2, count=2)}>(x, expand, bias)
        b = Relu(a)
        c = Conv<group={wide}, pads={pick(0, 1, 2, count=4)},
                 strides={pick(1, 2, count=2)}>(b, each)
        d = Mul(c, gains) e = Conv(d, project) y = Tanh(e) }}"""
    weights = {
        "expand": nets.noise(wide, depth, first, first, scale=0.3),
        "each": nets.noise(wide, 1, *taps, scale=0.3),
        "project": nets.noise(pick(3, 24), wide, 1, 1, scale=0.1),
    }
    model = nets.parse(text, bias=nets.noise(wide), gains=nets.noise(wide, 1, 1), **weights)
    return model, {"x": nets.noise(*shape)}


@pytest.mark.parametrize("lanes", LANE_COUNTS)
@pytest.mark.parametrize("seed", seeds(16, quick=2))
def test_a_block_is_one_step_on_any_number_of_threads(tmp_path, lanes, seed):
    model, feed = random_block([seed, lanes])
    executable = compiled(model, tmp_path, lanes)
    assert {*kernels_of(executable)} - {"Elementwise", "WinogradConvolution"} == {"Band"}
    alone = run_guarded(executable, feed)
    assert_close(alone, reference(model, feed))
    assert np.array_equal(run_guarded(executable, feed, 3, at_start=True)["y"], alone["y"])


@pytest.mark.usefixtures("always_narrow")
@pytest.mark.parametrize("seed", seeds(6, quick=1))
def test_narrow_layers_give_the_same_bits_joined_or_apart(tmp_path, monkeypatch, seed):
    (model, feed), kind = random_block(seed), dot_products.BFLOAT16_PAIRS
    joined = build(model, tmp_path / "joined", kind, options=Options(bfloat16="all"))
    monkeypatch.setattr(bands, "_MIN_TENSOR_BYTES", 2**40)
    apart = build(model, tmp_path / "apart", kind, options=Options(bfloat16="all"))
    assert "Band" in {*kernels_of(joined)} - {*kernels_of(apart)}
    assert np.array_equal(run_guarded(joined, feed, 3)["y"], run_guarded(apart, feed)["y"])


@pytest.mark.parametrize("inner", ["b", "d"])
def test_a_tensor_that_is_needed_elsewhere_is_stored_whole(tmp_path, inner):
    model, feed = random_block(0, f", float[n,k,i,j] {inner}")
    assert_close(run_guarded(compiled(model, tmp_path), feed), reference(model, feed))


def test_a_residual_may_share_memory_with_the_output(tmp_path):
    text = """g (float[1,8,30,30] x) => (float[1,8,30,30] y) { r = Conv(x, first) s = Conv(x, first)
        c = Conv<group=8, pads=[1,1,1,1]>(s, each) e = Conv(c, first) t = Add(e, r)
        a = Conv(t, first) d = Conv<group=8, pads=[1,1,1,1]>(a, each) f = Conv(d, first)
        u = Add(f, t) y = Conv(u, first) }"""
    model = nets.parse(text, first=nets.noise(8, 8, 1, 1), each=nets.noise(8, 1, 3, 3))
    executable, feed = compiled(model, tmp_path), {"x": nets.noise(1, 8, 30, 30)}
    assert kernels_of(executable).count("Band") == 2
    assert_close(run_guarded(executable, feed, 3), reference(model, feed))
