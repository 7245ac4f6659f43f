"""Rewriting a float32 graph to compute in float16, with the same inputs and outputs."""

from collections.abc import Collection, Mapping

import numpy as np
import onnx
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from evo.graph import graphs
from evo.graph.passes import clean, fp16_emulation

SUFFIX = "/fp16"
"""A tensor's FP16 version has its name and this."""

_FP16 = np.finfo(np.float16)
_HEADROOM = 2  # frames to come may go beyond the samples


def unsafe_nodes(model: ModelProto, peaks: Mapping[str, float]) -> dict[str, str]:
    """The nodes that make or read a tensor that FP16 cannot hold, each with the reason.

    `peaks` are the largest magnitudes that activations were seen to reach.
    """
    reasons = {
        name: f"{name} reaches {peak:.3g}"
        for name, peak in peaks.items()
        if peak > float(_FP16.max) / _HEADROOM
    }
    tiny = set()
    for tensor in model.graph.initializer:
        if tensor.data_type == TensorProto.FLOAT:
            values = np.abs(numpy_helper.to_array(tensor))
            peak = float(values[np.isfinite(values)].max(initial=0))
            if peak > float(_FP16.max) or 0 < peak < float(_FP16.smallest_normal):
                reasons[tensor.name] = f"its weight {tensor.name} reaches {peak:.3g}"
                tiny.update([tensor.name] * (peak < 1))
    for node in model.graph.node:
        # An epsilon has to survive until the division or logarithm that it guards.
        if node.op_type in ("Add", "Max", "Clip") and tiny.intersection(node.input):
            reasons[node.output[0]] = f"{node.output[0]} may be too small"
    settings = fp16_emulation.control_tensors(model.graph)
    return {
        node.name: reasons[name]
        for node in model.graph.node
        for name in (*node.output, *node.input)
        if name in reasons and name not in settings
    }


def convertible_nodes(model: ModelProto) -> dict[str, list[int]]:
    """The nodes that can compute in FP16, and which of their inputs then change type."""
    floats, opset = _floats(model), clean.opset_of(model)
    settings, found = fp16_emulation.control_tensors(model.graph), {}
    for node in model.graph.node:
        data = [n for n, name in enumerate(node.input) if name in floats]
        if node.domain or not onnx.defs.has(node.op_type) or settings.intersection(node.output):
            continue
        if node.op_type == "Cast" or any(each.HasField("g") for each in node.attribute):
            continue
        schema = onnx.defs.get_schema(node.op_type, opset)
        kinds = [schema.inputs[min(n, len(schema.inputs) - 1)].type_str for n in data]
        kind = schema.outputs[0].type_str
        # All that share the result's type change together. Others, such as Resize's scales, stay.
        if data and kind == kinds[0] and "tensor(float16)" in schema.outputs[0].types:
            results = (
                schema.outputs[min(n, len(schema.outputs) - 1)] for n in range(len(node.output))
            )
            typed = zip(node.output, results, strict=True)
            if all((name in floats) == (each.type_str == kind) for name, each in typed if name):
                found[node.name] = [n for n, each in zip(data, kinds, strict=True) if each == kind]
    return found


def convert(model: ModelProto, converted: Collection[str]) -> ModelProto:
    """The model with these nodes in FP16, and a Cast wherever the two precisions meet."""
    inputs_of, floats = convertible_nodes(model), _floats(model)
    weights = {tensor.name: tensor for tensor in model.graph.initializer}
    nodes: list[NodeProto] = []
    constants: list[TensorProto] = []
    halved: set[str] = set()
    only_halved: set[str] = set()

    def as_fp16(name: str) -> str:
        if name not in halved and name in weights:
            values = numpy_helper.to_array(weights[name]).astype(np.float16)
            constants.append(numpy_helper.from_array(values, name + SUFFIX))
        elif name not in halved:
            nodes.append(helper.make_node("Cast", [name], [name + SUFFIX], to=TensorProto.FLOAT16))
        halved.add(name)
        return name + SUFFIX

    def provide_fp32(names: Collection[str]) -> None:
        for name in sorted(only_halved.intersection(names)):
            nodes.append(helper.make_node("Cast", [name + SUFFIX], [name], to=TensorProto.FLOAT))
            only_halved.remove(name)

    for node in map(graphs.copy, model.graph.node):
        if node.name in converted:
            for index in inputs_of[node.name]:
                node.input[index] = as_fp16(node.input[index])
            halved.update(results := floats.intersection(node.output))
            only_halved.update(results)
            node.output[:] = [name + SUFFIX * (name in results) for name in node.output]
        bodies = (graphs.nodes(each.g) for each in node.attribute)
        provide_fp32([*node.input, *(name for body in bodies for n in body for name in n.input)])
        nodes.append(node)
    provide_fp32([value.name for value in model.graph.output])
    return graphs.rebuild(model, nodes, constants)


def _floats(model: ModelProto) -> set[str]:
    weights = {each.name for each in model.graph.initializer if each.data_type == TensorProto.FLOAT}
    return fp16_emulation.tensors_of_type(model, TensorProto.FLOAT) | weights
