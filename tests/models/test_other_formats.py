import shutil

import pytest

import evo


@pytest.mark.parametrize(
    ("files", "advice"),
    [
        ({"m.xml": b'<?xml version="1.0"?>\n<net name="m">'}, "OpenVINO IR.*backend="),
        ({"m.bin": b"\1\2\3", "m.xml": b"<net >"}, "OpenVINO IR"),
        ({"m.tflite": b"\x1c\0\0\0TFL3"}, "tf2onnx.convert --tflite"),
        ({"renamed.onnx": b"\x1c\0\0\0TFL3"}, "TensorFlow Lite"),
        ({"m.PT": b"PK\3\4"}, "yolo export"),
        ({"m.engine": b"ftrt"}, "TensorRT engine.*built from"),
        ({"m.keras": b"PK\3\4"}, "Keras"),
        ({"m.safetensors": b"\x08\0\0\0"}, "optimum-cli"),
    ],
)
def test_each_kind_of_file_gets_its_own_advice(tmp_path, files, advice):
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    with pytest.raises(evo.ModelError, match=advice):
        evo.Engine(tmp_path / next(iter(files)))


def test_an_exported_folder_gets_advice(tmp_path):
    (tmp_path / "saved_model.pb").touch()
    with pytest.raises(evo.ModelError, match="--saved-model"):
        evo.Engine(tmp_path)


def test_onnx_under_another_extension_still_opens(tmp_path, double):
    with evo.Engine(shutil.copy(double, tmp_path / "m.pb")) as engine:
        assert engine.outputs[0].name == "y"
