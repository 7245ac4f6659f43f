"""Rules for reductions, and for the normalisations that are built from them."""

import math
from collections.abc import Sequence

from evo.compiler.errors import require
from evo.compiler.expressions import Expression, Load, apply
from evo.compiler.lowering.graph_builder import GraphBuilder
from evo.compiler.lowering.node import Node, Rule, axis_of
from evo.compiler.views import View


def mean(builder: GraphBuilder, x: View, axes: Sequence[int]) -> View:
    count = math.prod(x.shape[axis] for axis in axes)
    return builder.compute(Load(builder.reduce("add", x, axes)) / count)


def _norm(builder: GraphBuilder, x: View, axes: Sequence[int]) -> View:
    squares = builder.reduce("add", builder.compute(Load(x) * Load(x)), axes)
    return builder.compute(apply("sqrt", Load(squares)))


def reduce(builder: GraphBuilder, node: Node) -> View:
    x, named = node.view(), node.numbers("axes", 1)
    require(not node.attribute("noop_with_empty_axes") or named, "it reduces no axis")
    axes = sorted({axis_of(axis, x.rank) for axis in named or range(x.rank)})
    if node.op_type == "ReduceMean":
        result = mean(builder, x, axes)
    elif node.op_type == "ReduceL2":
        result = _norm(builder, x, axes)
    else:
        functions = {"ReduceSum": "add", "ReduceMax": "maximum", "ReduceMin": "minimum"}
        result = builder.reduce(functions[node.op_type], x, axes)
    if node.attribute("keepdims", 1):
        return result
    return builder.reshape(result, [size for axis, size in enumerate(x.shape) if axis not in axes])


def global_average_pool(builder: GraphBuilder, node: Node) -> View:
    return mean(builder, node.view(), range(2, node.view().rank))


def global_max_pool(builder: GraphBuilder, node: Node) -> View:
    return builder.reduce("maximum", node.view(), range(2, node.view().rank))


def softmax(builder: GraphBuilder, node: Node) -> View:
    x = node.view()
    if node.opset >= 13:
        axes = [axis_of(node.attribute("axis", -1), x.rank)]
    else:
        axes = list(range(axis_of(node.attribute("axis", 1), x.rank), x.rank))
    highest = builder.reduce("maximum", x, axes)
    weights = builder.compute(apply("exp", Load(x) - Load(highest)))
    scale = builder.compute(apply("divide", 1, Load(builder.reduce("add", weights, axes))))
    return builder.compute(Load(weights) * Load(scale))


def _standardise(builder: GraphBuilder, node: Node, axes: Sequence[int]) -> Expression:
    """The first input, less its mean and over its standard deviation."""
    centred = node.term() - Load(mean(builder, node.view(), axes))
    variance = Load(mean(builder, builder.compute(centred * centred), axes))
    deviation = apply("sqrt", variance + node.attribute("epsilon", 1e-5))
    return centred * Load(builder.compute(apply("divide", 1, deviation)))


def layer_normalization(builder: GraphBuilder, node: Node) -> View:
    rank = node.view().rank
    require(node.attribute("stash_type", 1) == 1, "it does not compute in float32")
    axes = range(axis_of(node.attribute("axis", -1), rank), rank)
    scaled = _standardise(builder, node, axes) * node.term(1)
    return builder.compute(scaled + node.term(2) if node.has(2) else scaled)


def instance_normalization(builder: GraphBuilder, node: Node) -> View:
    x = node.view()
    shape = (x.shape[1], *[1] * (x.rank - 2))
    scale, bias = (Load(builder.reshape(node.view(position), shape)) for position in (1, 2))
    return builder.compute(_standardise(builder, node, range(2, x.rank)) * scale + bias)


RULES: dict[str, Rule] = {
    **dict.fromkeys(("ReduceL2", "ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum"), reduce),
    "GlobalAveragePool": global_average_pool,
    "GlobalMaxPool": global_max_pool,
    "InstanceNormalization": instance_normalization,
    "LayerNormalization": layer_normalization,
    "Softmax": softmax,
}
