"""Counting the work in each layer of a graph, from shapes alone."""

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

_PLAIN_NAMES = {
    "QLinearConv": "Conv",
    "ConvInteger": "Conv",
    "QLinearMatMul": "MatMul",
    "MatMulInteger": "MatMul",
}
_THIN = 16  # input channels; fewer leave vector units part empty
WIDE = 64  # channels in and out, from which Winograd's method speeds up a 3x3 convolution
SMALL = 64  # elements; no shape, axis list or scale has more


@dataclass(frozen=True)
class Layer:
    name: str
    op: str
    variant: str  # one of VARIANTS, or else `op`
    inputs: tuple[Shape | None, ...]
    shape: Shape | None  # of its first output; None where that depends on the data
    macs: int
    elements: int  # read and written, weights included
    node: int  # its place in the graph
    counted: bool  # whether all its work is in `macs`


class Count(NamedTuple):
    layers: list[Layer]
    shapes: dict[str, Shape | None]  # of every tensor
    shape_errors: list[str]  # why a layer refuses the shapes that it is given
    element_types: dict[str, int]  # of every tensor, as ONNX numbers them


class LayerCounter:
    """Keeps a graph's structure without its weights, to count it at any input size."""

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
            if math.prod(tensor.dims) <= SMALL
        }

    def count(self, shapes: Mapping[str, Shape]) -> Count:
        """The layers that depend on the input's values, in order.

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
                    plain_name(node),
                    _variant(node, _weights(node, inputs)),
                    tuple(inputs),
                    outputs[0],
                    _macs(node, inputs, outputs[0]),
                    _elements(node, inputs, outputs),
                    index,
                    outputs[0] is not None and not _opaque(node),
                )
            )
        found = {name: _shape(kind) for name, kind in types.items()}
        element_types = {name: kind.tensor_type.elem_type for name, kind in types.items()}
        return Count(layers, found, shape_errors, element_types)

    def _infer(
        self, node: NodeProto, types: dict[str, TypeProto], constants: dict[str, TensorProto]
    ) -> dict[str, TypeProto]:
        return onnx.shape_inference.infer_node_outputs(
            onnx.defs.get_schema(node.op_type, self._opset, node.domain),
            node,
            {name: types[name] for name in node.input if name},
            {name: constants[name] for name in node.input if name in constants},
            opset_imports=[helper.make_opsetid("", self._opset)],
        )

    def _evaluate(
        self, node: NodeProto, types: dict[str, TypeProto], constants: dict[str, TensorProto]
    ) -> dict[str, TensorProto]:
        shape = _shape(types.get(node.output[0]))
        if shape is not None and math.prod(shape) > SMALL:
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


def plain_name(node: NodeProto) -> str:
    return _PLAIN_NAMES.get(node.op_type, node.op_type)


def _weights(node: NodeProto, inputs: Sequence[Shape | None]) -> Shape | None:
    place = 3 if node.op_type.startswith("QLinear") else 1
    return inputs[place] if place < len(inputs) else None


def _variant(node: NodeProto, weights: Shape | None) -> str:
    op, settings = plain_name(node), {each.name: each for each in node.attribute}
    kernel = weights[2:] if weights and op.startswith("Conv") else ()
    kernel = tuple(settings["kernel_shape"].ints) if "kernel_shape" in settings else kernel
    if len(kernel) == 3 and f"{op}3D" in VARIANTS:
        return f"{op}3D"
    if op != "Conv" or not weights:
        return op
    if weights[1] == 1 and "group" in settings and settings["group"].i > 1:
        return "ConvDepthwise"
    steps = {
        n for name in ("strides", "dilations") if name in settings for n in settings[name].ints
    }
    whole = "group" not in settings or settings["group"].i == 1
    if kernel == (3, 3) and steps <= {1} and whole and min(weights[:2]) >= WIDE:
        return "ConvWide"
    return "Conv1x1" if set(kernel) == {1} else "ConvThin" if weights[1] < _THIN else op


def _opaque(node: NodeProto) -> bool:
    return any(each.HasField("g") for each in node.attribute) or "..." in _equation(node)


def _equation(node: NodeProto) -> str:
    return next((x.s.decode().replace(" ", "") for x in node.attribute if x.name == "equation"), "")


def _elements(
    node: NodeProto, inputs: Sequence[Shape | None], outputs: Sequence[Shape | None]
) -> int:
    if node.op_type in VIEWS:
        return 0
    read = outputs if node.op_type in MOVES else inputs  # a slice reads only what it keeps
    return sum(math.prod(shape) for shape in (*read, *outputs) if shape is not None)


def _shape(kind: TypeProto | None) -> Shape | None:
    if kind is None or not kind.tensor_type.HasField("shape"):
        return None
    dims = kind.tensor_type.shape.dim
    known = all(dim.HasField("dim_value") for dim in dims)
    return tuple(dim.dim_value for dim in dims) if known else None


def _macs(node: NodeProto, inputs: Sequence[Shape | None], output: Shape | None) -> int:
    """Convolutions and matrix products count their MACs; other layers, one an output element."""
    op = plain_name(node)
    if output is None or op in MOVES:
        return 0
    if op == "Einsum" and not _opaque(node):
        terms = _equation(node).partition("->")[0].split(",")
        sizes = (
            zip(term, shape or (), strict=False) for term, shape in zip(terms, inputs, strict=False)
        )
        return math.prod({index: size for each in sizes for index, size in each}.values())
    if op in ("GRU", "LSTM", "RNN"):  # each step of each sequence meets every weight
        steps, *matrices = (shape or (0,) for shape in inputs[:3])
        return math.prod(steps[:2]) * sum(map(math.prod, matrices))
    if op not in ("Conv", "ConvTranspose", "MatMul", "Gemm"):
        return math.prod(output)
    data, weights = inputs[0], _weights(node, inputs)
    if data is None or weights is None:
        return 0
    if op == "Conv":
        return math.prod(output) * math.prod(weights[1:])
    if op == "ConvTranspose":
        return math.prod(data) * math.prod(weights[1:])
    return math.prod(output) * data[-1] if op == "MatMul" else math.prod(data) * output[-1]
