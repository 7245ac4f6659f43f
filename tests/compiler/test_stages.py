"""What each stage makes of the patterns that it exists for."""

import numpy as np
import pytest
from onnx import helper

from evo.compiler import kernels
from evo.compiler.errors import UnsupportedError
from evo.compiler.regions import partition
from evo.compiler.runtime.program import CODE_FILE, WEIGHTS_FILE, Step
from tests import nets
from tests.compiler.harness import (
    assert_close,
    compiled,
    kernels_of,
    lowered,
    reference,
    run_guarded,
)

SHAPE = 1, 32, 16, 16
WEIGHTS = {
    "w": nets.noise(32, 32, 1, 1, scale=0.2),
    "half": nets.noise(16, 16, 1, 1, seed=1, scale=0.2),
    "wide": nets.noise(32, 48, 1, 1, seed=2, scale=0.2),
    "w3": nets.noise(32, 32, 3, 3, seed=3, scale=0.1),
    "box": np.full((32, 32, 3, 3), 1 / 288, np.float32),
    "rows": np.array([1, 32, -1]),
    "tiny": np.array(1e-8, np.float32),
}


def model_of(body):
    """x is the input as a channels-last export has it, and the output is stored likewise."""
    text = f"""g (float[1,16,16,32] image) => (float out) {{
        x = Transpose<perm=[0,3,1,2]>(image) {body} out = Transpose<perm=[0,2,3,1]>(y) }}"""
    model = nets.parse(text, **WEIGHTS)
    model.graph.output[0].type.tensor_type.ClearField("shape")
    return model


def checked(body, folder):
    model, image = model_of(body), nets.noise(1, 16, 16, 32)
    image[:, :5] = 0
    executable = compiled(model, folder)
    assert_close(run_guarded(executable, {"image": image}), reference(model, {"image": image}))
    return executable


def test_an_activation_and_a_residual_are_fused(tmp_path):
    body = "c = Conv(x, w) s = Sigmoid(c) m = Mul(c, s) a = Add(m, x) y = Relu(a)"
    assert kernels_of(checked(body, tmp_path)) == ["Convolution"]


def test_split_and_concat_copy_nothing(tmp_path):
    body = """c = Conv(x, w) a, b = Split<axis=1>(c) m = Conv(b, half)
        j = Concat<axis=1>(a, b, m) y = Conv(j, wide)"""
    assert kernels_of(checked(body, tmp_path)) == ["Convolution"] * 3


def test_a_deep_network_reuses_its_buffers_and_its_code(tmp_path):
    def chain(length):
        blocks = (
            f"a{n} = Conv(t{n}, w) b{n} = Conv(a{n}, w) t{n + 1} = Add(b{n}, t{n})"
            for n in range(length)
        )
        folder = tmp_path / str(length)
        executable = checked(f"t0 = Conv(x, w) {' '.join(blocks)} y = Conv(t{length}, w)", folder)
        program, code = executable.program, (folder / CODE_FILE).read_bytes()
        steps = np.frombuffer(code, np.int64, offset=program.steps).reshape(len(program.layers), -1)
        return program.arena_bytes, len({Step(*row).kernel for row in steps})

    assert chain(2) == chain(8)
    assert chain(8)[0] == 2 * 4 * np.prod(SHAPE)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("c = Conv<pads=[1,1,1,1]>(x, w3) y = Relu(c)", True),
        ("c = Conv<pads=[1,1,1,1]>(x, w3) d = Conv(c, w) e = Abs(d) y = Sqrt(e)", True),
        ("c = Conv<pads=[1,1,1,1]>(x, w3) r = Relu(c) y = Sqrt(r)", False),
        ("c = Conv<pads=[1,1,1,1]>(x, w3) r = Abs(c) e = Add(r, tiny) y = Div(c, e)", False),
        ("s = Mul(x, x) y = Conv<pads=[1,1,1,1]>(s, box)", False),
        ("c = Conv<pads=[1,1,1,1]>(x, w3) r = Relu(c) d = Conv(r, box) y = Sqrt(d)", False),
    ],
)
def test_winograd_is_used_only_where_an_exact_zero_does_not_matter(tmp_path, body, expected):
    executable = compiled(model_of(body), tmp_path)
    assert ("WinogradConvolution" in kernels_of(executable)) == expected


def test_a_long_epilogue_on_six_vectors_at_once_keeps_them_apart(tmp_path):
    text = """g (float[1,7,1,33] x) => (float[1,32,1,32] y) {
        c = Conv<pads=[0,1,0,2]>(x, w) y = Softplus(c) }"""
    model, feed = nets.parse(text, w=nets.noise(32, 7, 1, 5)), {"x": nets.noise(1, 7, 1, 33)}
    assert_close(run_guarded(compiled(model, tmp_path, lanes=4), feed), reference(model, feed))


def test_a_kernel_that_could_leave_its_array_is_refused(tmp_path, monkeypatch):
    def off_by_one(kernel, operation):
        array = kernel.bind(operation.output)
        for [row] in kernel.parallel(array.shape[2]):
            array[0, 0, row + 1, 0] = kernel.number(0)

    monkeypatch.setattr(kernels, "emit", off_by_one)
    with pytest.raises(UnsupportedError, match="would leave its array"):
        compiled(model_of("y = Relu(x)"), tmp_path)


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("y = Conv(x, half)", "weights do not fit"),
        ("y = Conv<group=0>(x, w)", "weights do not fit"),
        ("y = Conv<strides=[0,1]>(x, w)", "strides are unusual"),
        ("y = Conv<pads=[-1,0,0,0]>(x, w)", "pads are unusual"),
        ("y = Conv<pads=[0,0,1000000,1000000]>(x, w)", "too large"),
        ("y = Conv<kernel_shape=[5,5]>(x, w3)", "kernel_shape is wrong"),
        ("y = Conv<dilations=[9,9]>(x, w3)", "larger than its input"),
        ("y = Conv(x, w, tiny)", "bias does not fit"),
        ("y = Add(x, w3)", "unusual"),
        ("y = Gather<axis=2>(x, rows)", "empty tensor"),
        ("y = Transpose<perm=[0,1,1,3]>(x)", "not a permutation"),
        ("y = DepthToSpace<blocksize=3>(x)", "shape is wrong"),
        ('y = SpaceToDepth<blocksize=2, mode="XYZ">(x)', "mode is unknown"),
        ("y = Relu<new_setting=1>(x)", "attribute new_setting"),
    ],
)
def test_a_node_that_is_wrong_or_unknown_is_declined(body, reason):
    with pytest.raises(UnsupportedError, match=reason):
        lowered(model_of(body))


def test_no_text_from_the_model_enters_the_code(tmp_path):
    codes = []
    for name in "plain", '"; call void @exit(i32 1) \\00':
        model = model_of("c = Conv(x, w) y = Relu(c)")
        model.graph.node[1].name = model.graph.node[1].output[0] = name
        model.graph.node[2].input[0] = name
        compiled(model, tmp_path)
        codes.append((tmp_path / CODE_FILE).read_bytes())
    assert codes[0] == codes[1]


def test_an_unknown_operator_gets_a_region_and_small_ones_join_it():
    body = """a = Conv(x, w3) b = Atan(a) c = Relu(b) d = Tan(c) y = Conv(d, w3)"""
    parts = partition(model_of(body))
    assert [(x.piece.nodes, bool(x.graph)) for x in parts.regions] == [
        ((0, 1), True),
        ((2, 3, 4), False),
        ((5, 6), True),
    ]
    assert parts.reasons[3] == "it is in a region with too little work"


def test_a_very_wide_node_is_left_to_onnxruntime():
    model = model_of("c = Conv(x, w3) y = Identity(c)")
    model.graph.node[2].CopyFrom(helper.make_node("Sum", ["c"] * 3000, ["y"]))
    assert partition(model).reasons[2] == "it has over 256 inputs and outputs"


def test_a_program_whose_arena_is_too_large_is_declined(tmp_path):
    text = """g (float[1,1] x) => (float[1,1] y) {
        wide = Expand(x, size) a = Exp(wide) b = Softmax<axis=0>(a) c = MatMul(a, b)
        y = ReduceSum(c) }"""
    with pytest.raises(UnsupportedError, match="need over 2 GiB"):
        compiled(nets.parse(text, size=np.array([16384, 16384])), tmp_path)


def test_no_offset_or_index_is_read_from_the_weights_file(tmp_path):
    text = "g (float[40,16] x) => (float[20,16] y) { r = Relu(x) y = Gather(r, rows) }"
    rows, x = np.random.default_rng(0).permutation(40)[:20], nets.noise(40, 16)
    executable = compiled(nets.parse(text, rows=rows), tmp_path)
    with (tmp_path / WEIGHTS_FILE).open("r+b") as file:
        file.write(b"\x7f" * (tmp_path / WEIGHTS_FILE).stat().st_size)
    np.testing.assert_array_equal(run_guarded(executable, {"x": x})["y"], x.clip(0)[rows])
