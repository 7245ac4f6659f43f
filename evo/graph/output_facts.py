"""Reads from a graph which activation each output ends in, and how it is quantised."""

from collections.abc import Mapping

from onnx import GraphProto, NodeProto, TensorProto, numpy_helper

from evo._util.tensors import OutputFacts

_ACTIVATIONS = {
    "Softmax": "softmax",
    "QLinearSoftmax": "softmax",
    "LogSoftmax": "log-softmax",
    "Sigmoid": "sigmoid",
    "HardSigmoid": "sigmoid",
    "QLinearSigmoid": "sigmoid",
}
# These give their first input's values, rearranged or in another type.
_MOVES = {
    "Cast", "Dropout", "Flatten", "Gather", "Identity", "Reshape", "Slice", "Split", "Squeeze",
    "Transpose", "Unsqueeze",
}  # fmt: skip
# Probabilities in the first input are still probabilities after these.
_KEEPS_FIRST = _MOVES | {
    "AveragePool", "Clip", "DequantizeLinear", "GlobalAveragePool", "GlobalMaxPool",
    "QuantizeLinear", "ReduceMax", "ReduceMean", "Resize", "Upsample",
}  # fmt: skip
# An ensemble joins or averages its members' probabilities with these.
_COMBINES = {"Add", "Concat", "Div", "Max", "Mean", "Mul", "Sum"}
# Control flow hides its arithmetic, and the others end a softmax that was written out by hand.
_MAY_NORMALISE = {"Exp", "If", "Loop", "LpNormalization", "Reciprocal", "Scan", "Where"}
# A node of any other domain is a model's own function, or a whole classifier from scikit-learn.
_KNOWN_DOMAINS = {"", "ai.onnx", "com.microsoft"}

Producers = Mapping[str, NodeProto]


def describe_outputs(graph: GraphProto) -> dict[str, OutputFacts]:
    """Return the facts about each of a graph's outputs, by name."""
    constants = {weight.name: weight for weight in graph.initializer}
    producers = {}
    for node in graph.node:
        if node.op_type != "Constant":
            producers.update(dict.fromkeys(node.output, node))
        elif node.output and node.attribute:
            constants[node.output[0]] = node.attribute[0].t
    facts = {}
    for output in graph.output:
        ends = _find_last_nodes(output.name, producers, constants)
        activations = {_activation_of(node, producers) if node else None for node in ends}
        activation = activations.pop() if len(activations) == 1 else None
        scale, zero_point = _find_quantisation(output.name, producers, constants)
        is_opaque = activation is None and any(_is_opaque(node) for node in ends if node)
        facts[output.name] = OutputFacts(activation, scale, zero_point, is_opaque)
    return facts


def _find_last_nodes(
    output: str, producers: Producers, constants: Mapping[str, TensorProto]
) -> list[NodeProto | None]:
    """Return the node that makes the values on each path back from an output; None for an input."""
    found: list[NodeProto | None] = []
    pending, seen = [output], set(constants)
    while pending:
        name = pending.pop()
        if name in seen:
            continue
        seen.add(name)
        node = producers.get(name)
        if node is None or _activation_of(node, producers):
            found.append(node)
        elif node.op_type in _KEEPS_FIRST:
            pending += node.input[:1]
        elif node.op_type in _COMBINES:
            pending += node.input
        else:
            found.append(node)
    return found


def _is_opaque(node: NodeProto) -> bool:
    """Return whether a node may make probabilities without being a known activation."""
    return node.op_type in _MAY_NORMALISE or node.domain not in _KNOWN_DOMAINS


def _activation_of(node: NodeProto, producers: Producers) -> str | None:
    """Return the activation that a node computes, alone or as the last of its usual parts."""
    sources = [producers[name].op_type if name in producers else None for name in node.input]
    match node.op_type, sources:
        case ("Exp", ["LogSoftmax"]) | ("Div", [_, "ReduceSum"]):
            return "softmax"
        case "Log", ["Softmax"]:
            return "log-softmax"
    return _ACTIVATIONS.get(node.op_type)


def _find_quantisation(
    output: str, producers: Producers, constants: Mapping[str, TensorProto]
) -> tuple[float | None, int]:
    """Return the one scale and zero point of a quantised output, or None and 0."""
    node, seen = producers.get(output), set()
    while node and node.op_type in _MOVES and node.input and node.input[0] not in seen:
        seen.add(node.input[0])
        node = producers.get(node.input[0])
    if node is None or node.op_type not in ("QuantizeLinear", "QLinearSoftmax", "QLinearSigmoid"):
        return None, 0
    names = node.input[1:3] if node.op_type == "QuantizeLinear" else node.input[3:5]
    numbers = [_read_scalar(constants.get(name)) if name else 0 for name in names]
    if not numbers or None in numbers:
        return None, 0
    scale, zero_point, *_ = *numbers, 0
    return scale, int(zero_point or 0)


def _read_scalar(tensor: TensorProto | None) -> float | None:
    """Return a constant's only value, or None if it has several, lies elsewhere or is damaged."""
    if tensor is None or tensor.data_location == TensorProto.EXTERNAL:
        return None
    try:
        return float(numpy_helper.to_array(tensor).item())
    except (ValueError, TypeError, KeyError):
        return None
