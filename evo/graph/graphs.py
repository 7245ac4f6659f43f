"""Reading, describing and writing ONNX files. Importing onnx is slow, so import this lazily."""

import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import onnx
from google.protobuf.message import DecodeError
from onnx import (
    GraphProto,
    ModelProto,
    NodeProto,
    TensorProto,
    TypeProto,
    ValueInfoProto,
    external_data_helper,
)

from evo._util import limits
from evo._util.tensors import oversized
from evo.errors import ModelError

Message = TypeVar("Message", ModelProto, NodeProto, TensorProto, TypeProto)
Ends = tuple[Sequence[ValueInfoProto], Sequence[ValueInfoProto]]

EXTERNAL_MIN_BYTES = 1024  # a smaller weight stays in the model's own file
_ALIGNMENT = 64  # bytes; external weights are mapped into memory and read in place
_LONGEST_SHAPE = 2**20  # elements, such as the sizes of a Split's outputs
_QUANTISED = ("DequantizeLinear", "ConvInteger", "MatMulInteger", "QLinear", "QGemm")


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
    weights = (tensor for graph in subgraphs(model.graph) for tensor in graph.initializer)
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


def _check_sizes(model: ModelProto, path: Path) -> None:
    """From the declared shapes, before anything is allocated."""
    graph = model.graph
    sized: list[tuple[str, Sequence[int], int]]
    sized = [(t.name, t.dims, t.data_type) for each in subgraphs(graph) for t in each.initializer]
    sized += [(t.values.name, t.dims, t.values.data_type) for t in graph.sparse_initializer]
    for value in *graph.input, *graph.output:
        tensor = value.type.tensor_type
        sized.append(
            (value.name, [max(d.dim_value, 1) for d in tensor.shape.dim], tensor.elem_type)
        )
    for name, dims, kind in sized:
        known = kind in onnx.helper.get_all_tensor_dtypes()
        width = onnx.helper.tensor_dtype_to_np_dtype(kind).itemsize if known else 1
        if (size := math.prod(dims) * width) > limits.TENSOR_BYTES:
            raise ModelError(oversized(f"In {path}, {name!r}", size))


def describe(model: ModelProto, path: Path) -> dict[str, Any]:
    """What Evo needs to know of a model without loading it, as JSON."""
    _check_sizes(model, path)
    weights = weight_names(model.graph)
    return {
        "inputs": [_spec(value) for value in model.graph.input if value.name not in weights],
        "outputs": [_spec(value) for value in model.graph.output],
        "metadata": {prop.key: prop.value for prop in model.metadata_props},
        "quantised": any(node.op_type.startswith(_QUANTISED) for node in nodes(model.graph)),
        "external": external_files(model, path),
    }


def weight_names(graph: GraphProto) -> set[str]:
    sparse = (each.values for each in graph.sparse_initializer)
    return {tensor.name for tensor in (*graph.initializer, *sparse)}


def subgraphs(graph: GraphProto) -> Iterator[GraphProto]:
    """The graph, and the bodies of its Ifs and Loops at any depth."""
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from subgraphs(attribute.g)


def nodes(graph: GraphProto) -> Iterator[NodeProto]:
    return (node for each in subgraphs(graph) for node in each.node)


def has_nested_bodies(graph: GraphProto) -> bool:
    """Whether the body of an If, Loop or Scan holds another such node."""
    bodies = (each.g for node in graph.node for each in node.attribute if each.HasField("g"))
    return any(each.HasField("g") for x in bodies for node in x.node for each in node.attribute)


def reads(node: NodeProto) -> list[str]:
    """Its inputs. An If or a Loop also reads whatever its bodies do."""
    bodies = [body for each in node.attribute for body in subgraphs(each.g)]
    inner = [name for body in bodies for each in body.node for name in each.input]
    return [*filter(None, [*node.input, *inner, *(v.name for b in bodies for v in b.output)])]


def settings(node: NodeProto) -> dict[str, Any]:
    return {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}


def replace_nodes(graph: GraphProto, new: Iterable[NodeProto]) -> None:
    new = list(new)
    del graph.node[:]
    graph.node.extend(new)


def copy(message: Message) -> Message:
    twin = type(message)()
    twin.CopyFrom(message)
    return twin


def rebuilt(
    model: ModelProto,
    new_nodes: Iterable[NodeProto],
    constants: Iterable[TensorProto],
    ends: Ends | None = None,
) -> ModelProto:
    """A model with these nodes, and the old or new weights that they use.

    `ends` are its inputs and outputs, if those differ from the old ones.
    """
    old = model.graph
    graph = onnx.helper.make_graph(list(new_nodes), old.name, *(ends or (old.input, old.output)))
    twin = ModelProto(
        graph=graph,
        ir_version=model.ir_version,
        opset_import=model.opset_import,
        metadata_props=model.metadata_props,
        functions=model.functions,
    )
    used = {name for node in nodes(graph) for name in node.input} | {v.name for v in graph.output}
    twin.graph.initializer.extend(t for t in (*old.initializer, *constants) if t.name in used)
    twin.graph.sparse_initializer.extend(old.sparse_initializer)
    return twin


def fix_input_shapes(model: ModelProto, shapes: Mapping[str, Sequence[int]]) -> None:
    """Give the inputs these shapes, and forget the other declared ones, which may be stale."""
    for value in model.graph.input:
        kind = value.type.tensor_type.elem_type
        value.type.CopyFrom(onnx.helper.make_tensor_type_proto(kind, shapes[value.name]))
    del model.graph.value_info[:]
    for value in model.graph.output:
        if value.type.HasField("tensor_type"):
            value.type.tensor_type.ClearField("shape")


def name_nodes(graph: GraphProto) -> None:
    """Give each node a name of its own, by which a user can pick it."""
    taken: set[str] = set()
    latest: dict[str, str] = {}  # for each wanted name, the last one given in its place
    for node in nodes(graph):
        wanted = node.name or next(filter(None, node.output), "_")
        name = latest.get(wanted, wanted)
        while name in taken:
            name += "_"
        node.name = latest[wanted] = name
        taken.add(name)


def weight_bytes(model: ModelProto) -> int:
    """At most; protobuf cannot even measure a message that is too large."""
    return sum(4 * math.prod(tensor.dims) for tensor in model.graph.initializer)


def _may_set_a_shape(tensor: TensorProto) -> bool:
    """Whether shape inference may need its values, which it cannot read from external data."""
    integers = tensor.data_type in (TensorProto.INT64, TensorProto.INT32)
    return integers and len(tensor.dims) <= 1 and math.prod(tensor.dims) <= _LONGEST_SHAPE


def _external(model: ModelProto) -> list[TensorProto]:
    """The tensors whose values are in other files, wherever in the model they are."""
    attributes = [each for f in model.functions for node in f.node for each in node.attribute]
    attributes += [each for function in model.functions for each in function.attribute_proto]
    roots = [model.graph, *(each.g for each in attributes if each.HasField("g"))]
    bodies = [body for root in roots for body in subgraphs(root)]
    attributes += [each for body in bodies for node in body.node for each in node.attribute]
    sparse = [each for body in bodies for each in body.sparse_initializer]
    sparse += [each.sparse_tensor for each in attributes if each.HasField("sparse_tensor")]
    tensors = [tensor for body in bodies for tensor in body.initializer]
    tensors += [each.t for each in attributes if each.HasField("t")]
    tensors += [part for each in sparse for part in (each.values, each.indices)]
    return [tensor for tensor in tensors if external_data_helper.uses_external_data(tensor)]


def _storage(tensor: TensorProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in tensor.external_data}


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


def _spec(value: ValueInfoProto) -> tuple[str, list[int | str | None] | None, str]:
    optional = value.type.HasField("optional_type")
    tensor = (value.type.optional_type.elem_type if optional else value.type).tensor_type
    if tensor.elem_type in (TensorProto.UNDEFINED, TensorProto.STRING):  # or a sequence, or a map
        dtype = "object"
    else:
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type).name
    shape = [
        dim.dim_value if dim.dim_value > 0 else dim.dim_param or None for dim in tensor.shape.dim
    ]
    return value.name, shape if tensor.HasField("shape") else None, dtype
