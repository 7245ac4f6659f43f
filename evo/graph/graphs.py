"""Helpers that walk and assemble ONNX graphs. Import it lazily: onnx loads slowly."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

import onnx
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, TypeProto, ValueInfoProto

Message = TypeVar("Message", ModelProto, NodeProto, TensorProto, TypeProto)
Signature = tuple[Sequence[ValueInfoProto], Sequence[ValueInfoProto]]  # inputs and outputs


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


def input_names(node: NodeProto) -> list[str]:
    """Its inputs. An If or a Loop also reads whatever its bodies do."""
    bodies = [body for each in node.attribute for body in subgraphs(each.g)]
    inner = [name for body in bodies for each in body.node for name in each.input]
    return [*filter(None, [*node.input, *inner, *(v.name for b in bodies for v in b.output)])]


def attributes(node: NodeProto) -> dict[str, Any]:
    return {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}


def replace_nodes(graph: GraphProto, new: Iterable[NodeProto]) -> None:
    new = list(new)
    del graph.node[:]
    graph.node.extend(new)


def copy(message: Message) -> Message:
    twin = type(message)()
    twin.CopyFrom(message)
    return twin


def rebuild(
    model: ModelProto,
    new_nodes: Iterable[NodeProto],
    constants: Iterable[TensorProto],
    signature: Signature | None = None,
) -> ModelProto:
    """A model with these nodes, and the old or new weights that they use.

    `ends` are its inputs and outputs, if those differ from the old ones.
    """
    old = model.graph
    graph = onnx.helper.make_graph(
        list(new_nodes), old.name, *(signature or (old.input, old.output))
    )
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


def weight_bytes(model: ModelProto) -> int:
    """At most; protobuf cannot even measure a message that is too large."""
    return sum(4 * math.prod(tensor.dims) for tensor in model.graph.initializer)
