"""Rules for reductions, and for the normalisations that are built from them."""

import math
from collections.abc import Callable, Sequence

from evo.compiler.errors import require
from evo.compiler.expressions import Expression, Load, apply
from evo.compiler.lowering.graph_builder import GraphBuilder, new_view
from evo.compiler.lowering.node import Node, Rule, axis_of
from evo.compiler.operations import Normalise, RunningSum
from evo.compiler.views import View


def mean(builder: GraphBuilder, x: View, axes: Sequence[int]) -> View:
    count = math.prod(x.shape[axis] for axis in axes)
    return builder.compute(Load(builder.reduce("add", x, axes)) / count)


def _sum(builder: GraphBuilder, x: View, axes: Sequence[int]) -> View:
    dtype = x.tensor.dtype
    if dtype.kind == "f":
        return builder.reduce("add", x, axes, dtype)
    # Integers of one sign are added up exactly, or else their sum is too large to be stored.
    parts = (builder.compute(apply(name, Load(x), 0)) for name in ("at_least", "at_most"))
    gains, losses = (Load(builder.reduce("add", part, axes, dtype)) for part in parts)
    return builder.compute(gains + losses, dtype)


def _sum_of_sizes(builder: GraphBuilder, x: View, axes: Sequence[int]) -> View:
    return builder.reduce("add", builder.compute(apply("abs", Load(x))), axes)


def _sum_of_squares(builder: GraphBuilder, x: View, axes: Sequence[int]) -> View:
    return builder.reduce("add", builder.compute(Load(x) * Load(x)), axes)


def _norm(builder: GraphBuilder, x: View, axes: Sequence[int]) -> View:
    return builder.compute(apply("sqrt", Load(_sum_of_squares(builder, x, axes))))


_REDUCTIONS: dict[str, Callable[[GraphBuilder, View, Sequence[int]], View]] = {
    "ReduceL1": _sum_of_sizes,
    "ReduceL2": _norm,
    "ReduceMax": lambda builder, x, axes: builder.reduce("maximum", x, axes, x.tensor.dtype),
    "ReduceMean": mean,
    "ReduceMin": lambda builder, x, axes: builder.reduce("minimum", x, axes, x.tensor.dtype),
    "ReduceSum": _sum,
    "ReduceSumSquare": _sum_of_squares,
}
_FOR_INTEGERS_TOO = "ReduceMax", "ReduceMin", "ReduceSum"


def reduce(builder: GraphBuilder, node: Node) -> View:
    x = node.any_view(0) if node.op_type in _FOR_INTEGERS_TOO else node.view()
    named = node.numbers("axes", 1)
    require(not node.attribute("noop_with_empty_axes") or named, "it reduces no axis")
    axes = sorted({axis_of(axis, x.rank) for axis in named or range(x.rank)})
    result = _REDUCTIONS[node.op_type](builder, x, axes)
    if node.attribute("keepdims", 1):
        return result
    return builder.reshape(result, [size for axis, size in enumerate(x.shape) if axis not in axes])


def cumulative_sum(builder: GraphBuilder, node: Node) -> View:
    x = node.any_view(0)
    axis = axis_of(node.constant(1).item(), x.rank)
    order = range(x.shape[axis])[:: -1 if node.attribute("reverse") else 1]
    rows = builder.slice(x, axis, order).move_axis(axis, -1)
    sums = new_view(rows.shape, x.tensor.dtype)
    builder.add(RunningSum, sums, rows, is_exclusive=bool(node.attribute("exclusive")))
    return builder.slice(sums.move_axis(-1, axis), axis, order)


def global_average_pool(builder: GraphBuilder, node: Node) -> View:
    return mean(builder, node.view(), range(2, node.view().rank))


def global_max_pool(builder: GraphBuilder, node: Node) -> View:
    return builder.reduce("maximum", node.view(), range(2, node.view().rank))


def _softmax_axes(node: Node) -> Sequence[int]:
    rank = node.view().rank
    if node.opset >= 13:
        return [axis_of(node.attribute("axis", -1), rank)]
    return range(axis_of(node.attribute("axis", 1), rank), rank)


def log_softmax(builder: GraphBuilder, node: Node) -> View:
    x, axes = node.view(), _softmax_axes(node)
    shifted = Load(x) - Load(builder.reduce("maximum", x, axes))
    total = builder.reduce("add", builder.compute(apply("exp", shifted)), axes)
    return builder.compute(shifted - Load(builder.compute(apply("log", Load(total)))))


def _normalise(
    builder: GraphBuilder, x: View, axes: Sequence[int], function: str, epsilon: float = 0
) -> View:
    """Treat some axes as one row, which is copied unless it has a single stride."""
    kept = [axis for axis in range(x.rank) if axis not in axes]
    ordered = x.transpose(order := [*kept, *axes])
    outer = [factor.size for axis in kept for factor in x.axes[axis]]
    rows = builder.reshape(ordered, [*outer, x.size // math.prod(outer)])
    result = builder.add(Normalise, new_view(rows.shape), rows, function=function, epsilon=epsilon)
    return builder.reshape(result, ordered.shape).transpose(list(map(order.index, range(x.rank))))


def softmax(builder: GraphBuilder, node: Node) -> View:
    return _normalise(builder, node.view(), _softmax_axes(node), "softmax")


def _standardise(
    builder: GraphBuilder, node: Node, x: View, axes: Sequence[int], centres: bool = True
) -> Expression:
    """A tensor, less its mean if it `centres`, over the root of the mean square of that."""
    require(node.attribute("stash_type", 1) == 1, "it does not compute in float32")
    epsilon = node.attribute("epsilon", 1e-5)
    if len(axes) == 1:
        function = "standardise" if centres else "root_mean_square"
        return Load(_normalise(builder, x, axes, function, epsilon))
    centred: Expression = Load(x)
    if centres:
        first = x  # measuring from it keeps a constant image's mean exact
        for axis in axes:
            first = builder.slice(first, axis, range(1))
        offset = mean(builder, builder.compute(centred - Load(first)), axes)
        centred -= Load(builder.compute(Load(first) + Load(offset)))
    variance = Load(mean(builder, builder.compute(centred * centred), axes))
    return centred * Load(builder.compute(apply("divide", 1, apply("sqrt", variance + epsilon))))


def layer_normalization(builder: GraphBuilder, node: Node) -> View:
    rank = node.view().rank
    axes = range(axis_of(node.attribute("axis", -1), rank), rank)
    scaled = _standardise(builder, node, node.view(), axes) * node.term(1)
    return builder.compute(scaled + node.term(2) if node.has(2) else scaled)


def instance_normalization(builder: GraphBuilder, node: Node) -> View:
    x = node.view()
    shape = (x.shape[1], *[1] * (x.rank - 2))
    scale, bias = (Load(builder.reshape(node.view(position), shape)) for position in (1, 2))
    return builder.compute(_standardise(builder, node, x, range(2, x.rank)) * scale + bias)


def rms_normalization(builder: GraphBuilder, node: Node) -> View:
    rank = node.view().rank
    axes = range(axis_of(node.attribute("axis", -1), rank), rank)
    return builder.compute(_standardise(builder, node, node.view(), axes, False) * node.term(1))


def group_normalization(builder: GraphBuilder, node: Node) -> View:
    x, groups = node.view(), node.attribute("num_groups")
    grouped = builder.reshape(x, (x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]))
    # Before opset 21, the scale and the bias are for each group, and not for each channel.
    shape = (groups, grouped.shape[2] if node.opset >= 21 else 1, *[1] * (x.rank - 2))
    scale, bias = (Load(builder.reshape(node.view(position), shape)) for position in (1, 2))
    standard = _standardise(builder, node, grouped, range(2, grouped.rank))
    return builder.reshape(builder.compute(standard * scale + bias), x.shape)


def lp_normalization(builder: GraphBuilder, node: Node) -> View:
    x, norm_of = node.view(), {1: _sum_of_sizes, 2: _norm}[node.attribute("p", 2)]
    norm = Load(norm_of(builder, x, [axis_of(node.attribute("axis", -1), x.rank)]))
    return builder.compute(apply("where", norm, Load(x) / norm, 0))


RULES: dict[str, Rule] = {
    **dict.fromkeys(_REDUCTIONS, reduce),
    "CumSum": cumulative_sum,
    "GlobalAveragePool": global_average_pool,
    "GlobalMaxPool": global_max_pool,
    "GroupNormalization": group_normalization,
    "InstanceNormalization": instance_normalization,
    "LayerNormalization": layer_normalization,
    "LogSoftmax": log_softmax,
    "LpNormalization": lp_normalization,
    "RMSNormalization": rms_normalization,
    "Softmax": softmax,
}
