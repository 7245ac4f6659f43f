"""Rules for activations and for arithmetic with broadcasting."""

import math
from collections.abc import Callable

import numpy as np
from onnx import TensorProto

from evo.compiler.errors import require
from evo.compiler.expressions import Expression, Load, apply
from evo.compiler.lowering.graph_builder import GraphBuilder, constant_view
from evo.compiler.lowering.node import Node, Rule
from evo.compiler.views import FLOAT, View

_LARGEST = float(np.finfo(np.float32).max)


def _clamp(x: Expression, low: float, high: float) -> Expression:
    return apply("at_most", apply("at_least", x, low), high)


def _clip(node: Node, x: Expression) -> Expression:
    [low] = node.numbers("min", 1) or [-_LARGEST]
    [high] = node.numbers("max", 2) or [_LARGEST]
    return _clamp(x, low, high)


def _hard_sigmoid(node: Node, x: Expression) -> Expression:
    return _clamp(x * node.attribute("alpha", 0.2) + node.attribute("beta", 0.5), 0, 1)


def _elu(x: Expression, alpha: float) -> Expression:
    return apply("if_negative", x, (apply("exp", x) - 1) * alpha, x)


def _selu(node: Node, x: Expression) -> Expression:
    alpha, gamma = node.attribute("alpha", 1.67326319), node.attribute("gamma", 1.05070102)
    return _elu(x, float(alpha)) * float(gamma)


def _gelu(node: Node, x: Expression) -> Expression:
    if node.attribute("approximate", "none") == "tanh":
        gate = apply("tanh", (x * x * 0.044715 + 1) * x * math.sqrt(2 / math.pi))
    else:
        gate = apply("erf", x * math.sqrt(0.5))
    return (gate + 1) * x * 0.5


def _power(node: Node, x: Expression) -> Expression:
    powers = {0.5: apply("sqrt", x), 1: x, 2: x * x, 3: x * x * x, -1: apply("divide", 1, x)}
    exponent = node.constant(1)
    known = exponent.size == 1 and exponent.item() in powers and exponent.ndim <= node.view().rank
    require(known, "its exponent is not -1, 0.5, 1, 2 or 3")
    return powers[exponent.item()]


def _function(name: str) -> Callable[[Node, Expression], Expression]:
    return lambda node, x: apply(name, x)


def _leaky(x: Expression, slope: Expression | float) -> Expression:
    return apply("if_negative", x, x * slope, x)


_FORMULAS: dict[str, Callable[[Node, Expression], Expression]] = {
    "Abs": _function("abs"),
    "Clip": _clip,
    "Elu": lambda node, x: _elu(x, node.attribute("alpha", 1.0)),
    "Erf": _function("erf"),
    "Exp": _function("exp"),
    "Gelu": _gelu,
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": lambda node, x: _clamp(x * (1 / 6) + 0.5, 0, 1) * x,
    "LeakyRelu": lambda node, x: _leaky(x, node.attribute("alpha", 0.01)),
    "Mish": lambda node, x: x * apply("tanh", apply("softplus", x)),
    "Neg": lambda node, x: x * -1,
    "Pow": _power,
    "PRelu": lambda node, x: _leaky(x, node.term(1)),
    "Reciprocal": lambda node, x: apply("divide", 1, x),
    "Relu": lambda node, x: apply("at_least", x, 0),
    "Selu": _selu,
    "Sigmoid": _function("sigmoid"),
    "Softplus": _function("softplus"),
    "Sqrt": _function("sqrt"),
    "Tanh": _function("tanh"),
}

_OPERATORS = {
    "Add": "add",
    "Div": "divide",
    "Max": "maximum",
    "Min": "minimum",
    "Mul": "multiply",
    "Sub": "subtract",
    "Sum": "add",
}


def activation(builder: GraphBuilder, node: Node) -> View:
    return builder.compute(_FORMULAS[node.op_type](node, node.term()))


def arithmetic(builder: GraphBuilder, node: Node) -> View:
    """Combine the inputs two at a time. Fusion joins the steps."""
    result, total = node.view(), node.term()
    for position in range(1, node.input_count):
        result = builder.compute(apply(_OPERATORS[node.op_type], total, node.term(position)))
        total = Load(result)
    return result


def batch_normalization(builder: GraphBuilder, node: Node) -> View:
    x = node.view()
    scale, bias, mean, variance = (node.weights(position) for position in range(1, 5))
    node.attribute("momentum")  # only training uses it
    per_channel = node.attribute("spatial", 1) and not node.attribute("training_mode")
    require(per_channel and scale.shape == x.shape[1:2], "it is set up for training")
    with np.errstate(all="ignore"):
        gain = scale / np.sqrt(variance + np.float32(node.attribute("epsilon", 1e-5)))
        offset = bias - mean * gain
    shape = (-1, *[1] * (x.rank - 2))
    gains, offsets = (Load(constant_view(array.reshape(shape))) for array in (gain, offset))
    return builder.compute(Load(x) * gains + offsets)


def cast(builder: GraphBuilder, node: Node) -> View:
    require(node.attribute("to") == TensorProto.FLOAT, "it makes another type than float32")
    node.attribute("saturate"), node.attribute("round_mode")  # these are for 8-bit floats
    x = node.any_view(0)
    return x if x.tensor.dtype == FLOAT else builder.compute(Load(x))


RULES: dict[str, Rule] = {
    **dict.fromkeys(_FORMULAS, activation),
    **dict.fromkeys(_OPERATORS, arithmetic),
    "BatchNormalization": batch_normalization,
    "Cast": cast,
}
