"""Advice for model files that are not ONNX, by their extension."""

from pathlib import PurePath

_FROM_ORIGINAL = "Export the model that it was made from to ONNX"
_KINDS = {
    ".xml": f"an OpenVINO IR model. {_FROM_ORIGINAL}; the openvino backend then runs that",
    ".pt .pth .ckpt .torchscript .pt2 .ptl .pte": "a PyTorch file. Export it with "
    "torch.onnx.export or, if it is from Ultralytics, with `yolo export model=FILE format=onnx`",
    ".safetensors": "weights without a graph. Export the model with "
    "`optimum-cli export onnx --model REPO FOLDER`, or load it and call torch.onnx.export",
    ".tflite .lite": "a TensorFlow Lite model. Convert it with "
    "`python -m tf2onnx.convert --tflite FILE --output model.onnx`",
    ".pb": "a TensorFlow model. Convert it with `python -m tf2onnx.convert --output model.onnx` "
    "and --saved-model FOLDER, or --graphdef FILE with its --inputs and --outputs",
    ".h5 .hdf5 .keras": "a Keras model. Load it, and call model.export('m.onnx', format='onnx')",
    ".engine .trt .plan": "a TensorRT engine, which is compiled for one GPU and cannot be turned "
    "back. Use the ONNX file that it was built from, with the device GPU",
    ".mlmodel .mlpackage .mlmodelc": f"a Core ML model. {_FROM_ORIGINAL}",
    ".pdmodel .pdiparams": "a PaddlePaddle model. Convert it with paddle2onnx",
    ".caffemodel .prototxt": "a Caffe model. Convert it to ONNX first",
    ".weights": "a Darknet model. Convert it to ONNX first",
    ".param": f"an ncnn model. {_FROM_ORIGINAL}",
    ".ort": "in onnxruntime's own format. Use the ONNX file that it was made from",
    ".rknn .hef .blob .dlc": f"compiled for one kind of chip. {_FROM_ORIGINAL}",
}
_BY_SUFFIX = {suffix: kind for suffixes, kind in _KINDS.items() for suffix in suffixes.split()}


def advice(name: str) -> str | None:
    """Return what to do with a file whose extension is another format's, or else None."""
    kind = _BY_SUFFIX.get(PurePath(name).suffix.lower())
    return f"Evo runs ONNX files, and {name} is {kind}." if kind else None
