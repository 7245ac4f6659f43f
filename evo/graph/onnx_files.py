"""Reads and writes ONNX files and their external data. Import it lazily: onnx loads slowly."""

import math
import os
from pathlib import Path

from google.protobuf.message import DecodeError
from onnx import ModelProto, SparseTensorProto, TensorProto, external_data_helper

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
    """Parse a model, and read its external data into it."""
    model = read(path)
    if external_files(model, path):
        try:
            for tensor in _external_tensors(model):
                _load_tensor(tensor, path.parent)
        except ValueError as error:
            raise ModelError(f"The external data of {path} is truncated: {error}") from None
    return model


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
    shapes = list(filter(_may_set_a_shape, _external_tensors(model)))
    for tensor in shapes:
        _load_tensor(tensor, folder)
    return bool(shapes)


def external_files(model: ModelProto, path: Path) -> list[str]:
    """List the files that hold the model's weights, relative to its folder."""
    locations = {_storage(tensor).get("location", "") for tensor in _external_tensors(model)}
    for location in locations:
        if Path(location).anchor or os.path.normpath(location).split(os.sep)[0] == "..":  # noqa: PTH206
            raise ModelError(f"{path} keeps weights outside its own folder, in {location}.")
    return sorted(locations)


def _may_set_a_shape(tensor: TensorProto) -> bool:
    """Whether shape inference may need its values, which it cannot read from external data."""
    integers = tensor.data_type in (TensorProto.INT64, TensorProto.INT32)
    return integers and len(tensor.dims) <= 1 and math.prod(tensor.dims) <= _LONGEST_SHAPE


def _external_tensors(model: ModelProto) -> list[TensorProto]:
    """Find the tensors whose values are in other files, wherever in the model they are."""
    attributes = []
    for function in model.functions:
        attributes += [attribute for node in function.node for attribute in node.attribute]
        attributes += function.attribute_proto
    roots = [model.graph, *(attribute.g for attribute in attributes if attribute.HasField("g"))]
    tensors, sparse_tensors = list[TensorProto](), list[SparseTensorProto]()
    for root in roots:
        for graph in graphs.subgraphs(root):
            attributes += [attribute for node in graph.node for attribute in node.attribute]
            tensors += graph.initializer
            sparse_tensors += graph.sparse_initializer
    for attribute in attributes:
        if attribute.HasField("t"):
            tensors.append(attribute.t)
        if attribute.HasField("sparse_tensor"):
            sparse_tensors.append(attribute.sparse_tensor)
    for sparse in sparse_tensors:
        tensors += sparse.values, sparse.indices
    return [tensor for tensor in tensors if external_data_helper.uses_external_data(tensor)]


def _storage(tensor: TensorProto) -> dict[str, str]:
    """Return an external tensor's location, offset and length."""
    # protobuf gives bytes for a file name that is not UTF-8.
    return {entry.key: os.fsdecode(entry.value) for entry in tensor.external_data}


def _load_tensor(tensor: TensorProto, folder: Path) -> None:
    """Read a tensor's external data. onnx's loader refuses links, which hubs' caches use."""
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
