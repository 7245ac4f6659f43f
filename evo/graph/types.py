"""The type and shape of a graph's inner tensors."""

import math
import re
from collections.abc import Collection

import onnx
import onnxruntime as ort
from onnx import ModelProto, TensorProto, ValueInfoProto, helper

from evo.errors import ModelError
from evo.graph import graphs
from evo.graph.layers import SMALL


def types_of(model: ModelProto, names: Collection[str]) -> dict[str, ValueInfoProto]:
    types = _by_onnx(model)
    if missing := sorted({*names} - types.keys()):
        types |= _by_onnxruntime(model, missing)
    if missing := sorted({*names} - types.keys()):
        raise ModelError(f"The model cannot be cut at {missing[0]!r}, whose type is unknown.")
    return types


def _by_onnx(model: ModelProto) -> dict[str, ValueInfoProto]:
    graph = model.graph
    outline = helper.make_graph(graph.node, "outline", graph.input, graph.output)
    for tensor in graph.initializer:
        if math.prod(tensor.dims) <= SMALL:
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


def _by_onnxruntime(model: ModelProto, names: list[str]) -> dict[str, ValueInfoProto]:
    """Slower, but it also knows its own operators."""
    ends = model.graph.input, [*map(helper.make_empty_tensor_value_info, names)]
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        exposed = graphs.rebuild(model, model.graph.node, (), ends).SerializeToString()
        outputs = ort.InferenceSession(exposed, options, ["CPUExecutionProvider"]).get_outputs()
    except Exception as error:  # onnxruntime's errors derive from Exception alone
        raise ModelError(f"onnxruntime cannot load the model: {error}") from None
    return {
        each.name: helper.make_tensor_value_info(
            each.name, TensorProto.DataType.Value(kind[1].upper()), each.shape or None
        )
        for each in outputs
        if (kind := re.fullmatch(r"tensor\((\w+)\)", each.type))
    }
