"""Rewrites a quantised graph as a float one, in which each quantiser only saturates.

A file's quantisers allow 8-bit arithmetic but do not require it. So each becomes a Clip, and the
compiler decides where to round as well. QDQ and QOperator files both get that form.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from evo._util.tensors import Array
from evo.graph import graphs
from evo.graph.passes import row_quantisation
from evo.graph.passes.clean import opset_of
from evo.graph.passes.dynamic_quantisers import along_axis, remove_dynamic_quantisers
from evo.graph.quantisation import Quantisation

# Operators that move integers without changing their meaning.
_MOVING = frozenset(
    "DepthToSpace Flatten Gather Identity MaxPool Reshape Resize Slice SpaceToDepth Split "  # noqa: SIM905
    "Squeeze Transpose Unsqueeze".split()
)
# For each QOperator, the indices of its integer inputs, and that of its output's scale. Each
# integer input is followed by its scale and zero point.
_Q_OPERATORS = {
    "QGemm": ((0, 3), 7),
    "QLinearAdd": ((0, 3), 6),
    "QLinearAveragePool": ((0,), 3),
    "QLinearConv": ((0, 3), 6),
    "QLinearGlobalAveragePool": ((0,), 3),
    "QLinearLeakyRelu": ((0,), 3),
    "QLinearMatMul": ((0, 3), 6),
    "QLinearMul": ((0, 3), 6),
    "QLinearSigmoid": ((0,), 3),
    "QLinearSoftmax": ((0,), 3),
}
_BIAS_INDEX = {"QGemm": 6, "QLinearConv": 8}


class _NotRelaxedError(Exception):
    """Raised by a rule that cannot rewrite its node, which then stays as it is."""


class _FloatTensor(NamedTuple):
    """The float tensor that stands in for an integer one."""

    name: str
    quantisation: Quantisation
    quantiser_inputs: tuple[str, str]  # the scale and zero point, to make the integers if needed


def relax(model: ModelProto) -> tuple[ModelProto, dict[str, Quantisation]]:
    """Build the float graph, and return it with the quantisation that each new Clip allows."""
    model = remove_dynamic_quantisers(model)
    relaxer = _Relaxer(model)
    for node in model.graph.node:
        relaxer.add(node)
    relaxer.make_integers([value.name for value in model.graph.output])
    added = (numpy_helper.from_array(x, name) for name, x in relaxer.new_constants.items())
    return graphs.rebuild(model, relaxer.nodes, added), relaxer.quantisations


def restore_quantisers(model: ModelProto, quantisations: Mapping[str, Quantisation]) -> ModelProto:
    """Put the quantisers back into a relaxed graph, or a part of one."""
    if by_row := {node.name for node in model.graph.node if row_quantisation.is_marked(node)}:
        model = row_quantisation.emulate(model, by_row)
    nodes, constants = [], list[TensorProto]()
    for node in map(graphs.copy, model.graph.node):
        nodes.append(node)
        name = node.output[0]
        if name in quantisations:
            scale, zero = quantisations[name]
            step = [f"{name}#rounding_scale", f"{name}#rounding_zero"]
            constants += map(
                numpy_helper.from_array, (np.array(scale, "f"), np.array(zero, "B")), step
            )
            node.output[0] = f"{name}#unrounded"
            nodes += [
                helper.make_node("QuantizeLinear", [node.output[0], *step], [f"{name}#integers"]),
                helper.make_node("DequantizeLinear", [f"{name}#integers", *step], [name]),
            ]
    return graphs.rebuild(model, nodes, constants)


class _Relaxer:
    """Builds the float graph node by node, with one rule for each kind of operator."""

    def __init__(self, model: ModelProto) -> None:
        self._opset = opset_of(model)
        self._constants = {x.name: numpy_helper.to_array(x) for x in model.graph.initializer}
        self._types = {x.name: x.type.tensor_type.elem_type for x in model.graph.input}
        self._floats: dict[str, _FloatTensor] = {}
        self._requantised: dict[str, None] = {}  # stand-ins that were quantised again, in order
        self.nodes: list[NodeProto] = []
        self.new_constants: dict[str, Array] = {}
        self.quantisations: dict[str, Quantisation] = {}

    def add(self, node: NodeProto) -> None:
        """Add a node's float form, or the node itself if no rule can rewrite it."""
        rules = {
            **dict.fromkeys(_MOVING, self._relax_move),
            **dict.fromkeys(_Q_OPERATORS, self._relax_q_operator),
            "DequantizeLinear": self._relax_dequantise,
            "QLinearConcat": self._relax_q_concat,
            "QuantizeLinear": self._relax_quantise,
        }
        count, requantised = len(self.nodes), len(self._requantised)
        try:
            if node.op_type not in rules or node.domain not in ("", "ai.onnx", "com.microsoft"):
                raise _NotRelaxedError
            rules[node.op_type](node)
        except _NotRelaxedError:
            del self.nodes[count:]
            while len(self._requantised) > requantised:
                self._requantised.popitem()
            self.make_integers(graphs.input_names(node))
            self.nodes.append(node)

    def make_integers(self, names: list[str]) -> None:
        """Quantise these tensors' stand-ins, for a reader that needs the integers themselves."""
        for name in names:
            if name in self._floats and name not in self._requantised:
                self._requantised[name] = None
                stand_in = self._floats[name]
                self._emit("QuantizeLinear", [stand_in.name, *stand_in.quantiser_inputs], name)

    def _relax_quantise(self, node: NodeProto) -> None:
        source, scale, zero, *_ = *node.input, ""
        attributes = graphs.attributes(node)
        if attributes.get("block_size"):
            raise _NotRelaxedError
        zero = zero or self._zero_of_type(attributes.get("output_dtype") or TensorProto.UINT8)
        if source not in self._constants:
            self._saturate(source, node.output[0], scale, zero)
            return
        values, axis = self._constants[source], attributes.get("axis", 1)
        steps, offsets = self._parameters(scale, zero, values.ndim, axis)
        if offsets.dtype not in (np.uint8, np.int8):
            raise _NotRelaxedError
        limits = np.iinfo(offsets.dtype)
        integers = ((values / steps).round() + offsets).clip(limits.min, limits.max)
        self._constant(node.output[0], integers.astype(offsets.dtype))

    def _relax_dequantise(self, node: NodeProto) -> None:
        attributes, result = graphs.attributes(node), node.output[0]
        if attributes.get("block_size") or attributes.get("output_dtype", 1) not in (0, 1):
            raise _NotRelaxedError
        real = self._as_float(node.input, attributes.get("axis", 1), result)
        if real != result:
            self._emit("Identity", [real], result)

    def _relax_move(self, node: NodeProto) -> None:
        mode = graphs.attributes(node).get("mode", b"nearest")
        interpolates = node.op_type == "Resize" and mode != b"nearest"
        has_indices = node.op_type == "MaxPool" and len(node.output) > 1
        if node.input[0] not in self._floats or interpolates or has_indices:
            raise _NotRelaxedError
        stand_in, moved = self._floats[node.input[0]], graphs.copy(node)
        moved.input[0] = stand_in.name
        moved.output[:] = [f"{name}#moved" for name in node.output]
        self.nodes.append(moved)
        for source, name in zip(moved.output, node.output, strict=True):
            self._saturate(source, name, *stand_in.quantiser_inputs)

    def _relax_q_operator(self, node: NodeProto) -> None:
        op, given = node.op_type, [*node.input, *[""] * 9]
        indices, scale_index = _Q_OPERATORS[op]
        attributes = graphs.attributes(node)
        is_old_softmax = (attributes.pop("opset", self._opset) < 13) != (self._opset < 13)
        scales_its_bias = op == "QGemm" and attributes.get("alpha", 1) != 1
        if attributes.pop("channels_last", 0) or is_old_softmax or scales_its_bias:
            raise _NotRelaxedError
        axis = 0 if op == "QLinearConv" or attributes.get("transB") else -1
        result = f"{node.output[0]}#exact" if given[scale_index] else node.output[0]
        inputs = [self._as_float(given[n : n + 3], axis, f"{result}#input{n}") for n in indices]
        bias = given[_BIAS_INDEX[op]] if op in _BIAS_INDEX else ""
        if bias:
            scale = self._value(given[1]) * self._value(given[4])
            inputs.append(self._constant(f"{result}#bias", (self._value(bias) * scale).astype("f")))
        plain = op.removeprefix("QLinear").removeprefix("Q")
        self._emit(plain, inputs, result, node.name, **attributes)
        if given[scale_index]:
            if op == "QGemm" and not given[scale_index + 1]:  # then its output is not integers
                raise _NotRelaxedError
            zero = given[scale_index + 1] or self._zero_like(given[0], given[2])
            self._saturate(result, node.output[0], given[scale_index], zero)

    def _relax_q_concat(self, node: NodeProto) -> None:
        scale, zero, *parts = node.input
        result = f"{node.output[0]}#exact"
        indices = range(0, len(parts), 3)
        inputs = [self._as_float(parts[n : n + 3], 0, f"{result}#input{n}") for n in indices]
        self._emit("Concat", inputs, result, node.name, **graphs.attributes(node))
        self._saturate(result, node.output[0], scale, zero)

    def _as_float(self, names: Sequence[str], axis: int, name: str) -> str:
        """Return a float tensor with the values that some integers mean. A new one gets `name`."""
        source, scale, zero, *_ = *names, ""
        if source in self._constants:
            values = self._constants[source]
            steps, offsets = self._parameters(scale, zero, values.ndim, axis)
            if values.dtype.kind not in "iu":
                raise _NotRelaxedError
            return self._constant(name, ((values.astype(int) - offsets) * steps).astype("f"))
        zero = zero or self._zero_like(source)
        quantisation = self._quantisation(scale, zero)
        if source in self._floats and self._floats[source].quantisation == quantisation:
            return self._floats[source].name
        self.make_integers([source])
        offset = self._constant(f"{name}#zero", self._value(zero).astype("f").reshape(()))
        step = self._constant(f"{name}#scale", self._value(scale).reshape(()))
        self._emit("Cast", [source], f"{name}#cast", to=1)
        self._emit("Sub", [f"{name}#cast", offset], f"{name}#centred")
        self._emit("Mul", [f"{name}#centred", step], f"{name}#scaled")
        self._clip(f"{name}#scaled", name, quantisation)
        return name

    def _zero_like(self, integers: str, their_zero: str = "") -> str:
        """Return the zero point that is meant where one is left out: 0, in these integers' type."""
        if integers in self._floats:
            their_zero = self._floats[integers].quantiser_inputs[1]
        for name in their_zero, integers:
            if name in self._constants:
                return self._zero_of_type(helper.np_dtype_to_tensor_dtype(self._value(name).dtype))
        return self._zero_of_type(self._types.get(integers))

    def _zero_of_type(self, element_type: int | None) -> str:
        if element_type not in (TensorProto.UINT8, TensorProto.INT8):
            raise _NotRelaxedError
        dtype = helper.tensor_dtype_to_np_dtype(element_type)
        return self._constant(f"#zero_{dtype}", np.zeros((), dtype))

    def _saturate(self, source: str, integers: str, scale: str, zero: str) -> None:
        """Make a Clip of `source` the stand-in for the tensor `integers`."""
        quantisation, stand_in = self._quantisation(scale, zero), f"{integers}#real"
        self._clip(source, stand_in, quantisation)
        self._floats[integers] = _FloatTensor(stand_in, quantisation, (scale, zero))

    def _clip(self, source: str, result: str, quantisation: Quantisation) -> None:
        self.quantisations[result] = quantisation
        low, high = quantisation.limits
        if self._opset < 11:
            self._emit("Clip", [source], result, min=low, max=high)
        else:
            ends = {f"{result}#low": low, f"{result}#high": high}
            limits = [self._constant(name, np.array(end, "f")) for name, end in ends.items()]
            self._emit("Clip", [source, *limits], result)

    def _quantisation(self, scale: str, zero: str) -> Quantisation:
        """Read a per-tensor 8-bit scale and zero point, as for unsigned integers."""
        steps, offsets = self._parameters(scale, zero, 1, 0)
        is_plain = steps.size == offsets.size == 1 and offsets.dtype in (np.uint8, np.int8)
        if not is_plain or not 1e-30 < steps.item() < 1e30:
            raise _NotRelaxedError
        return Quantisation(steps.item(), offsets.item() - np.iinfo(offsets.dtype).min)

    def _parameters(self, scale: str, zero: str, rank: int, axis: int) -> tuple[Array, Array]:
        """Read a scale and a zero point, shaped to broadcast along an axis."""
        steps, offsets = self._value(scale), self._value(zero) if zero else np.zeros((), np.uint8)
        if steps.dtype != np.float32 or steps.ndim > 1:
            raise _NotRelaxedError
        return along_axis(steps, rank, axis), along_axis(offsets, rank, axis)

    def _value(self, name: str) -> Array:
        if name not in self._constants:
            raise _NotRelaxedError
        return self._constants[name]

    def _constant(self, name: str, value: Array) -> str:
        self._constants[name] = self.new_constants[name] = np.asarray(value)
        return name

    def _emit(
        self, op: str, inputs: list[str], output: str, name: str = "", **attributes: Any
    ) -> None:
        self.nodes.append(helper.make_node(op, inputs, [output], name or output, **attributes))
