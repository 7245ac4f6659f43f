"""Rewrites matrix products for 8 bits without calibration, in plain ONNX that any runtime loads.

Such a layer has 8-bit weights and a float input. A mark in the weights' name allows the compiler to
round that input too, each row in a range of its own. Other runtimes compute the layer in float.
"""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from evo._util.tensors import Array
from evo.graph import graphs
from evo.graph.by_row import LEAST_STEP, MARK, STEPS
from evo.graph.layers import LayerCounter
from evo.graph.passes.clean import opset_of

_PRODUCTS = "Attention", "Einsum", "Gemm", "MatMul"
_TYPICAL_SIDE = 224


def is_marked(node: NodeProto) -> bool:
    """Whether a layer may round each row of its input."""
    return node.op_type in ("Conv", "Gemm", "MatMul") and any(MARK in x for x in node.input[1:2])


def is_mostly_products(model: ModelProto, shapes: Mapping[str, tuple[int, ...]] | None) -> bool:
    """Whether matrix products do more work than convolutions, at these sizes or at typical ones."""
    layers = LayerCounter(model).count(shapes or _typical_shapes(model)).layers
    products = sum(layer.macs for layer in layers if layer.op in _PRODUCTS)
    return products > sum(layer.macs for layer in layers if layer.op.startswith("Conv"))


def _typical_shapes(model: ModelProto) -> dict[str, tuple[int, ...]]:
    shapes = {}
    for value in model.graph.input:
        sizes = [size.dim_value for size in value.type.tensor_type.shape.dim]
        usual = [1, 3] if len(sizes) == 4 and sizes[-1] not in (1, 3) else [1]
        usual += [_TYPICAL_SIDE] * len(sizes)
        shapes[value.name] = tuple(size or other for size, other in zip(sizes, usual, strict=False))
    return shapes


def convertible_nodes(model: ModelProto) -> list[str]:
    """List the matrix products and pointwise convolutions whose weights are finite floats."""
    weights = {x.name: x for x in model.graph.initializer if x.data_type == TensorProto.FLOAT}
    return [
        node.name
        for node in model.graph.node
        if node.op_type in ("Conv", "Gemm", "MatMul") and node.input[1] in weights
        if _is_by_row(node, weights[node.input[1]])
        and np.isfinite(numpy_helper.to_array(weights[node.input[1]])).all()
    ]


def _is_by_row(node: NodeProto, weights: TensorProto) -> bool:
    """Whether each row of a layer's output depends on one row of its input alone."""
    if 0 in weights.dims:
        return False
    if node.op_type != "Conv":
        return len(weights.dims) == 2
    attributes = graphs.attributes(node)
    ones = {*weights.dims[2:], *attributes.get("strides", ()), attributes.get("group", 1)}
    return ones == {1} and not any(attributes.get("pads", ()))


def round_weights(model: ModelProto, layers: Collection[str]) -> ModelProto:
    """Store some layers' weights in 8 bits, each behind a DequantizeLinear, and mark them."""
    weights = {tensor.name: tensor for tensor in model.graph.initializer}
    nodes, constants = list[NodeProto](), dict[str, TensorProto]()
    for node in map(graphs.copy, model.graph.node):
        if node.name in layers:
            source, axis = node.input[1], _filter_axis(node)
            name = node.input[1] = f"{source}{MARK}{axis}"
            inputs = [f"{name}/steps", f"{name}/scale", f"{name}/zero"]
            if inputs[0] not in constants:
                steps, scales = _rounded(weights[source], axis)
                arrays = steps.astype(np.int8), scales.ravel(), np.zeros(scales.size, np.int8)
                constants |= zip(inputs, map(numpy_helper.from_array, arrays, inputs), strict=True)
                nodes.append(helper.make_node("DequantizeLinear", inputs, [name], name, axis=axis))
        nodes.append(node)
    return graphs.rebuild(model, nodes, constants.values())


def _filter_axis(node: NodeProto) -> int:
    return 0 if node.op_type == "Conv" or graphs.attributes(node).get("transB") else 1


def _rounded(weights: TensorProto, axis: int) -> tuple[Array, Array]:
    """Return whole numbers within ±127, and a scale for each filter."""
    values = numpy_helper.to_array(weights)
    others = tuple(each for each in range(values.ndim) if each != axis)
    scales = np.maximum(abs(values).max(axis=others, keepdims=True) / 127, np.float32(LEAST_STEP))
    return (values / scales).round(), scales


def emulate(model: ModelProto, layers: Collection[str]) -> ModelProto:
    """Round these layers' float weights and their inputs as the compiled code does."""
    rounder, nodes = _Rounder(model), []
    for node in model.graph.node:
        nodes += rounder.rounding(node) if node.name in layers else [node]
    return graphs.rebuild(model, nodes, rounder.constants)


def emulate_on_demand(model: ModelProto, layers: Collection[str]) -> ModelProto:
    """Like `emulate`, but each layer rounds only if a new input, named by `switch_of`, is true."""
    rounder, nodes = _Rounder(model), []
    for node in model.graph.node:
        if node.name not in layers:
            nodes.append(node)
            continue
        branches = dict[str, Any]()
        for name, body in (
            ("then_branch", rounder.rounding(node)),
            ("else_branch", [graphs.copy(node)]),
        ):
            body[-1].output[0] = result = f"{node.output[0]}#{name}"
            outputs = [helper.make_tensor_value_info(result, TensorProto.FLOAT, None)]
            branches[name] = helper.make_graph(body, name, [], outputs)
        nodes.append(helper.make_node("If", [switch_of(node.name)], node.output, **branches))
    switches = (helper.make_tensor_value_info(switch_of(x), TensorProto.BOOL, []) for x in layers)
    signature = [*model.graph.input, *switches], model.graph.output
    return graphs.rebuild(model, nodes, rounder.constants, signature)


def switch_of(layer: str) -> str:
    return f"{layer}#rounds"


class _Rounder:
    """Makes the float nodes that imitate a model's layers, and collects their constants."""

    def __init__(self, model: ModelProto) -> None:
        self.constants: list[TensorProto] = []
        self._weights = {tensor.name: tensor for tensor in model.graph.initializer}
        self._opset = opset_of(model)

    def rounding(self, layer: NodeProto) -> list[NodeProto]:
        """Return the nodes that round a layer's input, and then a copy that reads their result."""
        layer, nodes = graphs.copy(layer), list[NodeProto]()
        weights = self._weights.get(layer.input[1])
        if weights is None or not _is_by_row(layer, weights):
            return [layer]
        axis = 1 if layer.op_type == "Conv" else 0 if graphs.attributes(layer).get("transA") else -1

        def add(op: str, *inputs: str, **attributes: Any) -> str:
            name = f"{layer.output[0]}#row{len(nodes)}"
            nodes.append(helper.make_node(op, inputs, [name], name, **attributes))
            return name

        def reduce(op: str) -> str:
            if self._opset < 18:
                return add(op, x, axes=[axis])
            return add(op, x, self._constant([axis], "int64"))

        x, zero = layer.input[0], self._constant(0)
        span = add(
            "Sub", add("Max", reduce("ReduceMax"), zero), add("Min", reduce("ReduceMin"), zero)
        )
        step = add("Max", add("Div", span, self._constant(STEPS)), self._constant(LEAST_STEP))
        steps = add("Floor", add("Add", add("Div", x, step), self._constant(0.5)))
        layer.input[0] = add("Mul", steps, step)
        layer.input[1] = self._constant(np.multiply(*_rounded(weights, _filter_axis(layer))))
        return [*nodes, layer]

    def _constant(self, values: Any, dtype: str = "float32") -> str:
        name = f"#row_constant{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(values, dtype), name))
        return name
