"""Rules for comparisons, and for what is done with their results. True is 1 and false is 0."""

import math
from collections.abc import Callable

import numpy as np

from evo.compiler.expressions import Expression, Load, Number, apply
from evo.compiler.lowering.graph_builder import GraphBuilder, constant_view
from evo.compiler.lowering.node import Node, Rule
from evo.compiler.views import BOOL, View


def _is_infinite(node: Node, x: Expression) -> Expression:
    signs = (("detect_positive", math.inf), ("detect_negative", -math.inf))
    tests = (apply("equal", x, value) * bool(node.attribute(name, 1)) for name, value in signs)
    return sum(tests, start=Number(0))


_TESTS: dict[str, Callable[..., Expression]] = {
    "And": lambda node, a, b: a * b,
    "Equal": lambda node, a, b: apply("equal", a, b),
    "Greater": lambda node, a, b: apply("less", b, a),
    "GreaterOrEqual": lambda node, a, b: apply("less_or_equal", b, a),
    "IsInf": _is_infinite,
    "IsNaN": lambda node, x: apply("equal", apply("equal", x, x), 0),
    "Less": lambda node, a, b: apply("less", a, b),
    "LessOrEqual": lambda node, a, b: apply("less_or_equal", a, b),
    "Not": lambda node, x: apply("equal", x, 0),
    "Or": lambda node, a, b: apply("at_least", a, b),
    "Xor": lambda node, a, b: apply("abs", a - b),
}


def predicate(builder: GraphBuilder, node: Node) -> View:
    terms = map(node.any_term, range(node.input_count))
    return builder.compute(_TESTS[node.op_type](node, *terms), BOOL)


def where(builder: GraphBuilder, node: Node) -> View:
    chosen = apply("where", *map(node.any_term, range(3)))
    return builder.compute(chosen, node.any_view(1).tensor.dtype)


def trilu(builder: GraphBuilder, node: Node) -> View:
    x, [diagonal] = node.any_view(0), node.numbers("k", 1) or [0]
    height, width = x.shape[-2:]
    rows = Load(constant_view(np.arange(height, dtype=np.float32)[:, None] + diagonal))
    columns = Load(constant_view(np.arange(width, dtype=np.float32)))
    ordered = (rows, columns) if node.attribute("upper", 1) else (columns, rows)
    kept = apply("where", apply("less_or_equal", *ordered), Load(x), 0)
    return builder.compute(kept, x.tensor.dtype)


RULES: dict[str, Rule] = {**dict.fromkeys(_TESTS, predicate), "Trilu": trilu, "Where": where}
