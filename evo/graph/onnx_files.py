"""Reads and writes ONNX files and their external data. Import it lazily: onnx loads slowly."""

import math
import os
from pathlib import Path

from google.protobuf.message import DecodeError
from onnx import ModelProto, TensorProto, external_data_helper

from evo.errors import ModelError
from evo.graph import graphs

EXTERNAL_MIN_BYTES = 1024  # a smaller weight stays in the model's own file
_ALIGNMENT = 64  # bytes; external weights are mapped into memory and read in place
_LONGEST_SHAPE = 2**20  # elements, such as the sizes of a Split's outputs


def read(path: Path) -> ModelProto:
    """Parse a model, leaving its external data on disk."""
    data = path.read_bytes()
    if not data:
        raise ModelError(f"The model {path} is empty; download or export it again.")
    if data.startswith(b"version https://git-lfs"):
        raise ModelError(f"{path} is a Git LFS pointer, not the model; run `git lfs pull`.")
    if data.startswith(b"PK\x03\x04"):
        raise ModelError(f"{path} is a zip archive, such as a PyTorch file; export it to ONNX.")
    if data.lstrip()[:1] == b"<":
        raise ModelError(f"{path} is a web page or XML, not ONNX; download the raw file.")
    try:
        model = ModelProto.FromString(data)
    except DecodeError:
        model = ModelProto()
    # The opsets follow the graph in the file, so they are the first thing that a cut removes.
    if not (model.graph.output and model.opset_import):
        raise ModelError(f"{path} is truncated or not an ONNX model; download or export it again.")
    return model


def load(path: Path) -> ModelProto:
    """A model with all its weights."""
    model = read(path)
    if external_files(model, path):
        try:
            load_external(model, path.parent)
        except ValueError as error:
            raise ModelError(f"The external data of {path} is truncated: {error}") from None
    return model


def load_external(model: ModelProto, folder: Path) -> None:
    for tensor in _external(model):
        _load_tensor(tensor, folder)


def save(model: ModelProto, path: Path) -> None:
    """Write a model of any size, its weights in a file beside it. This empties `model`.

    onnx's own writer looks for the weights' file in the working folder, and refuses if it is there.
    """
    weights = (tensor for graph in graphs.subgraphs(model.graph) for tensor in graph.initializer)
    with path.with_name(f"{path.name}.data").open("wb") as file:
        for tensor in weights:
            data = tensor.raw_data
            if len(data) < EXTERNAL_MIN_BYTES or _may_set_a_shape(tensor):
                continue
            file.write(bytes(-file.tell() % _ALIGNMENT))
            storage = {"location": f"{path.name}.data", "offset": file.tell(), "length": len(data)}
            file.write(data)
            tensor.ClearField("raw_data")
            tensor.data_location = TensorProto.EXTERNAL
            for key, value in storage.items():
                tensor.external_data.add(key=key, value=str(value))
    path.write_bytes(model.SerializeToString())


def load_shapes(model: ModelProto, folder: Path) -> bool:
    """Load the external tensors that shape inference may need. Returns whether there were any."""
    shapes = list(filter(_may_set_a_shape, _external(model)))
    for tensor in shapes:
        _load_tensor(tensor, folder)
    return bool(shapes)


def external_files(model: ModelProto, path: Path) -> list[str]:
    """The files that hold the model's weights, relative to its folder."""
    locations = {_storage(tensor).get("location", "") for tensor in _external(model)}
    for location in locations:
        if Path(location).anchor or os.path.normpath(location).split(os.sep)[0] == "..":  # noqa: PTH206
            raise ModelError(f"{path} keeps weights outside its own folder, in {location}.")
    return sorted(locations)


def _may_set_a_shape(tensor: TensorProto) -> bool:
    """Whether shape inference may need its values, which it cannot read from external data."""
    integers = tensor.data_type in (TensorProto.INT64, TensorProto.INT32)
    return integers and len(tensor.dims) <= 1 and math.prod(tensor.dims) <= _LONGEST_SHAPE


def _external(model: ModelProto) -> list[TensorProto]:
    """The tensors whose values are in other files, wherever in the model they are."""
    attributes = [each for f in model.functions for node in f.node for each in node.attribute]
    attributes += [each for function in model.functions for each in function.attribute_proto]
    roots = [model.graph, *(each.g for each in attributes if each.HasField("g"))]
    bodies = [body for root in roots for body in graphs.subgraphs(root)]
    attributes += [each for body in bodies for node in body.node for each in node.attribute]
    sparse = [each for body in bodies for each in body.sparse_initializer]
    sparse += [each.sparse_tensor for each in attributes if each.HasField("sparse_tensor")]
    tensors = [tensor for body in bodies for tensor in body.initializer]
    tensors += [each.t for each in attributes if each.HasField("t")]
    tensors += [part for each in sparse for part in (each.values, each.indices)]
    return [tensor for tensor in tensors if external_data_helper.uses_external_data(tensor)]


def _storage(tensor: TensorProto) -> dict[str, str]:
    """Return an external tensor's location, offset and length."""
    # protobuf gives bytes for a file name that is not UTF-8.
    return {entry.key: os.fsdecode(entry.value) for entry in tensor.external_data}


def _load_tensor(tensor: TensorProto, folder: Path) -> None:
    """onnx's own loader refuses links, and model hubs' caches are made of them."""
    storage = _storage(tensor)
    file = folder / storage["location"]
    offset, size = int(storage.get("offset", 0)), file.stat().st_size
    length = int(storage.get("length", size - offset))
    if not 0 <= offset <= offset + length <= size:
        raise ValueError(f"{file.name} ends before the end of {tensor.name!r}.")
    with file.open("rb") as stream:
        stream.seek(offset)
        tensor.raw_data = stream.read(length)
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")
