"""Rewrites a float graph's dense layers for bfloat16, in plain ONNX that any runtime loads."""

from collections.abc import Collection

import ml_dtypes
import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from evo.graph import graphs


def convertible_nodes(model: ModelProto) -> list[str]:
    """List the nodes that can compute in bfloat16: those with float weights, unless depthwise."""
    weights = {
        tensor.name: tensor
        for tensor in model.graph.initializer
        if tensor.data_type == TensorProto.FLOAT
    }
    return [
        node.name
        for node in model.graph.node
        if node.op_type in ("Conv", "ConvTranspose", "Gemm", "MatMul") and node.input[1] in weights
        if graphs.attributes(node).get("group", 1) == 1 or weights[node.input[1]].dims[1] > 1
    ]


def round_weights(model: ModelProto, layers: Collection[str], kept: Collection[str]) -> ModelProto:
    """Store some layers' weights in bfloat16, each behind a Cast.

    A layer may compute in bfloat16 if that holds all its weights exactly. The `kept` layers must
    not, so where their weights happen to be exact, the largest is changed in its last bit.
    """
    kept = {*kept}.intersection(convertible_nodes(model))
    weights = {tensor.name: tensor for tensor in model.graph.initializer}
    nodes, constants = list[NodeProto](), dict[str, TensorProto]()
    for node in map(graphs.copy, model.graph.node):
        if node.name in layers:
            source, node.input[1] = node.input[1], f"{node.input[1]}/rounded"
            stored = f"{source}/bf16"
            if stored not in constants:
                values = numpy_helper.to_array(weights[source]).astype(ml_dtypes.bfloat16)
                constants[stored] = numpy_helper.from_array(values, stored)
                nodes.append(_cast(stored, node.input[1], TensorProto.FLOAT))
        elif node.name in kept:
            bits = numpy_helper.to_array(weights[node.input[1]]).view(np.uint32).copy()
            if not (bits & 0xFFFF).any():
                bits.flat[(bits << 1).argmax()] |= 1
                node.input[1] += "/fp32"
                constants[node.input[1]] = numpy_helper.from_array(bits.view("f"), node.input[1])
        nodes.append(node)
    return graphs.rebuild(model, nodes, constants.values())


def emulate(model: ModelProto, layers: Collection[str]) -> ModelProto:
    """Round these layers' inputs and weights as bfloat16 does, using float32 operators."""
    weights = {tensor.name: tensor for tensor in model.graph.initializer}
    nodes, splitter = list[NodeProto](), "bf16/splitter"
    constants = [helper.make_tensor(splitter, TensorProto.FLOAT, [], [2.0**16 + 1])]
    for node in map(graphs.copy, model.graph.node):
        if node.name in layers:
            x, name = node.input[0], f"{node.output[0]}/bf16"
            values = numpy_helper.to_array(weights[node.input[1]]).astype(ml_dtypes.bfloat16)
            constants.append(numpy_helper.from_array(values.astype("f"), f"{name}/weights"))
            # Veltkamp's splitting: this leaves the nearest number with 8 significant bits.
            nodes += [
                helper.make_node("Mul", [x, splitter], [f"{name}/large"]),
                helper.make_node("Sub", [f"{name}/large", x], [f"{name}/rest"]),
                helper.make_node("Sub", [f"{name}/large", f"{name}/rest"], [name]),
            ]
            node.input[:2] = name, f"{name}/weights"
        nodes.append(node)
    return graphs.rebuild(model, nodes, constants)


def _cast(source: str, result: str, to: int) -> NodeProto:
    return helper.make_node("Cast", [source], [result], result, to=to)
