"""Gives a graph's inputs fixed shapes."""

from collections.abc import Mapping, Sequence

import onnx
from onnx import ModelProto


def fix_input_shapes(model: ModelProto, shapes: Mapping[str, Sequence[int]]) -> None:
    """Give the inputs these shapes, and forget the other declared ones, which may be stale."""
    for value in model.graph.input:
        kind = value.type.tensor_type.elem_type
        value.type.CopyFrom(onnx.helper.make_tensor_type_proto(kind, shapes[value.name]))
    del model.graph.value_info[:]
    for value in model.graph.output:
        if value.type.HasField("tensor_type"):
            value.type.tensor_type.ClearField("shape")
