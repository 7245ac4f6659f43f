import numpy as np
import onnx
import pytest

import evo
from evo.graph.layers import LayerCounter
from evo.models.model import open_model
from tests import nets
from tests.nets import floats

LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n"


def run(model, x, devices="FP32:CPU"):
    with evo.Engine(model, devices) as engine:
        return engine.infer(x).outputs


def with_external_data(path, weight):
    model = nets.parse(
        "g (float[999] x) => (float[999] y) { y = Mul(x, w) }", w=floats(*[weight] * 999)
    )
    path.with_name("w.bin").unlink(missing_ok=True)
    onnx.save(model, path, save_as_external_data=True, location="w.bin")
    return path


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "does not exist"),
        (b"", "is empty"),
        (LFS, "Git LFS pointer.*git lfs pull"),
        (b"<!DOCTYPE html>", "web page"),
        (b"PK\x03\x04", "PyTorch"),
        (b"\xff\xd8\xff\xe0", "not an ONNX model"),
    ],
)
def test_a_bad_file_is_named_for_what_it_is(tmp_path, content, message):
    if content is not None:
        (tmp_path / "bad.onnx").write_bytes(content)
    with pytest.raises(evo.ModelError, match=rf"bad\.onnx.*{message}"):
        evo.Engine(tmp_path / "bad.onnx")


def test_a_model_cut_anywhere_is_called_truncated(double, tmp_path):
    whole = double.read_bytes()
    for length in range(1, len(whole)):
        (tmp_path / "cut.onnx").write_bytes(whole[:length])
        with pytest.raises(evo.ModelError, match="truncated"):
            evo.Engine(tmp_path / "cut.onnx")


def test_other_unusable_models(tmp_path, double):
    unknown = nets.save(tmp_path / "m.onnx", "g (float[1] x) => (float[1] y) { y = Frob(x) }")
    for model, devices, message in [
        (unknown, "FP32:CPU", "cannot load.*Frob"),
        (tmp_path, "FP32:CPU", "not a file"),
        ("resnet-18", "FP32:CPU", "Did you mean 'resnet18'"),
        ("hf://owner/file.onnx", "FP32:CPU", "not of the form"),
        (double, "I8:CPU", "I8 needs a quantised model"),
    ]:
        with pytest.raises(evo.ModelError, match=message):
            evo.Engine(model, devices)


@pytest.mark.parametrize("devices", ["FP32:CPU", "FP16:MYRIAD"])
@pytest.mark.parametrize(
    ("opset", "ir"), [(6, 3), (9, 4), (onnx.defs.onnx_opset_version(), onnx.IR_VERSION)]
)
def test_old_and_new_opsets_load_with_their_weights_hidden(tmp_path, opset, ir, devices):
    text = "g (float[2] x, float[2] w) => (float[2] y) { y = Add(x, w) }"
    model = nets.save(tmp_path / "m.onnx", text, opset=opset, ir=ir, w=floats(1, 2))
    assert [spec.name for spec in open_model(model).inputs] == ["x"]
    assert run(model, floats(1, 1), devices)["y"].tolist() == [2, 3]


@pytest.mark.parametrize("devices", ["FP32:CPU", "FP16:GPU"])
def test_several_inputs_and_outputs_of_several_types(tmp_path, devices):
    text = """g (float[n] x, int64[k] at) => (float[k] picked, int64[1,m] where) {
        picked = Gather(x, at)
        where = NonZero(x) }"""
    model = nets.save(tmp_path / "m.onnx", text)
    outputs = run(model, {"at": np.array([2]), "x": floats(4, 0, 6)}, devices)
    assert {k: v.tolist() for k, v in outputs.items()} == {"picked": [6], "where": [[0, 2]]}
    with pytest.raises(evo.FrameError, match="inputs are 'x' and 'at'; pass a dict"):
        run(model, floats(1))


def test_external_data_is_read_and_a_change_to_it_is_seen(tmp_path):
    for weight in 2, 3:
        model = with_external_data(tmp_path / "m.onnx", weight)
        assert run(model, np.ones(999, np.float32))["y"][-1] == weight
    (tmp_path / "w.bin").write_bytes(b"short")
    with pytest.raises(evo.ModelError, match=r"truncated: w\.bin ends"):
        evo.Engine(model)
    (tmp_path / "w.bin").unlink()
    with pytest.raises(evo.ModelError, match=r"w\.bin, the external data of m\.onnx"):
        evo.Engine(model)


def test_external_data_stays_inside_the_models_folder(tmp_path):
    model = onnx.load(with_external_data(tmp_path / "m.onnx", 2), load_external_data=False)
    model.graph.initializer[0].external_data[0].value = "../w.bin"
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner/m.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(evo.ModelError, match="outside its own folder"):
        evo.Engine(tmp_path / "inner/m.onnx")


def test_the_mnist_pairs_match(data):
    for pair in range(3):
        x, y = (
            onnx.numpy_helper.to_array(onnx.load_tensor(data / f"models/mnist.{kind}{pair}.pb"))
            for kind in ("input", "output")
        )
        [found] = run(data / "models/mnist.onnx", x).values()
        np.testing.assert_allclose(found, y, rtol=1e-4, atol=1e-2)


def test_layers_are_counted_through_computed_shapes():
    text = """g (float[1,3,h,w] x) => (float[1,n] y) {
        a = Conv(x, k)
        b = MaxPool<kernel_shape=[3,3], strides=[2,2], ceil_mode=1>(a)
        size = Shape(b)
        first = Gather(size, zero)
        batch = Unsqueeze<axes=[0]>(first)
        flat = Concat<axis=0>(batch, rest)
        c = Reshape(b, flat)
        y = Sigmoid(c) }"""
    weights = {"k": nets.noise(10, 3, 3, 3), "zero": np.array(0), "rest": np.array([-1])}
    layers = LayerCounter(nets.parse(text, opset=11, **weights)).count({"x": (1, 3, 36, 64)}).layers
    assert [(layer.op, layer.shape, layer.macs) for layer in layers] == [
        ("Conv", (1, 10, 34, 62), 569_160),
        ("MaxPool", (1, 10, 17, 31), 5_270),
        ("Reshape", (1, 5270), 0),
        ("Sigmoid", (1, 5270), 5_270),
    ]


def test_opset_6_broadcasting(tmp_path):
    text = "g (float[2,2] x, float[2] w) => (float[2,2] y) { y = Add<broadcast=1, axis=0>(x, w) }"
    model = nets.save(tmp_path / "m.onnx", text, opset=6, ir=4, w=floats(1, 2))
    assert run(model, floats([0, 0], [0, 0]))["y"].tolist() == [[1, 1], [2, 2]]
