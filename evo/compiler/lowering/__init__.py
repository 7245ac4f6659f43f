"""Lowers ONNX nodes to the compiler's operations. Each file here has the rules for one family."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
from onnx import NodeProto

from evo._util.tensors import Array
from evo.compiler.encodings import TENSOR_TYPES
from evo.compiler.errors import UnsupportedError, require
from evo.compiler.lowering import (
    attention,
    convolution,
    einsum,
    elementwise,
    indexing,
    logic,
    matrices,
    movement,
    reduction,
    resize,
)
from evo.compiler.lowering.graph_builder import GraphBuilder
from evo.compiler.lowering.node import Node, Rule
from evo.compiler.operations import Convolution, Graph, Source
from evo.compiler.views import Shape, Tensor, View
from evo.graph.decisions import deciding_inputs
from evo.graph.passes import row_quantisation
from evo.graph.quantisation import Quantisation

RULES: dict[str, Rule] = {
    **attention.RULES,
    **convolution.RULES,
    **einsum.RULES,
    **elementwise.RULES,
    **indexing.RULES,
    **logic.RULES,
    **matrices.RULES,
    **movement.RULES,
    **reduction.RULES,
    **resize.RULES,
}

NEWEST_OPSET = 28
"""The rules follow ONNX up to this version. A later one may change what an operator means."""


class TensorType(NamedTuple):
    shape: Shape
    dtype: np.dtype[Any]


def lower(
    nodes: Sequence[NodeProto],
    inputs: Mapping[str, TensorType],
    outputs: Sequence[str],
    constants: Mapping[str, Array],
    opset: int,
    quantisations: Mapping[str, Quantisation] = MappingProxyType({}),
) -> Graph:
    """Lower nodes that are in topological order, or raise UnsupportedError.

    `quantisations` are those of a relaxed graph, by the outputs of the Clips that stand for them.
    """
    require(opset <= NEWEST_OPSET, f"opset {opset} is newer than the compiler")
    is_known = all(node.domain in ("", "ai.onnx") and node.op_type in RULES for node in nodes)
    require(is_known, "there is no kernel for the operator")
    for shape, dtype in inputs.values():
        require(dtype.name in TENSOR_TYPES, f"it reads a tensor of {dtype}")
        require(min(shape, default=1) > 0, "it reads an empty tensor")
    builder = GraphBuilder()
    tensors = {name: Tensor(*kind, None, quantisations.get(name)) for name, kind in inputs.items()}
    values = {name: View.of(tensor) for name, tensor in tensors.items()}
    for proto in nodes:
        builder.source = Source(proto.name, proto.op_type)
        node = Node(proto, values, constants, opset)
        if quantisation := quantisations.get(proto.output[0]):
            values[proto.output[0]] = builder.saturate(node.view(), quantisation)
            continue
        first = len(builder.operations)
        results = _lower_node(builder, node)
        for operation in builder.operations[first:]:
            if isinstance(operation, Convolution):
                operation.may_quantise_rows = row_quantisation.is_marked(proto)
        require(not any(proto.output[len(results) :]), "its optional outputs are used")
        values.update(zip(proto.output, results, strict=False))
    results_by_name = {name: builder.copy(values[name]).tensor for name in outputs}
    decided_from = (name for node in nodes for name in deciding_inputs(node) if name in values)
    deciding = frozenset(name for name in decided_from if values[name].tensor.dtype.kind == "f")
    return Graph(tensors, results_by_name, builder.operations, values=values, deciding=deciding)


def _lower_node(builder: GraphBuilder, node: Node) -> Sequence[View]:
    try:
        results = RULES[node.op_type](builder, node)
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:
        raise UnsupportedError(f"its inputs or attributes are unusual ({error})") from error
    # An attribute that a rule does not know might change the result.
    require(not node.unread, f"it has the attribute {min(node.unread, default='')}")
    return [results] if isinstance(results, View) else results
