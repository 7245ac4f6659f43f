"""Rules for activations and for arithmetic with broadcasting."""

import functools
import math
import operator
from collections.abc import Callable

import numpy as np
from onnx import helper

from evo.compiler.encodings import TENSOR_TYPES
from evo.compiler.errors import require
from evo.compiler.expressions import Expression, Load, apply
from evo.compiler.lowering.graph_builder import GraphBuilder, constant_view
from evo.compiler.lowering.node import Node, Rule
from evo.compiler.views import BOOL, View

_LARGEST = float(np.finfo(np.float32).max)
_MAX_EXPONENT = 8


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
    if node.is_constant(0):
        base = node.constant(0)
        require(base.ndim == 0 and 0 < base < math.inf and base != 1, "its base is unusual")
        return apply("exp", node.term(1) * math.log(base))
    given = node.constant(1)
    require(given.size == 1 and given.ndim <= node.view().rank, "it has several exponents")
    exponent = float(given.item())
    size = abs(exponent)
    require(0 < size <= _MAX_EXPONENT, f"its exponent is 0 or over {_MAX_EXPONENT}")
    if size == 0.5:
        power = apply("sqrt", x)
    elif size.is_integer():
        power = functools.reduce(operator.mul, [x] * int(size))
    else:
        power = apply("exp", apply("log", x) * size)
    return power if exponent > 0 else apply("divide", 1, power)


def _sign(node: Node, x: Expression) -> Expression:
    return apply("if_negative", x, -1, apply("where", apply("less", 0, x), 1, x))


def _function(name: str) -> Callable[[Node, Expression], Expression]:
    return lambda node, x: apply(name, x)


def _leaky(x: Expression, slope: Expression | float) -> Expression:
    return apply("if_negative", x, x * slope, x)


_FORMULAS: dict[str, Callable[[Node, Expression], Expression]] = {
    "Abs": _function("abs"),
    "Ceil": _function("ceil"),
    "Clip": _clip,
    "Cos": _function("cos"),
    "Elu": lambda node, x: _elu(x, node.attribute("alpha", 1.0)),
    "Erf": _function("erf"),
    "Exp": _function("exp"),
    "Floor": _function("floor"),
    "Gelu": _gelu,
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": lambda node, x: _clamp(x * (1 / 6) + 0.5, 0, 1) * x,
    "LeakyRelu": lambda node, x: _leaky(x, node.attribute("alpha", 0.01)),
    "Log": _function("log"),
    "Mish": lambda node, x: x * apply("tanh", apply("softplus", x)),
    "Neg": lambda node, x: x * -1,
    "Pow": _power,
    "PRelu": lambda node, x: _leaky(x, node.term(1)),
    "Reciprocal": lambda node, x: apply("divide", 1, x),
    "Relu": lambda node, x: apply("at_least", x, 0),
    "Round": _function("round"),
    "Selu": _selu,
    "Sigmoid": _function("sigmoid"),
    "Sign": _sign,
    "Sin": _function("sin"),
    "Softplus": _function("softplus"),
    "Sqrt": _function("sqrt"),
    "Tanh": _function("tanh"),
}

_FOR_INTEGERS_TOO = "Abs", "Clip", "Neg", "Relu", "Sign"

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
    x = node.any_view(0) if node.op_type in _FOR_INTEGERS_TOO else node.view()
    return builder.compute(_FORMULAS[node.op_type](node, node.any_term(0)), x.tensor.dtype)


def arithmetic(builder: GraphBuilder, node: Node) -> View:
    """Combine the inputs two at a time. Fusion joins the steps."""
    result, total = node.any_view(0), node.any_term(0)
    dtype = result.tensor.dtype
    for position in range(1, node.input_count):
        formula = apply(_OPERATORS[node.op_type], total, node.any_term(position))
        if node.op_type == "Div" and dtype.kind != "f":
            formula = apply("truncate", formula)
        result = builder.compute(formula, dtype)
        total = Load(result)
    return result


def modulo(builder: GraphBuilder, node: Node) -> View:
    x, divisor, dtype = node.any_term(0), node.any_term(1), node.any_view(0).tensor.dtype
    require(dtype.kind != "f", "it takes the remainder of floats")
    rest = x - apply("truncate", x / divisor) * divisor
    if not node.attribute("fmod"):  # then it has the divisor's sign
        rest = apply("if_negative", rest * divisor, rest + divisor, rest)
    return builder.compute(rest, dtype)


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
    x, dtype = node.any_view(0), helper.tensor_dtype_to_np_dtype(node.attribute("to"))
    require(dtype.name in TENSOR_TYPES, f"it makes a tensor of {dtype}")
    node.attribute("saturate"), node.attribute("round_mode")  # these are for 8-bit floats
    if dtype == x.tensor.dtype:
        return x
    if dtype == BOOL:
        return builder.compute(apply("where", Load(x), 1, 0), dtype)
    return builder.compute(Load(x) if dtype.kind == "f" else apply("truncate", Load(x)), dtype)


RULES: dict[str, Rule] = {
    **dict.fromkeys(_FORMULAS, activation),
    **dict.fromkeys(_OPERATORS, arithmetic),
    "BatchNormalization": batch_normalization,
    "Cast": cast,
    "Mod": modulo,
}
