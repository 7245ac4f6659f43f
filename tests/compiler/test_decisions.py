"""Ranking, indexing and integers, at the edges that random graphs seldom reach."""

import numpy as np
import pytest

from evo.compiler.errors import OutOfRangeError, UnsupportedError
from evo.compiler.runtime.program import Flags
from tests import nets
from tests.compiler.harness import LANE_COUNTS, compiled, lowered, reference, run_guarded


def assert_same(executable, model, **feed):
    found = run_guarded(executable, feed)
    for name, expected in reference(model, feed).items():
        np.testing.assert_array_equal(found[name], expected, strict=True)


@pytest.mark.parametrize(("length", "count"), [(1, 1), (16, 16), (257, 257), (8400, 300)])
def test_top_k_breaks_ties_as_onnxruntime_does(tmp_path, length, count):
    text = f"""g (float[6,{length}] x) => (float[6,{count}] y, int64[6,{count}] places) {{
        y, places = TopK(x, k) }}"""
    model, ramp = nets.parse(text, k=np.array([count])), np.arange(length)
    ends = np.random.default_rng(0).choice([-np.inf, -0.0, 0.0, np.inf], length)
    rows = ramp, -ramp, ramp * 0, nets.noise(length).round(), ends, np.full(length, -np.inf)
    assert_same(compiled(model, tmp_path), model, x=np.array(rows, "f"))


@pytest.mark.parametrize("lanes", LANE_COUNTS)
def test_integer_division_is_exact_up_to_the_limit(tmp_path, lanes):
    text = """g (int64[2001] a, int64[2001] b) => (int64[2001] q, int64[2001] r) {
        q = Div(a, b) r = Mod(a, b) }"""
    model, random = nets.parse(text), np.random.default_rng(0)
    b = random.integers(1, 2 ** random.integers(1, 24, 2001)) * random.choice([-1, 1], 2001)
    a = ((2**24 - 1) // abs(b) * abs(b) - random.integers(2, size=2001)) * np.sign(b[::-1])
    assert_same(compiled(model, tmp_path, lanes), model, a=a, b=b)


@pytest.mark.parametrize(
    ("body", "bad"),
    [
        ("y = Gather(x, n)", {"n": 5}),
        ("y = Gather(x, n)", {"n": -6}),
        ("y = GatherElements(x, n)", {"n": 2**62}),
        ("y = GatherElements(x, n)", {"n": -(2**63)}),
        ("c = Reshape(n, column) y = GatherND(x, c)", {"n": -6}),
        ("s = Mul(n, n) r = Sub(s, s) y = Cast<to=1>(r)", {"n": 4097}),
        ("r = Sub(n, n) y = Cast<to=1>(r)", {"n": 2**24 + 1}),
        ("q = Div(five, n) y = Cast<to=1>(q)", {"n": 0}),
        ("b = Cast<to=2>(x) y = Cast<to=1>(b)", {"x": 256}),
        ("w = Cast<to=7>(x) y = Cast<to=1>(w)", {"x": np.nan}),
        ("y, places = TopK(x, five)", {"x": np.nan}),
        ("p = ArgMax(x) f = Cast<to=1>(p) y = Add(x, f)", {"x": np.nan}),
        ("y = Sin(x)", {"x": 1e20}),
        ("g = Expand(x, grid) i = Relu(g) s = Slice(i, zero, two, one)"
         " p = Transpose<perm=[0,2,3,1]>(s) y = GridSample(i, p)", {"x": np.inf}),
    ],
)  # fmt: skip
def test_the_code_gives_up_on_what_it_does_not_handle(tmp_path, body, bad):
    lists = {"zero": [0], "one": [1], "two": [2], "five": [5], "column": [5, 1]}
    constants = {name: np.array(x) for name, x in (lists | {"grid": [1, 2, 1, 5]}).items()}
    model = nets.parse(f"g (float[5] x, int64[5] n) => (float y) {{ {body} }}", **constants)
    model.graph.output[0].type.tensor_type.ClearField("shape")
    executable, flags = compiled(model, tmp_path), Flags()
    good = {"x": np.array([1, 3, 255, 3, 1], "f"), "n": np.array([4, -5, 1, 2, -1])}
    feed = good | {name: np.array([1, 1, 1, 1, x], good[name].dtype) for name, x in bad.items()}
    for threads in 1, 3:
        with pytest.raises(OutOfRangeError):
            run_guarded(executable, feed, threads)
    with pytest.raises(OutOfRangeError):
        executable.run(feed, 1, flags)
    found = executable.run(good, 1, flags)["y"]
    np.testing.assert_allclose(found, reference(model, good)["y"], atol=1e-6)


def test_a_constant_too_large_for_float32_is_declined():
    text = "g (int64[5] n) => (int64[5] y) { y = Mod(n, prime) }"
    with pytest.raises(UnsupportedError, match="too large for float32"):
        lowered(nets.parse(text, prime=np.array(2**31 - 1)))


@pytest.mark.parametrize("lanes", LANE_COUNTS)
def test_every_float16_is_read_and_rounded_to_exactly(tmp_path, lanes):
    text = """g (float16[65535] h) => (float[65535] f, float16[65535] y) {
        f = Cast<to=1>(h) wider = Mul(f, gain) y = Cast<to=10>(wider) }"""
    model = nets.parse(text, gain=np.array(1.5, "f"))
    assert_same(compiled(model, tmp_path, lanes), model, h=np.arange(65535, dtype="H").view("e"))
