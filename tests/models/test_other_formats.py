import shutil

import pytest

import evo


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("m.xml", "OpenVINO IR.*openvino backend"),
        ("m.tflite", "tf2onnx.convert --tflite"),
        ("m.PT", "yolo export"),
        ("m.engine", "TensorRT engine.*built from"),
        ("m.keras", "Keras"),
        ("m.safetensors", "optimum-cli"),
        ("saved_model.pb", "--saved-model"),
    ],
)
def test_each_kind_of_file_gets_its_own_advice(tmp_path, name, advice):
    (tmp_path / name).write_bytes(b"PK\3\4")
    with pytest.raises(evo.ModelError, match=advice):
        evo.Engine(tmp_path / name)


def test_onnx_under_another_extension_still_opens(tmp_path, double):
    with evo.Engine(shutil.copy(double, tmp_path / "m.pb")) as engine:
        assert engine.outputs[0].name == "y"
