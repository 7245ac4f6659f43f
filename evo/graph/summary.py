"""Summarises a model's inputs, outputs and metadata, so that they can be cached as JSON."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx
from onnx import ModelProto, TensorProto, ValueInfoProto

from evo._util import limits
from evo._util.tensors import oversized
from evo.errors import ModelError
from evo.graph import graphs
from evo.graph.onnx_files import external_files
from evo.graph.output_facts import describe_outputs
from evo.graph.quantisation import QUANTISED_OPERATORS


def describe(model: ModelProto, path: Path) -> dict[str, Any]:
    """Return what Evo needs to know of a model without loading it, as JSON values."""
    _check_sizes(model, path)
    weights = graphs.weight_names(model.graph)
    return {
        "inputs": [_spec(value) for value in model.graph.input if value.name not in weights],
        "outputs": [_spec(value) for value in model.graph.output],
        "metadata": {prop.key: prop.value for prop in model.metadata_props},
        "quantised": any(
            node.op_type.startswith(QUANTISED_OPERATORS) for node in graphs.nodes(model.graph)
        ),
        "output_facts": describe_outputs(model.graph),
        "external": external_files(model, path),
    }


def _check_sizes(model: ModelProto, path: Path) -> None:
    """Refuse a tensor whose declared shape is too large, before anything is allocated."""
    graph = model.graph
    declared: list[tuple[str, Sequence[int], int]] = []
    for subgraph in graphs.subgraphs(graph):
        declared += [
            (weight.name, weight.dims, weight.data_type) for weight in subgraph.initializer
        ]
    for sparse in graph.sparse_initializer:
        declared.append((sparse.values.name, sparse.dims, sparse.values.data_type))
    for value in *graph.input, *graph.output:
        tensor = value.type.tensor_type
        least_dims = [max(dim.dim_value, 1) for dim in tensor.shape.dim]
        declared.append((value.name, least_dims, tensor.elem_type))
    for name, dims, element_type in declared:
        is_known = element_type in onnx.helper.get_all_tensor_dtypes()
        width = onnx.helper.tensor_dtype_to_np_dtype(element_type).itemsize if is_known else 1
        size = math.prod(dims) * width
        if size > limits.TENSOR_BYTES:
            raise ModelError(oversized(f"In {path}, {name!r}", size))


def _spec(value: ValueInfoProto) -> tuple[str, list[int | str | None] | None, str]:
    """Return an input's or an output's name, shape and numpy type."""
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
