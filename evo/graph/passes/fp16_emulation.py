"""Emulates FP16 arithmetic in a float32 graph, for hosts that do not compute in FP16."""

from collections.abc import Collection

import numpy as np
import onnx
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from evo.graph import graphs
from evo.graph.layers import MOVES
from evo.graph.metadata import FORMAT_KEY

_EXACT = (MOVES - {"Cast", "DequantizeLinear"}) | {"MaxPool", "Relu", "Abs", "Neg", "Max", "Min"}
"""Operators whose outputs are FP16 values whenever their inputs are."""

_SHAPE_OPS = ("Shape", "Size")

_FIRST_CONTROL_INPUT = {"Resize": 1, "Upsample": 1, "Range": 0, "NonMaxSuppression": 2, "Clip": 1}
"""The index from which an operator's inputs control it and are not data. No device rounds those."""


def round_weights(model: ModelProto, overflow: bool) -> list[str]:
    """Round the weights to FP16 values, and return the names of those too large for it.

    With `overflow` those become infinite, as on an FP16 device. Without, they stay as they are,
    and so do those that are too small, such as the epsilon that guards a division.
    """
    controls = control_tensors(model.graph)
    too_large = []
    for graph in graphs.subgraphs(model.graph):
        for tensor in graph.initializer:
            if tensor.data_type != TensorProto.FLOAT or tensor.name in controls:
                continue
            exact = numpy_helper.to_array(tensor)
            with np.errstate(over="ignore"):
                rounded = exact.astype(np.float16)
            if (np.isinf(rounded) & np.isfinite(exact)).any():
                too_large.append(tensor.name)
            vanishes = np.abs(exact).max(initial=0) < np.finfo(np.float16).smallest_normal
            if not overflow and (vanishes or tensor.name in too_large):
                continue
            tensor.CopyFrom(numpy_helper.from_array(rounded.astype(np.float32), tensor.name))
    return too_large


def round_activations(model: ModelProto, spared: Collection[str] = ()) -> None:
    """Round the inputs and each operator's results to FP16, except for `spared` operators."""
    graph = model.graph
    floats = tensors_of_type(model, TensorProto.FLOAT) - control_tensors(graph)
    inputs = floats & {value.name for value in graph.input}
    for node in graphs.nodes(graph):
        node.input[:] = [f"{name}/rounded" if name in inputs else name for name in node.input]
    nodes = [cast for name in sorted(inputs) for cast in _round_trip(name, f"{name}/rounded")]
    for node in graph.node:
        nodes.append(node)
        for index, name in enumerate(node.output):
            if name in floats and node.op_type not in _EXACT and node.op_type not in spared:
                node.output[index] = f"{name}/exact"
                nodes += _round_trip(f"{name}/exact", name)
    graphs.replace_nodes(graph, nodes)


def computes_in_fp16(model: ModelProto) -> bool:
    """Whether the file itself chooses which of its operators are FP16."""
    if any((entry.key, entry.value) == (FORMAT_KEY, "FP16") for entry in model.metadata_props):
        return True
    fp16_tensors = _fp16_tensors(model)
    return any(
        node.op_type != "Cast" and fp16_tensors.intersection(node.input)
        for node in model.graph.node
    )


def make_rounding_explicit(model: ModelProto) -> None:
    """Make each FP16 operator round its result, which onnxruntime's CPU would not do."""
    fp16_tensors, nodes = _fp16_tensors(model), []
    for node in model.graph.node:
        fp16_outputs = []
        if node.op_type not in MOVES and not graphs.bodies(node):
            for index, name in enumerate(node.input):
                if name in fp16_tensors:
                    node.input[index] = wide = f"{name}/for/{node.output[0]}/{index}"
                    nodes.append(helper.make_node("Cast", [name], [wide], to=TensorProto.FLOAT))
                    fp16_outputs = [
                        n for n, output in enumerate(node.output) if output in fp16_tensors
                    ]
        nodes.append(node)
        for index in fp16_outputs:
            name = node.output[index]
            node.output[index] = exact = f"{name}/exact"
            nodes.append(helper.make_node("Cast", [exact], [name], to=TensorProto.FLOAT16))
    graphs.replace_nodes(model.graph, nodes)


def _fp16_tensors(model: ModelProto) -> set[str]:
    kind = TensorProto.FLOAT16
    weights = {tensor.name for tensor in model.graph.initializer if tensor.data_type == kind}
    return weights | tensors_of_type(model, kind)


def tensors_of_type(model: ModelProto, kind: int) -> set[str]:
    """Find the main graph's inputs and activations that have this element type."""
    outline = helper.make_model(
        helper.make_graph(model.graph.node, "outline", model.graph.input, model.graph.output),
        opset_imports=model.opset_import,
        ir_version=model.ir_version,
    )
    outline.graph.input.extend(
        helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
        for tensor in model.graph.initializer
    )
    inferred = onnx.shape_inference.infer_shapes(outline).graph
    values = (*model.graph.input, *model.graph.value_info, *inferred.value_info, *inferred.output)
    # Folding leaves notes on tensors that no longer exist.
    real = {value.name for value in model.graph.input}.union(*(n.output for n in model.graph.node))
    return real & {value.name for value in values if value.type.tensor_type.elem_type == kind}


def control_tensors(graph: GraphProto) -> set[str]:
    """Find the tensors that control operators, and the shape arithmetic that leads to them."""
    controls = {
        name
        for node in graphs.nodes(graph)
        for name in node.input[_FIRST_CONTROL_INPUT.get(node.op_type, len(node.input)) :]
    }
    data = {value.name for value in graph.input}
    for node in graph.node:
        reads_data = node.op_type not in _SHAPE_OPS and data.intersection(node.input)
        if reads_data or graphs.bodies(node):
            data.update(node.output)
        elif node.op_type != "DequantizeLinear":
            controls.update(node.output, node.input if node.op_type not in _SHAPE_OPS else ())
    return controls


def _round_trip(source: str, target: str) -> list[NodeProto]:
    """Make the two Casts that round a float32 tensor to FP16 values."""
    return [
        helper.make_node("Cast", [source], [f"{source}/fp16"], to=TensorProto.FLOAT16),
        helper.make_node("Cast", [f"{source}/fp16"], [target], to=TensorProto.FLOAT),
    ]
