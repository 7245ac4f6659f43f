import json

import numpy as np
import pytest

import evo
from tests.nets import floats, save


def test_logits_become_ranked_probabilities():
    ranked = evo.Classify(2, ["a", "b", "c"])({"y": np.log(floats([1, 6, 3]))})
    assert json.loads(json.dumps(ranked)) == [
        [1, "b", pytest.approx(0.6)],
        [2, "c", pytest.approx(0.3)],
    ]


def test_probabilities_are_not_squashed_again():
    assert evo.Classify()({"y": floats(0.25, 0.75)}) == [(1, "1", 0.75), (0, "0", 0.25)]


@pytest.mark.parametrize(
    ("scores", "message"), [(floats(1, np.nan), "NaN"), (floats([1, 2], [3, 4]), "one row")]
)
def test_scores_that_rank_nothing_are_an_error(scores, message):
    with pytest.raises(evo.FrameError, match=message):
        evo.Classify()({"y": scores})


def test_labels_come_from_a_file_or_the_model_and_must_fit_it(colours, tmp_path):
    (tmp_path / "labels.txt").write_bytes("\ufeffrouge\r\nvert\r\nbleué\r\n\r\n".encode())
    blue = evo.Frame(np.full((4, 4, 3), (255, 0, 0), np.uint8), "bgr")
    for labels, expected in (None, "blue"), (tmp_path / "labels.txt", "bleué"):
        task = evo.Classify(labels=labels)
        with evo.Engine(colours, preprocess=evo.Preprocess(), postprocess=task) as engine:
            assert engine.infer(blue).value[0].label == expected
    with pytest.raises(evo.ConfigError, match="2 labels for the model's 3 classes"):
        evo.Engine(colours, postprocess=evo.Classify(labels=["a", "b"]))


LOGITS = floats([2, 0, 1])
SOFTMAX = np.exp([2, 1, 0]) / np.exp([2, 1, 0]).sum()
SIGMOID = 1 / (1 + np.exp([-2, -1, 0]))


def ending_in(folder, body, outputs="float[1,3] y", size=3):
    constants = {"step": np.float32(1 / 250), "zero": np.uint8(3), "two": np.float32(2)}
    text = f"g (float[1,{size}] x) => ({outputs}) {{ {body} }}"
    return save(folder / "m.onnx", text, shape=np.array([1, 3]), **constants)


def classify(path, x=LOGITS, **settings):
    devices, task = None, evo.Classify(**settings)
    with evo.Engine(path, devices, postprocess=task, backend="onnxruntime") as engine:
        return engine.infer(x).value


def scores(path, x=LOGITS, **settings):
    return pytest.approx([record.score for record in classify(path, x, **settings)], abs=0.003)


@pytest.mark.parametrize(
    ("body", "kind", "expected"),
    [
        ("y = Relu(x)", "float", SOFTMAX),
        ("p = Softmax(x) y = Reshape(p, shape)", "float", SOFTMAX),
        ("y = LogSoftmax(x)", "float", SOFTMAX),
        ("p = Sigmoid(x) h = Cast<to=10>(p) y = Identity(h)", "float16", SIGMOID),
        ("p = Softmax(x) q = Softmax(x) s = Add(p, q) y = Div(s, two)", "float", SOFTMAX),
        ("e = Exp(x) s = ReduceSum(e) y = Div(e, s)", "float", SOFTMAX),
        ("p = Sigmoid(x) y = QuantizeLinear(p, step, zero)", "uint8", SIGMOID),
        (
            "p = Sigmoid(x) q = QuantizeLinear(p, step) y = DequantizeLinear(q, step)",
            "float",
            SIGMOID,
        ),
        ("y = Cast<to=2>(x)", "uint8", [2, 1, 0]),
    ],
)
def test_the_graph_decides_the_activation(tmp_path, body, kind, expected):
    assert list(expected) == scores(ending_in(tmp_path, body, f"{kind}[1,3] y"))


def test_logits_that_happen_to_sum_to_one_are_still_logits(tmp_path):
    path = ending_in(tmp_path, "y = Relu(x)")
    assert scores(path, floats([1, 0, 0]), top=1) == [np.e / (np.e + 2)]


def test_the_user_can_name_the_activation(tmp_path):
    path = ending_in(tmp_path, "y = Relu(x)")
    assert list(SIGMOID) == scores(path, activation="sigmoid")
    assert scores(path, activation="none") == [2, 1, 0]
    with pytest.raises(evo.ConfigError, match="did you mean 'sigmoid'"):
        evo.Classify(activation="sigmod")


def test_a_single_score_is_a_yes_or_no(tmp_path):
    path = ending_in(tmp_path, "y = Neg(x)", "float[1,1] y", size=1)
    x = floats([np.log(3)])
    assert classify(path, x) == [(0, "0", pytest.approx(0.25))]
    assert classify(path, x, labels=["no", "yes"], top=1) == [(0, "no", pytest.approx(0.75))]


def test_other_outputs_are_ignored_unless_they_could_be_the_scores(tmp_path):
    body = "best = ArgMax<axis=1>(x) wide = Concat<axis=1>(x, x) y = Relu(x)"
    path = ending_in(tmp_path, body, "int64[1,1] best, float[1,6] wide, float[1,3] y")
    assert list(SOFTMAX) == scores(path, labels=list("abc"))
    assert list(SOFTMAX) == scores(path, output="y")
    with pytest.raises(evo.ConfigError, match=r"could be wide .* or y .*output='wide'"):
        classify(path)


@pytest.mark.parametrize(
    "body",
    [
        "e = Exp(x) total = ReduceSum(e) share = Reciprocal(total) y = Mul(e, share)",
        "e = Exp(x) total = ReduceSum(e) wide = Expand(total, shape) y = Div(e, wide)",
        "e = Exp(x) y = LpNormalization<p=1>(e)",
        """yes = Greater(two, step)
        y = If(yes) <
            then_branch = a () => (float[1,3] p) { p = Softmax(x) },
            else_branch = b () => (float[1,3] q) { q = Identity(x) }
        >""",
    ],
)
def test_probabilities_that_the_graph_does_not_show_are_kept(tmp_path, body):
    assert scores(ending_in(tmp_path, body)) == SOFTMAX


def test_a_call_without_an_engine_reads_the_first_of_several_rows():
    outputs = {"kind": floats([0.25, 0.75]), "features": floats([9, 1, 1])}
    assert evo.Classify(top=1)(outputs) == [(1, "1", 0.75)]
