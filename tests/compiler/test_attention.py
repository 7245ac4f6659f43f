"""Attention as one operation: the forms that exporters write, masks, and extreme scores."""

import dataclasses

import numpy as np
import onnx.reference
import pytest

from evo.compiler.algorithms import Options
from evo.compiler.assembly import build_program
from evo.compiler.dot_products import BFLOAT16_PAIRS
from evo.compiler.runtime.executable import Executable
from tests import nets
from tests.compiler.harness import (
    LANE_COUNTS,
    assert_close,
    compiled,
    kernels_of,
    lowered,
    reference,
    run_guarded,
    target_with,
)
from tests.compiler.random_graphs import RandomGraph, attention
from tests.marks import seeds, slow

BATCH, HEADS, TOKENS, DEPTH = 2, 3, 21, 8
BY_HEAD = """a = Transpose<perm=[0,2,1,3]>(q) b = Transpose<perm=[0,2,3,1]>(k)
    c = Transpose<perm=[0,2,1,3]>(v)"""
MASK = "hidden = Less(mask, zero)"
# Each ends with `o`, as (batch, heads, tokens, channels).
FORMS = {
    "optimum": "s = MatMul(a, b) t = Div(s, root) p = Softmax(t) o = MatMul(p, c)",
    "torch": "x = Mul(a, half) z = Mul(b, half) s = MatMul(x, z) p = Softmax(s) o = MatMul(p, c)",
    "torch with a mask": f"""{MASK} m = Where(hidden, never, zero) s = MatMul(a, b) t = Add(s, m)
        p = Softmax(t) bad = IsNaN(p) w = Where(bad, zero, p) o = MatMul(w, c)""",
    "masked_fill": f"""{MASK} s = MatMul(a, b) t = Where(hidden, never, s) p = Softmax(t)
        o = MatMul(p, c)""",
    "DETR": f"""{MASK} m = Where(hidden, lowest, zero) x = Reshape(a, stacked)
        z = Transpose<perm=[0,1,3,2]>(b) z2 = Reshape(z, stacked) z3 = Transpose<perm=[0,2,1]>(z2)
        s = MatMul(x, z3) s2 = Reshape(s, square) t = Add(s2, m) t2 = Reshape(t, stacked)
        p = Softmax(t2) c2 = Reshape(c, stacked) o2 = MatMul(p, c2) o = Reshape(o2, by_head)""",
    "Swin": """s = MatMul(a, b) t = Add(s, bias) t2 = Reshape(t, windows) t3 = Add(t2, shifts)
        t4 = Reshape(t3, square) p = Softmax(t4) o = MatMul(p, c)""",
    "YOLO11": """s = MatMul(a, b) t = Mul(s, half) p = Softmax(t) w = Transpose<perm=[0,1,3,2]>(p)
        c2 = Transpose<perm=[0,1,3,2]>(c) o2 = MatMul(c2, w) o = Transpose<perm=[0,1,3,2]>(o2)""",
    "softmax down the columns": """s = MatMul(a, b) p = Softmax<axis=2>(s)
        w = Transpose<perm=[0,1,3,2]>(p) o = MatMul(w, c)""",
    "Einsum": """s = Einsum<equation="bqhc,bkhc->bhqk">(q, k) p = Softmax(s)
        o = Einsum<equation="bhqk,bkhc->bhqc">(p, v)""",
}
CONSTANTS = {
    "zero": np.float32(0),
    "half": np.float32(0.5),
    "root": np.float32(DEPTH**0.5),
    "never": np.float32(-np.inf),
    "lowest": np.finfo("f").min,
    "stacked": np.array([BATCH * HEADS, TOKENS, -1]),
    "square": np.array([BATCH, HEADS, TOKENS, TOKENS]),
    "windows": np.array([1, BATCH, HEADS, TOKENS, TOKENS]),
    "by_head": np.array([BATCH, HEADS, TOKENS, DEPTH]),
    "bias": nets.noise(1, HEADS, TOKENS, TOKENS),
    "shifts": -100 * (nets.noise(1, BATCH, 1, TOKENS, TOKENS) > 0).astype("f"),
}


@pytest.fixture(autouse=True)
def fuse_however_few_the_queries(monkeypatch):
    monkeypatch.setattr("evo.compiler.patterns._MIN_QUERIES", 1)


def block(form, queries=TOKENS, keys=TOKENS, depth=DEPTH, width=DEPTH, outputs=""):
    """Return a model and a feed, whose mask hides some of one sequence and all of the other."""
    shapes = {"q": (queries, depth), "k": (keys, depth), "v": (keys, width)}
    feed = {
        name: nets.noise(BATCH, tokens, HEADS, channels, seed=seed)
        for seed, (name, (tokens, channels)) in enumerate(shapes.items())
    }
    feed["mask"] = np.stack([nets.noise(1, 1, keys), -np.ones((1, 1, keys), "f")])
    feed = {name: x for name, x in feed.items() if name != "mask" or MASK in form}
    inputs = ", ".join(f"float{list(x.shape)} {name}" for name, x in feed.items())
    text = f"""g ({inputs}) => (float[n,t,h,c] y {outputs})
        {{ {BY_HEAD} {form} y = Transpose<perm=[0,2,1,3]>(o) }}"""
    return nets.parse(text, **{name: np.asarray(x) for name, x in CONSTANTS.items()}), feed


def in_bfloat16(model, folder, is_real=False, options=None):
    target = target_with(16)
    if is_real and "+avx512bf16" not in target.features:
        pytest.skip("this CPU lacks BF16")
    target = dataclasses.replace(
        target, dot_products=(BFLOAT16_PAIRS,), emulates_dot_products=not is_real
    )
    build_program(lowered(model), target, folder, options or Options(bfloat16="all"))
    return Executable(folder)


def attention_arithmetic(executable):
    return [x.arithmetic for x in executable.program.layers if x.kernel == "Attention"]


@pytest.mark.parametrize("form", FORMS)
def test_each_exporters_form_is_one_operation(tmp_path, form):
    model, feed = block(FORMS[form])
    executable = compiled(model, tmp_path)
    assert [x for x in kernels_of(executable) if x != "Elementwise"] == ["Attention"]
    assert_close(run_guarded(executable, feed), reference(model, feed))


@pytest.mark.parametrize(
    "form",
    [
        "s = MatMul(a, b) p = Softmax<axis=2>(s) o = MatMul(p, c)",
        "s = MatMul(a, b) p = Softmax<axis=1>(s) o = MatMul(p, c)",
        "s = MatMul(a, b) p = Softmax(s) w = Mul(p, bias) o = MatMul(w, c)",
        "s = MatMul(a, b) t = Transpose<perm=[0,1,3,2]>(s) u = Add(s, t) p = Softmax(u) o = MatMul(p, c)",  # noqa: E501
    ],
)
def test_lookalikes_are_right(tmp_path, form):
    model, feed = block(form)
    assert_close(run_guarded(compiled(model, tmp_path), feed), reference(model, feed))


def test_weights_that_are_an_output_are_not_computed_twice(tmp_path):
    model, feed = block(FORMS["optimum"], outputs=", float[n,h,t,t] p")
    executable = compiled(model, tmp_path)
    assert "Attention" not in kernels_of(executable)
    assert_close(run_guarded(executable, feed), reference(model, feed))


SIZES = [(1, 1, 1, 1), (70, 301, 15, 33), slow(257, 2, 64, 5), slow(5, 1100, 63, 16)]


@pytest.mark.parametrize("lanes", LANE_COUNTS)
@pytest.mark.parametrize(("queries", "keys", "depth", "width"), SIZES)
def test_any_size_is_right_on_any_number_of_threads(
    tmp_path, monkeypatch, lanes, queries, keys, depth, width
):
    monkeypatch.setattr("evo.compiler.assembly._MIN_PIECE_MACS", 1)
    model, feed = block(FORMS["torch with a mask"], queries, keys, depth, width)
    executable = compiled(model, tmp_path, lanes)
    alone = run_guarded(executable, feed)
    assert_close(alone, reference(model, feed))
    assert not alone["y"][1].any()
    assert np.array_equal(run_guarded(executable, feed, 3, at_start=True)["y"], alone["y"])


@pytest.mark.parametrize("is_real", [True, False], ids=["instruction", "twin"])
@pytest.mark.parametrize(("queries", "keys", "depth", "width"), SIZES)
def test_bfloat16_only_rounds(tmp_path, is_real, queries, keys, depth, width):
    model, feed = block(FORMS["torch with a mask"], queries, keys, depth, width)
    feed |= {name: (feed[name] * 4).round() / 8 for name in "qkv"}  # which BF16 holds exactly
    executable = in_bfloat16(model, tmp_path, is_real)
    assert attention_arithmetic(executable) == ["BF16"]
    assert_close(run_guarded(executable, feed), reference(model, feed), 5e-3)


@pytest.mark.parametrize("size", [1e3, 1e15])
def test_huge_scores_pick_one_key(tmp_path, size):
    model, feed = block(FORMS["torch"], keys=300)
    feed |= {name: feed[name] * np.float32(size) for name in "qk"}
    best = np.einsum("bqhc,bkhc->bqhk", feed["q"], feed["k"], dtype=float).argmax(axis=-1)
    expected = np.take_along_axis(feed["v"], best[..., None], axis=1)
    assert np.array_equal(run_guarded(compiled(model, tmp_path), feed)["y"], expected)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_bad_value_spoils_only_its_own_query_and_frame(tmp_path, value):
    model, feed = block(FORMS["optimum"])
    executable, spoilt, expected = (
        compiled(model, tmp_path),
        feed["q"].copy(),
        reference(model, feed),
    )
    spoilt[1, 20, 2, 3] = value
    found = run_guarded(executable, feed | {"q": spoilt})["y"]
    assert np.isnan(found[1, 20, 2]).all()
    assert np.isnan(found).sum() == DEPTH
    assert_close(run_guarded(executable, feed), expected)


def test_memory_grows_with_the_sequence_and_not_its_square(tmp_path):
    def bytes_for(tokens):
        model, _ = block(FORMS["torch with a mask"], tokens, tokens)
        program = compiled(model, tmp_path / str(tokens)).program
        return program.arena_bytes + program.scratch_bytes

    assert bytes_for(4000) <= 4 * bytes_for(1000) < 4 * 1000**2


def test_a_converted_model_keeps_attention_in_float_after_a_float_layer(tmp_path):
    text = """g (float[64,64] x) => (float[64,64] y) { q = MatMul(x, w) k = MatMul(x, u)
        t = Transpose(k) s = MatMul(q, t) p = Softmax(s) y = MatMul(p, q) }"""
    rounded = (nets.noise(64, 64) * 8).round() / 64
    for u, arithmetic in (rounded.T.copy(), "BF16"), (nets.noise(64, 64), "FP32"):
        model, options = nets.parse(text, w=rounded, u=u), Options(bfloat16="rounded")
        executable = in_bfloat16(model, tmp_path / arithmetic, options=options)
        assert attention_arithmetic(executable) == [arithmetic]


@pytest.mark.parametrize(
    "settings",
    ["", ", is_causal=1", ", softcap=2.0, scale=0.7", ", left_window_size=2, right_window_size=1"],
)
def test_the_operator_follows_onnx(tmp_path, settings):
    text = f"""g (float[2,9,32] q, float[2,19,16] k, float[2,19,10] v, bool[2,1,9,19] mask)
        => (float[2,9,20] y)
        {{ y = Attention<q_num_heads=4, kv_num_heads=2{settings}>(q, k, v, mask) }}"""
    model = nets.parse(text, opset=25, ir=10)
    feed = {"q": nets.noise(2, 9, 32), "k": nets.noise(2, 19, 16), "v": nets.noise(2, 19, 10)}
    feed["mask"] = nets.noise(2, 1, 9, 19) > -0.5
    feed["mask"][0, 0, 3] = False
    [expected] = onnx.reference.ReferenceEvaluator(model).run(None, feed)
    executable = compiled(model, tmp_path)
    assert kernels_of(executable)[0] == "Attention"
    assert_close(run_guarded(executable, feed), {"y": expected})


@pytest.mark.parametrize("lanes", LANE_COUNTS)
@pytest.mark.parametrize("seed", seeds(20, quick=2))
def test_random_blocks_match_onnxruntime(tmp_path, lanes, seed):
    graph = RandomGraph([seed, lanes, 2], [attention], length=2)
    executable = compiled(graph.model, tmp_path, lanes)
    assert_close(run_guarded(executable, graph.feed), reference(graph.model, graph.feed))
