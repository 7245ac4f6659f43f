"""I8 with a range for each row: without calibration, and where it keeps a layer out of float."""

import numpy as np
import onnx
import pytest

import evo
from evo.graph.passes import row_quantisation
from evo.precision import progress
from tests import nets
from tests.compiler.harness import target_with

TOKENS, WIDTH = 48, 192
BLOCK = f"""g (float[1,{TOKENS},{WIDTH}] x) => (float[1,{TOKENS},{WIDTH}] y) {{
    q = MatMul(x, wq) k = MatMul(x, wk) t = Transpose<perm=[0,2,1]>(k) s = MatMul(q, t)
    p = Softmax(s) a = MatMul(p, q) r = Add(a, x) h = MatMul(r, up) g = Relu(h) o = MatMul(g, down)
    y = LayerNormalization(o, gain) }}"""


@pytest.fixture(autouse=True)
def needs_8_bit_instructions():
    if not target_with(8).dot_products:
        pytest.skip("this CPU has no 8-bit products")


@pytest.fixture
def transformer(tmp_path):
    weights = {
        "wq": nets.noise(WIDTH, WIDTH, scale=0.02),
        "wk": nets.noise(WIDTH, WIDTH, seed=1, scale=1e-4),
        "up": nets.noise(WIDTH, 2 * WIDTH, seed=2, scale=0.1),
        "down": nets.noise(2 * WIDTH, WIDTH, seed=3, scale=0.1),
    }
    return nets.save(tmp_path / "block.onnx", BLOCK, gain=np.ones(WIDTH, "f"), **weights)


def frames(count=8):
    """One token of each is far larger than the rest, as in real transformers."""
    sizes = np.array([200, *[1] * (TOKENS - 1)], "f")[:, None]
    return [{"x": nets.noise(1, TOKENS, WIDTH, seed=n) * sizes} for n in range(count)]


def marked_layers(path):
    return sum(map(row_quantisation.is_marked, onnx.load(path).graph.node))


def distance(engine, original):
    with evo.Engine(original, backend="onnxruntime") as exact:
        found, expected = (x.infer(frames(1)[0]).outputs["y"] for x in (engine, exact))
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def test_a_file_made_without_frames_says_so_and_runs_anywhere(transformer, tmp_path):
    with pytest.warns(evo.EvoWarning, match="not checked for accuracy"):
        report = evo.convert(transformer, "I8", tmp_path / "small.onnx")
    assert (report.layers, report.agreement, marked_layers(report.path)) == (4, None, 4)
    for backend, precision in ("native", "I8 for "), ("onnxruntime", "8-bit weights, computed in"):
        with evo.Engine(report.path, backend=backend) as engine:
            [cpu] = engine.plan.devices
            assert cpu.precision.startswith(precision)
            assert any(note.startswith("No accuracy check was run") for note in cpu.notes)
            assert distance(engine, transformer) < 0.03


def test_an_engine_needs_no_frames_unless_its_backend_cannot_round_rows(transformer):
    with evo.Engine(transformer, "I8:CPU", backend="native") as engine:
        [cpu] = engine.plan.devices
        assert cpu.precision.startswith("I8 for ")
        assert any(note.startswith("No accuracy check was run") for note in cpu.notes)
        assert 1e-3 < distance(engine, transformer) < 0.03
    with pytest.raises(evo.ModelError, match="Only the CPU's native backend can do without"):
        evo.Engine(transformer, "I8:CPU", backend="onnxruntime")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::evo.EvoWarning")
@pytest.mark.parametrize("method", ["rows", "percentile"])
def test_with_frames_outliers_keep_no_layer_in_float(transformer, tmp_path, method):
    report = evo.convert(transformer, "I8", tmp_path / "small.onnx", frames(), method=method)
    assert report.passed
    assert report.agreement > 0.97
    assert (report.float_layers, marked_layers(report.path)) == ({}, 4)
    with evo.Engine(report.path) as engine:
        assert not any("No accuracy check" in note for note in engine.plan.devices[0].notes)


def test_a_convolutional_network_still_needs_frames(tmp_path):
    text = """g (float[n,3,h,w] x) => (float[n,500] y) { c = Conv(x, w) m = GlobalAveragePool(c)
        f = Flatten(m) y = MatMul(f, head) }"""
    path = nets.save(tmp_path / "m.onnx", text, w=nets.noise(8, 3, 3, 3), head=nets.noise(8, 500))
    with pytest.raises(evo.ConfigError, match="not mostly matrix products: give calibration="):
        evo.convert(path, "I8", tmp_path / "small.onnx")
    with pytest.raises(evo.ModelError, match="100 typical frames"):
        evo.Engine(path, "I8:CPU")


@pytest.mark.filterwarnings("ignore::evo.EvoWarning")
def test_a_long_conversion_writes_lines_to_a_log(transformer, tmp_path, monkeypatch, capsys):
    evo.convert(transformer, "FP16", tmp_path / "quick.onnx", frames())
    assert not capsys.readouterr().err
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 0)
    evo.convert(transformer, "FP16", tmp_path / "slow.onnx", frames())
    lines = capsys.readouterr().err.splitlines()
    assert lines[0].startswith("Converting block.onnx to FP16, ")
    assert any(line.endswith(" s: Calibrating, 8 of 8") for line in lines)
