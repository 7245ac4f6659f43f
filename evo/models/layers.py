"""Counting the work in each layer of a graph, from shapes alone."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import ModelProto, NodeProto, TensorProto, TypeProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from evo.models.clean import opset_of

Shape = tuple[int, ...]

MOVES = frozenset(
    """Cast Concat Constant ConstantOfShape DepthToSpace Dropout Expand Flatten Gather Identity Pad
    Reshape Shape Size Slice SpaceToDepth Split Squeeze Tile Transpose Unsqueeze QuantizeLinear
    DequantizeLinear""".split()  # noqa: SIM905
)
"""Operators that compute nothing: they only move, select or re-encode values."""

_PLAIN_NAMES = {
    "QLinearConv": "Conv",
    "ConvInteger": "Conv",
    "QLinearMatMul": "MatMul",
    "MatMulInteger": "MatMul",
}
_SMALL = 64  # elements; no shape, axis list or scale has more


@dataclass(frozen=True)
class Layer:
    name: str
    op: str
    shape: Shape | None  # of its first output; None where that depends on the data
    macs: int


class LayerCounter:
    """Keeps a graph's structure without its weights, to count it at any input size."""

    def __init__(self, model: ModelProto) -> None:
        self._opset = opset_of(model)
        self._nodes = [NodeProto.FromString(node.SerializeToString()) for node in model.graph.node]
        self._inputs = {value.name: value.type.tensor_type.elem_type for value in model.graph.input}
        self._weights = {
            tensor.name: helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
            for tensor in model.graph.initializer
        }
        self._constants = {
            tensor.name: TensorProto.FromString(tensor.SerializeToString())
            for tensor in model.graph.initializer
            if math.prod(tensor.dims) <= _SMALL
        }

    def count(self, shapes: Mapping[str, Shape]) -> list[Layer]:
        """The layers that depend on the input's values, in order.

        Exported graphs often compute their shapes, which defeats onnx's whole-graph inference. So
        walk node by node, and evaluate the small tensors on the way.
        """
        types = self._weights | {
            name: helper.make_tensor_type_proto(kind, shapes[name])
            for name, kind in self._inputs.items()
        }
        constants = dict(self._constants)
        varying = set(self._inputs)
        layers = []
        for node in self._nodes:
            types |= self._infer(node, types, constants)
            if node.op_type == "Shape" or varying.isdisjoint(node.input):
                constants |= self._evaluate(node, types, constants)
                continue
            varying.update(node.output)
            output = _shape(types.get(node.output[0]))
            macs = _macs(node, [_shape(types.get(name)) for name in node.input], output)
            op = _PLAIN_NAMES.get(node.op_type, node.op_type)
            layers.append(Layer(node.name or node.output[0], op, output, macs))
        return layers

    def _infer(
        self, node: NodeProto, types: dict[str, TypeProto], constants: dict[str, TensorProto]
    ) -> dict[str, TypeProto]:
        with contextlib.suppress(Exception):  # an unknown operator or input: so is the shape
            return onnx.shape_inference.infer_node_outputs(
                onnx.defs.get_schema(node.op_type, self._opset, node.domain),
                node,
                {name: types[name] for name in node.input if name},
                {name: constants[name] for name in node.input if name in constants},
                opset_imports=[helper.make_opsetid("", self._opset)],
            )
        return {}

    def _evaluate(
        self, node: NodeProto, types: dict[str, TypeProto], constants: dict[str, TensorProto]
    ) -> dict[str, TensorProto]:
        shape = _shape(types.get(node.output[0]))
        if shape is not None and math.prod(shape) > _SMALL:
            return {}
        with contextlib.suppress(Exception):  # an input that is large or unknown
            if node.op_type == "Shape":
                whole = _shape(types[node.input[0]])
                feed = {} if whole is None else {node.input[0]: np.broadcast_to(0, whole)}
            else:
                feed = {name: numpy_helper.to_array(constants[name]) for name in node.input if name}
            # Given a bare node, the evaluator would ignore the opset.
            outputs = [helper.make_empty_tensor_value_info(name) for name in node.output]
            graph = helper.make_graph([node], "node", [], outputs)
            values = ReferenceEvaluator(graph, opsets={"": self._opset}).run(None, feed)
            found = {
                name: numpy_helper.from_array(np.asarray(value), name)
                for name, value in zip(node.output, values, strict=True)
            }
            for name, tensor in found.items():
                types[name] = helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
            return found
        return {}


def _shape(kind: TypeProto | None) -> Shape | None:
    if kind is None or not kind.tensor_type.HasField("shape"):
        return None
    dims = kind.tensor_type.shape.dim
    known = all(dim.HasField("dim_value") for dim in dims)
    return tuple(dim.dim_value for dim in dims) if known else None


def _macs(node: NodeProto, inputs: Sequence[Shape | None], output: Shape | None) -> int:
    """Convolutions and matrix products count their MACs; other layers, one an output element."""
    op = _PLAIN_NAMES.get(node.op_type, node.op_type)
    if output is None or op in MOVES:
        return 0
    if op not in ("Conv", "ConvTranspose", "MatMul", "Gemm"):
        return math.prod(output)
    data, weights = inputs[0], inputs[3 if node.op_type.startswith("QLinear") else 1]
    if data is None or weights is None:
        return 0
    if op == "Conv":
        return math.prod(output) * math.prod(weights[1:])
    if op == "ConvTranspose":
        return math.prod(data) * math.prod(weights[1:])
    return math.prod(output) * data[-1] if op == "MatMul" else math.prod(data) * output[1]
