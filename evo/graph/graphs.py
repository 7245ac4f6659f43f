"""Helpers that walk and assemble ONNX graphs. Import it lazily: onnx loads slowly."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

import onnx
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, TypeProto, ValueInfoProto

Message = TypeVar("Message", ModelProto, NodeProto, TensorProto, TypeProto)
Signature = tuple[Sequence[ValueInfoProto], Sequence[ValueInfoProto]]  # inputs and outputs


def weight_names(graph: GraphProto) -> set[str]:
    """Return the names of a graph's initializers, dense and sparse."""
    sparse = (tensor.values for tensor in graph.sparse_initializer)
    return {tensor.name for tensor in (*graph.initializer, *sparse)}


def bodies(node: NodeProto) -> list[GraphProto]:
    """Return the graphs that a node holds, such as an If's branches or a Loop's body."""
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def subgraphs(graph: GraphProto) -> Iterator[GraphProto]:
    """Yield the graph, and the bodies of its nodes at any depth."""
    yield graph
    for node in graph.node:
        for body in bodies(node):
            yield from subgraphs(body)


def nodes(graph: GraphProto) -> Iterator[NodeProto]:
    """Yield the nodes of a graph and of all its subgraphs."""
    return (node for subgraph in subgraphs(graph) for node in subgraph.node)


def has_nested_bodies(graph: GraphProto) -> bool:
    """Whether the body of an If, Loop or Scan holds another such node."""
    return any(bodies(inner) for node in graph.node for body in bodies(node) for inner in body.node)


def input_names(node: NodeProto) -> list[str]:
    """Return the tensors that a node reads, including those that its bodies read or return."""
    inner_graphs = [graph for body in bodies(node) for graph in subgraphs(body)]
    read = [name for graph in inner_graphs for inner in graph.node for name in inner.input]
    returned = [value.name for graph in inner_graphs for value in graph.output]
    return [name for name in (*node.input, *read, *returned) if name]


def attributes(node: NodeProto) -> dict[str, Any]:
    """Return a node's attributes by name, as Python values."""
    return {item.name: onnx.helper.get_attribute_value(item) for item in node.attribute}


def replace_nodes(graph: GraphProto, new: Iterable[NodeProto]) -> None:
    """Replace a graph's nodes in place. `new` may be drawn from the old ones."""
    new = list(new)
    del graph.node[:]
    graph.node.extend(new)


def copy(message: Message) -> Message:
    """Make a deep copy of a protobuf message."""
    duplicate = type(message)()
    duplicate.CopyFrom(message)
    return duplicate


def rebuild(
    model: ModelProto,
    new_nodes: Iterable[NodeProto],
    constants: Iterable[TensorProto],
    signature: Signature | None = None,
) -> ModelProto:
    """Build a new model from these nodes, with the old and new weights that they use.

    `signature` gives its inputs and outputs, if those differ from the old ones.
    """
    old = model.graph
    graph = onnx.helper.make_graph(
        list(new_nodes), old.name, *(signature or (old.input, old.output))
    )
    result = ModelProto(
        graph=graph,
        ir_version=model.ir_version,
        opset_import=model.opset_import,
        metadata_props=model.metadata_props,
        functions=model.functions,
    )
    used = {name for node in nodes(graph) for name in node.input} | {
        value.name for value in graph.output
    }
    result.graph.initializer.extend(
        tensor for tensor in (*old.initializer, *constants) if tensor.name in used
    )
    result.graph.sparse_initializer.extend(old.sparse_initializer)
    return result


def weight_bytes(model: ModelProto) -> int:
    """Estimate the weights' size at four bytes each, as protobuf cannot measure past 2 GB."""
    return sum(4 * math.prod(tensor.dims) for tensor in model.graph.initializer)
