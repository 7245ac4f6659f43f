"""Finds the tensors that two correct runs of a graph need not agree on."""

from onnx import GraphProto, NodeProto, TensorProto

from evo.graph import graphs

# The smallest change to an input of one of these can change an output by any amount.
_DECIDING = frozenset(
    """ArgMax ArgMin Ceil Equal Floor Greater GreaterOrEqual Hardmax IsInf Less LessOrEqual
    Mod NonMaxSuppression NonZero Round Shrink Sign ThresholdedRelu TopK Unique""".split()  # noqa: SIM905
)
_RANDOM = ("Bernoulli", "Multinomial", "Random")
_FLOATS = TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16, TensorProto.BFLOAT16
_KNOWN_DOMAINS = "", "ai.onnx", "com.microsoft"


def after_decisions(graph: GraphProto) -> set[str]:
    """Return the tensors that depend on chance, or on a decision about the input's values.

    A near tie in a TopK, for example, reorders whole rows of what follows it.
    """
    varying = {value.name for value in graph.input} - graphs.weight_names(graph)
    decided: set[str] = set()
    for node in graph.node:
        inputs = graphs.input_names(node)
        parts = [node, *(inner for body in graphs.bodies(node) for inner in graphs.nodes(body))]
        varies = node.op_type not in ("Shape", "Size") and not varying.isdisjoint(inputs)
        if varies:
            varying.update(node.output)
        is_random = any(part.op_type.startswith(_RANDOM) for part in parts)
        decides = any(_decides(part) or deciding_inputs(part) for part in parts)
        if is_random or not decided.isdisjoint(inputs) or (varies and decides):
            decided.update(filter(None, node.output))
    return decided


def deciding_inputs(node: NodeProto) -> list[str]:
    """Return the inputs whose smallest change can change the node's outputs by any amount."""
    if node.op_type == "GridSample" and graphs.attributes(node).get("mode") == b"nearest":
        return list(node.input[1:])
    return list(node.input) if _decides(node) else []


def _decides(node: NodeProto) -> bool:
    return (
        node.op_type in _DECIDING
        or node.domain not in _KNOWN_DOMAINS
        or (node.op_type == "Cast" and graphs.attributes(node).get("to") not in _FLOATS)
        or (node.op_type == "MaxPool" and len(node.output) > 1)
    )
