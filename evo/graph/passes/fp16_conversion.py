"""Rewrites a float32 graph to compute in float16, with the same inputs and outputs."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np
import onnx
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from evo.graph import graphs
from evo.graph.passes import clean, fp16_emulation

SUFFIX = "/fp16"
"""Added to a tensor's name to name its FP16 version."""

_FP16 = np.finfo(np.float16)
_HEADROOM = 2  # frames to come may go beyond the samples


def unsafe_nodes(model: ModelProto, peaks: Mapping[str, float]) -> dict[str, str]:
    """Find the nodes that write or read a tensor that FP16 cannot hold, each with the reason.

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
                if peak < 1:
                    tiny.add(tensor.name)
    for node in model.graph.node:
        # An epsilon has to survive until the division or logarithm that it guards.
        if node.op_type in ("Add", "Max", "Clip") and tiny.intersection(node.input):
            reasons[node.output[0]] = f"{node.output[0]} may be too small"
    controls = fp16_emulation.control_tensors(model.graph)
    return {
        node.name: reasons[name]
        for node in model.graph.node
        for name in (*node.output, *node.input)
        if name in reasons and name not in controls
    }


def convertible_nodes(model: ModelProto) -> dict[str, list[int]]:
    """Find the nodes that can compute in FP16, each with the inputs that then change type."""
    floats, opset = _float_tensors(model), clean.opset_of(model)
    controls = fp16_emulation.control_tensors(model.graph)
    found = {}
    for node in model.graph.node:
        if node.domain or not onnx.defs.has(node.op_type) or controls.intersection(node.output):
            continue
        if node.op_type == "Cast" or graphs.bodies(node):
            continue
        schema = onnx.defs.get_schema(node.op_type, opset)
        result_type = schema.outputs[0].type_str
        input_types = {
            index: _type_variable(schema.inputs, index)
            for index, name in enumerate(node.input)
            if name in floats
        }
        first_type = next(iter(input_types.values()), None)
        if first_type != result_type or "tensor(float16)" not in schema.outputs[0].types:
            continue
        outputs_change_together = all(
            (name in floats) == (_type_variable(schema.outputs, index) == result_type)
            for index, name in enumerate(node.output)
            if name
        )
        if outputs_change_together:
            # Inputs of another type, such as Resize's scales, stay as they are. This goes by the
            # schema, since type inference may have missed an input.
            found[node.name] = [
                index
                for index, name in enumerate(node.input)
                if name and _type_variable(schema.inputs, index) == result_type
            ]
    return found


def _type_variable(parameters: Sequence[onnx.defs.OpSchema.FormalParameter], index: int) -> str:
    """Return the type variable, such as T, of an input or output. The last one may be variadic."""
    return parameters[min(index, len(parameters) - 1)].type_str


def convert(model: ModelProto, converted: Collection[str]) -> ModelProto:
    """Build the model with these nodes in FP16, and a Cast wherever the two precisions meet."""
    inputs_of, floats = convertible_nodes(model), _float_tensors(model)
    weights = {tensor.name: tensor for tensor in model.graph.initializer}
    nodes: list[NodeProto] = []
    constants: list[TensorProto] = []
    in_fp16: set[str] = set()
    only_in_fp16: set[str] = set()

    def as_fp16(name: str) -> str:
        if name not in in_fp16 and name in weights:
            values = numpy_helper.to_array(weights[name]).astype(np.float16)
            constants.append(numpy_helper.from_array(values, name + SUFFIX))
        elif name not in in_fp16:
            nodes.append(helper.make_node("Cast", [name], [name + SUFFIX], to=TensorProto.FLOAT16))
        in_fp16.add(name)
        return name + SUFFIX

    def provide_fp32(names: Collection[str]) -> None:
        for name in sorted(only_in_fp16.intersection(names)):
            nodes.append(helper.make_node("Cast", [name + SUFFIX], [name], to=TensorProto.FLOAT))
            only_in_fp16.remove(name)

    for node in map(graphs.copy, model.graph.node):
        if node.name in converted:
            for index in inputs_of[node.name]:
                node.input[index] = as_fp16(node.input[index])
            results = floats.intersection(node.output)
            in_fp16.update(results)
            only_in_fp16.update(results)
            node.output[:] = [name + SUFFIX if name in results else name for name in node.output]
        inner_nodes = (inner for body in graphs.bodies(node) for inner in graphs.nodes(body))
        provide_fp32([*node.input, *(name for inner in inner_nodes for name in inner.input)])
        nodes.append(node)
    provide_fp32([value.name for value in model.graph.output])
    return graphs.rebuild(model, nodes, constants)


def _float_tensors(model: ModelProto) -> set[str]:
    weights = {
        tensor.name for tensor in model.graph.initializer if tensor.data_type == TensorProto.FLOAT
    }
    return fp16_emulation.tensors_of_type(model, TensorProto.FLOAT) | weights
