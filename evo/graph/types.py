"""Infers the type and shape of a graph's inner tensors."""

import math
import re
from collections.abc import Collection

import onnx
import onnxruntime as ort
from onnx import ModelProto, TensorProto, ValueInfoProto, helper
from onnxruntime.capi import onnxruntime_inference_collection as original

from evo.errors import ModelError
from evo.graph import graphs
from evo.graph.layers import SMALL_ELEMENTS
from evo.graph.runtime_shapes import for_shape_inference


def infer_types(model: ModelProto, names: Collection[str]) -> dict[str, ValueInfoProto]:
    """Return tensors' types by name. Raises ModelError if one of `names` has none."""
    types = _infer_with_onnx(model)
    if missing := sorted({*names} - types.keys()):
        types |= _infer_with_onnxruntime(model, missing)
    if missing := sorted({*names} - types.keys()):
        raise ModelError(f"The model cannot be cut at {missing[0]!r}, whose type is unknown.")
    return types


def _infer_with_onnx(model: ModelProto) -> dict[str, ValueInfoProto]:
    """Run onnx's shape inference on a copy of the graph without its large weights."""
    graph = model.graph
    nodes = list(map(for_shape_inference, graph.node))
    outline = helper.make_graph(nodes, "outline", graph.input, graph.output)
    for tensor in graph.initializer:
        if math.prod(tensor.dims) <= SMALL_ELEMENTS:
            outline.initializer.append(tensor)
        else:
            outline.input.append(
                helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
            )
    versions = {"opset_imports": model.opset_import, "ir_version": model.ir_version}
    whole = helper.make_model(outline, functions=model.functions, **versions)
    inferred = onnx.shape_inference.infer_shapes(whole, data_prop=True).graph
    values = (*inferred.value_info, *outline.input, *graph.output)
    return {value.name: value for value in values if value.type.WhichOneof("value")}


def _infer_with_onnxruntime(model: ModelProto, names: list[str]) -> dict[str, ValueInfoProto]:
    """Ask a session for the types. That is slower, but covers onnxruntime's own operators."""
    signature = model.graph.input, [*map(helper.make_empty_tensor_value_info, names)]
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        nodes = map(for_shape_inference, model.graph.node)
        exposed = graphs.rebuild(model, nodes, (), signature).SerializeToString()
        outputs = original.InferenceSession(
            exposed, options, ["CPUExecutionProvider"]
        ).get_outputs()
    except Exception as error:  # onnxruntime's errors derive from Exception alone
        raise ModelError(f"onnxruntime cannot load the model: {error}") from None
    types = {}
    for output in outputs:
        if match := re.fullmatch(r"tensor\((\w+)\)", output.type):
            element_type = TensorProto.DataType.Value(match[1].upper())
            shape = output.shape or None
            types[output.name] = helper.make_tensor_value_info(output.name, element_type, shape)
    return types
