"""Makes a float16 graph compute in FP32."""

import numpy as np
from onnx import GraphProto, ModelProto, TensorProto, helper, numpy_helper

from evo.graph import graphs
from evo.graph.passes.fp16_emulation import computes_in_fp16

_HALF, _FLOAT = TensorProto.FLOAT16, TensorProto.FLOAT


def has_fp16_operators(model: ModelProto) -> bool:
    """Whether a graph computes in float16. That is quick to tell if it never names the type."""
    kinds = {value.type.tensor_type.elem_type for value in model.graph.input}
    kinds.update(tensor.data_type for tensor in model.graph.initializer)
    kinds.update(x.i for node in model.graph.node for x in node.attribute if x.name == "to")
    return _HALF in kinds and computes_in_fp16(model)


def widen(model: ModelProto) -> None:
    """Turn all that is float16 into float32. Casts let the inputs and outputs keep their types."""
    graph = model.graph
    inputs, outputs = (
        [value.name for value in values if value.type.tensor_type.elem_type == _HALF]
        for values in (graph.input, graph.output)
    )
    wide = {name: f"{name}/fp32" for name in (*inputs, *outputs)}
    for part in graphs.subgraphs(graph):
        _widen_values(part, wide)
        for value in () if part is graph else (*part.input, *part.output):
            value.name = wide.get(value.name, value.name)
            if value.type.tensor_type.elem_type == _HALF:
                value.type.tensor_type.elem_type = _FLOAT
    first = [helper.make_node("Cast", [name], [wide[name]], to=_FLOAT) for name in inputs]
    made = [name for name in outputs if name not in inputs]
    last = [helper.make_node("Cast", [wide[name]], [name], to=_HALF) for name in made]
    graphs.replace_nodes(graph, [*first, *graph.node, *last])


def _widen_values(graph: GraphProto, new_names: dict[str, str]) -> None:
    """Widen one graph's weights and attributes, and rename its tensors."""
    del graph.value_info[:]
    for node in graph.node:
        for names in node.input, node.output:
            names[:] = [new_names.get(name, name) for name in names]
    for tensor in graph.initializer:
        tensor.name = new_names.get(tensor.name, tensor.name)
    attributes = [attribute for node in graph.node for attribute in node.attribute]
    for tensor in *graph.initializer, *(x.t for x in attributes if x.HasField("t")):
        if tensor.data_type == _HALF:
            values = numpy_helper.to_array(tensor).astype(np.float32)
            tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    for attribute in attributes:
        if attribute.name in ("to", "dtype", "output_dtype") and attribute.i == _HALF:
            attribute.i = _FLOAT
