"""Finds, from a graph alone, values that a coarse 8-bit scale rounds away before an output.

One pass follows the narrowest known range in each tensor through the operators that only move
values. A quantiser that leaves that range a few steps is a fault. The fault then follows the data
to the outputs, but not through a layer with weights: inside a network, a faint branch is normal.
It checks neither scales that are computed at run time, nor the bodies of If and Loop.
"""

import math
from typing import NamedTuple

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper

from evo._util.tensors import Array
from evo.graph import graphs

_BOUNDED = {"Sigmoid": 1.0, "HardSigmoid": 1.0, "Softmax": 1.0, "Tanh": 2.0}  # each range's width
# A calibrated range may be narrow only because the samples were quiet, so it is given more room.
_LEAST_STEPS_BOUNDED, _LEAST_STEPS_CALIBRATED = 16, 8

_MOVING = {
    *("Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze", "Identity", "Dropout", "Cast"),
    *("Expand", "Tile", "Pad", "Resize", "Upsample", "DepthToSpace", "SpaceToDepth"),
    *("QuantizeLinear", "DequantizeLinear"),
}
_SELECTING = {
    *("Slice", "Split", "Gather", "GatherElements", "GatherND"),
    *("MaxPool", "ReduceMax", "TopK"),
}
_ENDS_A_FAULT = {
    *("Conv", "ConvTranspose", "ConvInteger", "Gemm", "QGemm", "MatMul", "MatMulInteger"),
    *("Shape", "Size"),
}
_OUTPUT_SCALE = {  # which input holds it; the zero point is the next one
    "QuantizeLinear": 1,
    "QLinearConcat": 0,
    "QLinearSigmoid": 3,
    "QLinearSoftmax": 3,
    "QLinearLeakyRelu": 3,
    "QLinearAveragePool": 3,
    "QLinearGlobalAveragePool": 3,
    "QLinearAdd": 6,
    "QLinearMul": 6,
    "QLinearConv": 6,
    "QLinearMatMul": 6,
    "QGemm": 7,
    "QLinearWhere": 7,
}


class Fault(NamedTuple):
    """The values of `tensor` span `width`, and are rounded to multiples of `step`."""

    tensor: str
    activation: str | None  # that bounds the values; None if their own scale does
    width: float
    step: float


class _Range(NamedTuple):
    """The narrowest part of a tensor whose range is known."""

    tensor: str
    activation: str | None
    width: float
    whole: bool = True  # whether that part is all of the tensor

    @property
    def coarsest_step(self) -> float:
        return self.width / (_LEAST_STEPS_BOUNDED if self.activation else _LEAST_STEPS_CALIBRATED)


def find_faults(graph: GraphProto) -> dict[str, Fault]:
    """Find the first fault on the way to each output that has one."""
    constants = _constants(graph)
    ranges: dict[str, _Range] = {}
    faults: dict[str, Fault] = {}
    for node in graph.node:
        if not (node.input and node.output) or constants.keys() >= set(graphs.input_names(node)):
            continue
        operator = node.op_type.removeprefix("QLinear")
        upstream = [faults[name] for name in graphs.input_names(node) if name in faults]
        fault = upstream[0] if upstream and operator not in _ENDS_A_FAULT else None
        known = _range_before_rounding(node, ranges)
        if quantiser := _step_and_range(node, constants):
            step, width = quantiser
            if known and not fault and step > known.coarsest_step:
                fault = Fault(known.tensor, known.activation, known.width, step)
            if known is None or (not known.activation and width < known.width):
                rounded = node.input[0] if operator == "QuantizeLinear" else node.output[0]
                known = _Range(rounded, None, width)
        if known:
            ranges |= dict.fromkeys(node.output if operator == "Split" else node.output[:1], known)
        if fault:
            faults |= dict.fromkeys(node.output, fault)
    return {value.name: faults[value.name] for value in graph.output if value.name in faults}


def _range_before_rounding(node: NodeProto, ranges: dict[str, _Range]) -> _Range | None:
    """Return the range of a node's result, ignoring any scale that the node gives it."""
    operator, first = node.op_type.removeprefix("QLinear"), ranges.get(node.input[0])
    if operator in _BOUNDED:
        return _Range(node.output[0], operator, _BOUNDED[operator])
    if operator in _MOVING:
        return first
    if operator in _SELECTING:  # which may leave the narrow part of a mixed tensor behind
        return first if first and first.whole else None
    if operator == "Concat":
        names = node.input if node.op_type == "Concat" else node.input[2::3]
        parts = [ranges[name] for name in names if name in ranges]
        if not parts:
            return None
        narrowest = min(parts, key=lambda part: part.coarsest_step)
        alike = all(part.whole and part.width == narrowest.width for part in parts)
        return narrowest._replace(whole=alike and len(parts) == len(names))
    if operator == "Mul":  # such as objectness times a class's probability
        names = node.input if node.op_type == "Mul" else node.input[:4:3]
        factors = [ranges.get(name) for name in names]
        probabilities = (
            factor and factor.whole and factor.activation and factor.width == 1
            for factor in factors
        )
        if all(probabilities):
            return first
    return None


def _step_and_range(
    node: NodeProto, constants: dict[str, TensorProto]
) -> tuple[float, float] | None:
    """Return the finest step and widest range of a node that rounds to a fixed scale."""
    if node.op_type not in _OUTPUT_SCALE:
        return None
    scale_name, zero_name, *_ = *node.input[_OUTPUT_SCALE[node.op_type] :], "", ""
    scales = _values(constants.get(scale_name))
    if scales is None or not scales.size or not 0 < scales.min() <= scales.max() < math.inf:
        return None
    stated = next((item.i for item in node.attribute if item.name == "output_dtype"), 0)
    kind = constants[zero_name].data_type if zero_name in constants else stated or TensorProto.UINT8
    if kind in (TensorProto.INT8, TensorProto.UINT8):
        return float(scales.min()), float(scales.max()) * (2**8 - 1)
    if kind in (TensorProto.INT16, TensorProto.UINT16):
        return float(scales.min()), float(scales.max()) * (2**16 - 1)
    return None


def _constants(graph: GraphProto) -> dict[str, TensorProto]:
    """Collect a graph's initializers and the values of its Constant nodes."""
    constants = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "Constant" and node.output and node.attribute:
            value = node.attribute[0]
            is_number = value.name == "value_float"
            number = helper.make_tensor("", TensorProto.FLOAT, [], [value.f])
            constants[node.output[0]] = number if is_number else value.t
    return constants


def _values(tensor: TensorProto | None) -> Array | None:
    """Read a tensor. Returns None if it is absent or malformed, which the backend reports."""
    try:
        return None if tensor is None else numpy_helper.to_array(tensor).astype(np.float64)
    except (KeyError, TypeError, ValueError):
        return None
