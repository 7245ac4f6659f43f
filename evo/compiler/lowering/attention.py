"""The rule for the Attention operator, which ONNX has had since opset 23."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from onnx import TensorProto

from evo.compiler.errors import require
from evo.compiler.expressions import RESULT, Expression, Load, apply
from evo.compiler.lowering.graph_builder import GraphBuilder, constant_view, new_view
from evo.compiler.lowering.node import Node, Rule
from evo.compiler.operations import Attention, Source, Zeroed
from evo.compiler.views import BOOL, View, common_shape

_MASK, _PAST_KEYS, _PAST_VALUES, _KEY_COUNTS = range(3, 7)  # the optional inputs


def attend(
    source: Source,
    output: View,
    queries: View,
    keys: View,
    values: View,
    scores: Expression,
    zeroed: Zeroed,
) -> Attention | None:
    """Return the operation, with outer axes split until all views are strided, or else None."""
    views = [output, queries, keys, values, *scores.views()]
    outer = common_shape([replace(view, axes=view.axes[:-2]) for view in views])
    if outer is None:
        return None
    split = {}
    for view in views:
        reshaped = view.reshape((*outer, *view.shape[-2:]))
        if reshaped is None or not reshaped.is_strided:
            return None
        split[view] = reshaped
    return Attention(
        source=source,
        output=split[output],
        inputs=(split[queries], split[keys], split[values]),
        scores=scores.change_views(split.__getitem__),
        zeroed=zeroed,
    )


def attention(builder: GraphBuilder, node: Node) -> Sequence[View]:
    precision = node.attribute("softmax_precision", TensorProto.FLOAT)
    require(precision == TensorProto.FLOAT, "it does not compute in float32")
    node.attribute("qk_matmul_output_mode")  # it is for the scores, which are not given
    queries = _by_head(builder, node.view(0), node.attribute("q_num_heads"))
    keys, values = (_by_head(builder, node.view(n), node.attribute("kv_num_heads")) for n in (1, 2))
    new_keys = keys.shape[2]
    if node.has(_PAST_KEYS) or node.has(_PAST_VALUES):
        keys = builder.concatenate([node.view(_PAST_KEYS), keys], 2)
        values = builder.concatenate([node.view(_PAST_VALUES), values], 2)
    (batch, heads, count, depth), (_, groups, key_count, width) = queries.shape, values.shape
    fits = keys.shape == (batch, groups, key_count, depth) and heads % groups == 0
    require(fits and values.shape[0] == batch, "its shapes do not fit")

    def grouped(view: View, *inner: int) -> View:
        """Split the heads into those that share their keys and values."""
        whole = builder.strided(view).broadcast((batch, heads, *inner))
        return builder.reshape(whole, (batch, groups, heads // groups, *inner))

    def shared(view: View) -> View:
        column = builder.reshape(builder.strided(view), (batch, groups, 1, *view.shape[2:]))
        return column.broadcast((batch, groups, heads // groups, *view.shape[2:]))

    scores = _scores(builder, node, depth, count, key_count, key_count - new_keys)
    scores = scores.change_views(lambda view: grouped(view, count, key_count))
    output = new_view((batch, heads, count, width))
    operands = grouped(queries, count, depth), shared(keys), shared(values)
    operation = attend(builder.source, grouped(output, count, width), *operands, scores, "masked")
    assert operation
    builder.operations.append(operation)
    if node.view(0).rank == 3:
        output = builder.reshape(output.move_axis(1, 2), (batch, count, heads * width))
    return output, keys, values


def _by_head(builder: GraphBuilder, x: View, heads: int | None) -> View:
    """Return an input as (batch, heads, tokens, channels)."""
    if x.rank == 4:
        return x
    batch, tokens, channels = x.shape
    require(heads, "it does not give its number of heads")
    assert heads
    return builder.reshape(x, (batch, tokens, heads, channels // heads)).move_axis(2, 1)


def _scores(
    builder: GraphBuilder, node: Node, depth: int, queries: int, keys: int, past: int
) -> Expression:
    scores: Expression = RESULT * node.attribute("scale", 1 / math.sqrt(depth))
    if (cap := node.attribute("softcap", 0)) > 0:
        scores = apply("tanh", scores / cap) * cap
    tests = list(_position_tests(builder, node, queries, keys, past))
    if node.has(_MASK):
        mask = node.any_view(_MASK)
        require(mask.shape[-1:] == (keys,), "its mask is shorter than its keys")
        if mask.tensor.dtype == BOOL:
            tests.append(Load(mask))
        else:
            scores += node.term(_MASK)
    for test in tests:
        scores = apply("where", test, scores, -math.inf)
    return scores


def _position_tests(
    builder: GraphBuilder, node: Node, queries: int, keys: int, past: int
) -> Iterator[Expression]:
    """Give the conditions on a query's and a key's places under which the one sees the other."""
    key = Load(constant_view(np.arange(keys, dtype=np.float32)))
    query: Expression = Load(constant_view(np.arange(queries, dtype=np.float32)[:, None] + past))
    if node.has(_KEY_COUNTS):
        require(not past, "it has two kinds of cache")
        counts = node.any_view(_KEY_COUNTS)
        used = Load(builder.reshape(builder.compute(Load(counts)), (counts.size, 1, 1, 1)))
        query += used - queries
        yield apply("less", key, used)
    if node.attribute("is_causal"):
        yield apply("less_or_equal", key, query)
    if (left := node.attribute("left_window_size", -1)) >= 0:
        yield apply("less_or_equal", query - left, key)
    if (right := node.attribute("right_window_size", -1)) >= 0:
        yield apply("less_or_equal", key, query + right)


RULES: dict[str, Rule] = {"Attention": attention}
