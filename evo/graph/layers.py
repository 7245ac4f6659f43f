"""Counts the work in each layer of a graph, from shapes alone."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx
from onnx import ModelProto, NodeProto, TensorProto, TypeProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from evo._util.text import listing
from evo.graph import graphs
from evo.graph.passes.clean import opset_of
from evo.graph.runtime_shapes import for_shape_inference

Shape = tuple[int, ...]

VIEWS = frozenset(
    """Cast Constant Dropout Flatten Identity Reshape Shape Size Squeeze Unsqueeze QuantizeLinear
    DequantizeLinear""".split()  # noqa: SIM905
)
"""Operators that a device's compiler removes: they only relabel or re-encode a tensor."""

MOVES = VIEWS | frozenset(
    """Concat ConstantOfShape DepthToSpace Expand Gather Pad Slice SpaceToDepth Split Tile
    Transpose""".split()  # noqa: SIM905
)
"""Operators that compute nothing: they at most move or select values."""

VARIANTS = (
    "Conv1x1",
    "ConvDepthwise",
    "ConvThin",
    "ConvWide",
    "Conv3D",
    "ConvTranspose3D",
    "MaxPool3D",
    "AveragePool3D",
)
"""Forms of an operator that a profile may name apart from the rest."""

_FLOAT_OPS = {
    "QLinearConv": "Conv",
    "ConvInteger": "Conv",
    "QLinearMatMul": "MatMul",
    "MatMulInteger": "MatMul",
}
_THIN_CHANNELS = 16  # in; fewer leave vector units part empty
_WIDE_CHANNELS = 64  # in and out, from which Winograd's method speeds up a 3x3 convolution
SMALL_ELEMENTS = 64  # no shape, axis list or scale has more


@dataclass(frozen=True)
class Layer:
    """One node's shapes, multiply-accumulates (MACs) and memory traffic."""

    name: str
    op: str
    variant: str  # one of VARIANTS, or else `op`
    inputs: tuple[Shape | None, ...]
    shape: Shape | None  # of its first output; None where that depends on the data
    macs: int
    elements: int  # read and written, weights included
    node: int  # its index in the graph
    counted: bool  # whether all its work is in `macs`


class Count(NamedTuple):
    """A graph's layers and tensors at one input size."""

    layers: list[Layer]
    shapes: dict[str, Shape | None]  # of every tensor
    shape_errors: list[str]  # why a layer refuses the shapes that it is given
    element_types: dict[str, int]  # of every tensor, as ONNX numbers them


class LayerCounter:
    """Counts a graph's layers at any input size. It keeps the structure but no large weights."""

    def __init__(self, model: ModelProto) -> None:
        self._opset = opset_of(model)
        self._nodes = list(map(graphs.copy, model.graph.node))
        self._inputs = {value.name: graphs.copy(value.type) for value in model.graph.input}
        self._weights = {
            tensor.name: helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
            for tensor in model.graph.initializer
        }
        self._constants = {
            tensor.name: graphs.copy(tensor)
            for tensor in model.graph.initializer
            if math.prod(tensor.dims) <= SMALL_ELEMENTS
        }

    def count(self, shapes: Mapping[str, Shape]) -> Count:
        """Count the layers that depend on the input's values, in order.

        An input that is not in `shapes` has the shape that the graph declares.

        Exported graphs often compute their shapes, which defeats onnx's whole-graph inference. So
        walk node by node, and evaluate the small tensors on the way.
        """
        types = self._weights | {
            name: helper.make_tensor_type_proto(kind.tensor_type.elem_type, shapes[name])
            if name in shapes
            else kind
            for name, kind in self._inputs.items()
        }
        constants = dict(self._constants)
        varying = self._inputs.keys() - self._weights.keys()
        layers, shape_errors = [], []
        for index, node in enumerate(self._nodes):
            try:
                types |= self._infer(node, types, constants)
            except Exception as error:  # an unknown operator or input: so is the shape
                given = [_shape(types.get(name)) for name in node.input if name]
                if isinstance(error, onnx.shape_inference.InferenceError) and None not in given:
                    shape_errors.append(
                        f"{node.name or node.output[0]} gets {listing(given, 'and')}: {error}"
                    )
            if node.op_type == "Shape" or varying.isdisjoint(graphs.input_names(node)):
                constants |= self._evaluate(node, types, constants)
                continue
            varying.update(node.output)
            inputs = [_shape(types.get(name)) for name in node.input]
            outputs = [_shape(types.get(name)) for name in node.output if name]
            layers.append(
                Layer(
                    node.name or node.output[0],
                    _float_op(node),
                    _variant(node, _weight_shape(node, inputs)),
                    tuple(inputs),
                    outputs[0],
                    _count_macs(node, inputs, outputs[0]),
                    _count_elements(node, inputs, outputs),
                    index,
                    outputs[0] is not None and not _is_uncountable(node),
                )
            )
        found = {name: _shape(kind) for name, kind in types.items()}
        element_types = {name: kind.tensor_type.elem_type for name, kind in types.items()}
        return Count(layers, found, shape_errors, element_types)

    def _infer(
        self, node: NodeProto, types: dict[str, TypeProto], constants: dict[str, TensorProto]
    ) -> dict[str, TypeProto]:
        """Infer the types of one node's outputs."""
        return onnx.shape_inference.infer_node_outputs(
            onnx.defs.get_schema(node.op_type, self._opset, node.domain),
            for_shape_inference(node),
            {name: types[name] for name in node.input if name},
            {name: constants[name] for name in node.input if name in constants},
            opset_imports=[helper.make_opsetid("", self._opset)],
        )

    def _evaluate(
        self, node: NodeProto, types: dict[str, TypeProto], constants: dict[str, TensorProto]
    ) -> dict[str, TensorProto]:
        """Compute a node's outputs if they are small and constant, and record their types."""
        shape = _shape(types.get(node.output[0]))
        if shape is not None and math.prod(shape) > SMALL_ELEMENTS:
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


def _float_op(node: NodeProto) -> str:
    """Return a node's operator, or the float equivalent of an integer one."""
    return _FLOAT_OPS.get(node.op_type, node.op_type)


def _weight_shape(node: NodeProto, inputs: Sequence[Shape | None]) -> Shape | None:
    index = 3 if node.op_type.startswith("QLinear") else 1
    return inputs[index] if index < len(inputs) else None


def _variant(node: NodeProto, weights: Shape | None) -> str:
    """Name the form of a node's operator: one of VARIANTS, or else the operator itself."""
    op = _float_op(node)
    attributes = {attribute.name: attribute for attribute in node.attribute}
    kernel = weights[2:] if weights and op.startswith("Conv") else ()
    kernel = tuple(attributes["kernel_shape"].ints) if "kernel_shape" in attributes else kernel
    if len(kernel) == 3 and f"{op}3D" in VARIANTS:
        return f"{op}3D"
    if op != "Conv" or not weights:
        return op
    if weights[1] == 1 and "group" in attributes and attributes["group"].i > 1:
        return "ConvDepthwise"
    steps = {
        n for name in ("strides", "dilations") if name in attributes for n in attributes[name].ints
    }
    is_ungrouped = "group" not in attributes or attributes["group"].i == 1
    if kernel == (3, 3) and steps <= {1} and is_ungrouped and min(weights[:2]) >= _WIDE_CHANNELS:
        return "ConvWide"
    if set(kernel) == {1}:
        return "Conv1x1"
    return "ConvThin" if weights[1] < _THIN_CHANNELS else op


def _is_uncountable(node: NodeProto) -> bool:
    """Whether a node's work cannot be told from its shapes."""
    return bool(graphs.bodies(node)) or "..." in _equation(node)


def _equation(node: NodeProto) -> str:
    """Return an Einsum's equation without spaces, or "" for any other node."""
    return next((x.s.decode().replace(" ", "") for x in node.attribute if x.name == "equation"), "")


def _count_elements(
    node: NodeProto, inputs: Sequence[Shape | None], outputs: Sequence[Shape | None]
) -> int:
    """Count the elements that a node reads and writes."""
    if node.op_type in VIEWS:
        return 0
    read = outputs if node.op_type in MOVES else inputs  # a slice reads only what it keeps
    return sum(math.prod(shape) for shape in (*read, *outputs) if shape is not None)


def _shape(kind: TypeProto | None) -> Shape | None:
    """Return a type's shape, or None unless every dimension is known."""
    if kind is None or not kind.tensor_type.HasField("shape"):
        return None
    dims = kind.tensor_type.shape.dim
    known = all(dim.HasField("dim_value") for dim in dims)
    return tuple(dim.dim_value for dim in dims) if known else None


def _count_macs(node: NodeProto, inputs: Sequence[Shape | None], output: Shape | None) -> int:
    """Count a layer's MACs. All but convolutions and products count one per output element."""
    op = _float_op(node)
    if output is None or op in MOVES:
        return 0
    if op == "Einsum" and not _is_uncountable(node):
        terms = _equation(node).partition("->")[0].split(",")
        sizes = (
            zip(term, shape or (), strict=False) for term, shape in zip(terms, inputs, strict=False)
        )
        return math.prod({index: size for pairs in sizes for index, size in pairs}.values())
    if op == "Attention" and inputs[0] and inputs[1]:  # each query meets each key and each value
        return (math.prod(inputs[0]) + math.prod(output)) * inputs[1][-2]
    if op in ("GRU", "LSTM", "RNN"):  # each step of each sequence meets every weight
        steps, *matrices = (shape or (0,) for shape in inputs[:3])
        return math.prod(steps[:2]) * sum(map(math.prod, matrices))
    if op not in ("Conv", "ConvTranspose", "MatMul", "Gemm"):
        return math.prod(output)
    data, weights = inputs[0], _weight_shape(node, inputs)
    if data is None or weights is None:
        return 0
    if op == "Conv":
        return math.prod(output) * math.prod(weights[1:])
    if op == "ConvTranspose":
        return math.prod(data) * math.prod(weights[1:])
    return math.prod(output) * data[-1] if op == "MatMul" else math.prod(data) * output[-1]
