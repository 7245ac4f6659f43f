"""Chooses how convolutions and attention are computed: directly, by Winograd, or narrow."""

import itertools
import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from evo._util.tensors import Array
from evo.compiler.dot_products import BFLOAT16_PAIRS, DotProduct
from evo.compiler.encodings import BFLOAT16, Encoding
from evo.compiler.expressions import Apply, Number
from evo.compiler.integer_weights import integer_weights
from evo.compiler.kernels.winograd_transforms import TILE_SIZES
from evo.compiler.operations import (
    Attention,
    Convolution,
    Graph,
    NarrowConvolution,
    Operation,
    RowQuantisedConvolution,
    WinogradConvolution,
    WinogradProduct,
)
from evo.compiler.target import Target
from evo.compiler.views import Tensor

# Costs are in float multiply-adds.
_MACS_PER_WEIGHT = 12  # that a core can do while one float weight arrives from main memory
_MIXING_COST = 6  # for each channel and position of a mixed tile
_CONVERSION_COST = 2  # for each input and output of a narrow layer
_ROW_COST = 700, 7  # to find a row's range and round it: once, and for each element
_WINOGRAD_HANDICAP = 1.15  # since its products are smaller and less efficient
_PAIRED_COST = 0.8  # of a multiply-add in Winograd's inner product
# There, for each element of a window and for each output. These are set high, as the method needs
# more instructions: with few filters, it loses up to a quarter on a host that is busy.
_SCALING_COST = 52, 16
_MAX_INTEGER_DEPTH = 2**31 // (255 * 128)  # products that a 32-bit sum always holds


@dataclass(frozen=True)
class Options:
    """What the compiler may do. It may always use 8 bits where the graph's quantisers allow.

    sensitive_outputs: the outputs that go on to unknown operators; see `choose_algorithms`.
    bfloat16: the layers that may use it. "rounded" are those whose weights it holds exactly.
    """

    winograd: bool = True
    sensitive_outputs: Collection[str] = ()
    bfloat16: Literal["none", "rounded", "all"] = "none"


def choose_algorithms(graph: Graph, target: Target, options: Options) -> Graph:
    """Give each convolution the cheapest method that is allowed.

    Winograd's kernel keeps each pixel accurate as a whole, but a single channel that should be
    exactly zero or never negative may be slightly negative. That matters if it reaches a square
    root, a logarithm, a divisor, a decision or one of `sensitive_outputs` before another layer
    mixes values of both signs.
    """
    sensitive = {graph.outputs[name] for name in options.sensitive_outputs}
    sensitive.update(graph.values[name].tensor for name in graph.deciding)
    operations = []
    for operation in reversed(graph.operations):
        is_sensitive = operation.output.tensor in sensitive or _is_singular(operation)
        if is_sensitive and not (isinstance(operation, Convolution) and _mixes_signs(operation)):
            sensitive.update(view.tensor for view in operation.reads())
        if isinstance(operation, Convolution):
            candidates = [operation, *_narrow_forms(operation, target, options)]
            if options.winograd and not is_sensitive:
                candidates += _winograd_forms(operation, target)
            candidates.sort(key=lambda candidate: _cost(candidate, target))
            operation = next(filter(_is_accurate, candidates))
        operations.append(operation)
    operations.reverse()
    if options.bfloat16 != "none" and BFLOAT16_PAIRS in target.dot_products:
        operations = _with_narrow_attention(operations, options)
    return replace(graph, operations=operations)


def _with_narrow_attention(operations: list[Operation], options: Options) -> list[Operation]:
    """Use BF16 in all attention or, for a converted model, where it follows narrow layers alone.

    So keeping the layer that makes its queries, keys or values in float keeps it in float too.
    """
    exact, rounded, result = set[Tensor](), set[Tensor](), []  # by the last layers before them
    for operation in operations:
        read = {view.tensor for view in operation.inputs or operation.reads()}
        if isinstance(operation, Convolution):
            is_narrow = isinstance(operation, NarrowConvolution)
            (rounded if is_narrow else exact).add(operation.output.tensor)
        else:
            for tensors in exact, rounded:
                if read & tensors:
                    tensors.add(operation.output.tensor)
        follows_narrow = read & rounded and not read & exact
        if isinstance(operation, Attention) and (options.bfloat16 == "all" or follows_narrow):
            operation = replace(operation, dot=BFLOAT16_PAIRS)
        result.append(operation)
    return result


def _is_singular(operation: Operation) -> bool:
    """Whether its epilogue can turn a tiny error near zero into a large one."""
    return any(
        node.function in ("log", "sqrt")
        or (node.function == "divide" and not isinstance(node.arguments[1], Number))
        for node in operation.epilogue.nodes()
        if isinstance(node, Apply)
    )


def _mixes_signs(convolution: Convolution) -> bool:
    filters = convolution.weights.reshape(len(convolution.weights), -1)
    one_signed = (filters.min(axis=1) >= 0) != (filters.max(axis=1) <= 0)
    return not one_signed.all()


def _is_sparse(convolution: Convolution) -> bool:
    """Whether its filters read different inputs, so that one may be blank where others are not.

    Winograd's kernel would miss that, as it judges a pixel by several filters together.
    """
    used = convolution.weights != 0
    if np.count_nonzero(used) > used.size / 2:
        return False
    live = used[used.any(axis=(1, 2, 3))][:, used.any(axis=(0, 2, 3))]
    return bool(np.count_nonzero(live) <= live.size / 2)


def _is_accurate(convolution: Convolution) -> bool:
    """Whether its weights suit its method. This takes time, so only the best methods are asked."""
    if not isinstance(convolution, WinogradConvolution | WinogradProduct):
        return True
    is_finite = bool(np.isfinite(convolution.weights).all())
    return is_finite and _mixes_signs(convolution) and not _is_sparse(convolution)


def _winograd_forms(convolution: Convolution, target: Target) -> Iterator[Convolution]:
    sweeps, channels = (convolution.rows, convolution.columns), min(convolution.weights.shape[:2])
    if convolution.groups > 1:
        return
    if all(sweep[:3] == (3, 1, 1) for sweep in sweeps) and channels >= target.lanes / 2:
        for tile in itertools.product(TILE_SIZES, TILE_SIZES):
            yield WinogradConvolution(**vars(convolution), tile=tile)
    if target.has_spare_adders and channels >= 2 * target.lanes:
        yield WinogradProduct(**vars(convolution))


def _narrow_forms(
    convolution: Convolution, target: Target, options: Options
) -> Iterator[Convolution]:
    weights, quantisation = convolution.weights, convolution.inputs[0].tensor.quantisation

    def form(
        dot: DotProduct,
        encoding: Encoding,
        narrow: Array,
        scales: Array,
        kind: type[NarrowConvolution] = NarrowConvolution,
    ) -> Iterator[Convolution]:
        if weights.shape[1] >= dot.per_lane or convolution.groups == 1:
            fields: dict[str, Any] = vars(convolution) | {"dot": dot, "encoding": encoding}
            yield kind(**fields, narrow_weights=narrow, weight_scales=scales)

    integer_kinds = [dot for dot in target.dot_products if dot.weights.kind == "i"]
    is_by_row = convolution.may_quantise_rows and convolution.is_pointwise
    may_be_integer = (is_by_row or quantisation) and weights[0].size <= _MAX_INTEGER_DEPTH
    if may_be_integer and integer_kinds and (found := integer_weights(weights)):
        largest = max(-int(found[0].min()), int(found[0].max()))
        kind = RowQuantisedConvolution if is_by_row else NarrowConvolution
        for dot in integer_kinds:
            if largest <= dot.max_weight:
                encoding = Encoding(dot.inputs, None if is_by_row else quantisation)
                yield from form(dot, encoding, *found, kind)
    if options.bfloat16 != "none" and BFLOAT16_PAIRS in target.dot_products:
        rounded = weights.astype(BFLOAT16).astype(np.float32)
        if options.bfloat16 == "all" or np.array_equal(rounded, weights):
            yield from form(BFLOAT16_PAIRS, Encoding(BFLOAT16), rounded, np.ones(len(weights)))


def _cost(convolution: Convolution, target: Target) -> float:
    batch, filters, height, width = convolution.output.shape
    _, depth, *taps = convolution.weights.shape
    pixels, lanes = batch * height * width, filters + -filters % target.lanes
    if isinstance(convolution, WinogradConvolution):
        rows, columns = convolution.tile
        tiles = batch * math.ceil(height / rows) * math.ceil(width / columns)
        products = depth * lanes * max(tiles, _MACS_PER_WEIGHT)
        mixing = tiles * (depth + -depth % target.lanes + lanes) * _MIXING_COST
        return float((rows + 2) * (columns + 2) * (products + mixing) * _WINOGRAD_HANDICAP)
    if isinstance(convolution, WinogradProduct):
        window = math.prod(taps) * depth
        products = window * lanes * max(pixels * _PAIRED_COST, _MACS_PER_WEIGHT)
        return float(products + pixels * np.dot(_SCALING_COST, (window, lanes)))
    if isinstance(convolution, NarrowConvolution):
        dot = convolution.dot
        weights = math.prod(taps) * (depth + -depth % dot.per_lane) * lanes
        products = weights * max(pixels / dot.speed, _MACS_PER_WEIGHT / dot.per_lane)
        if isinstance(convolution, RowQuantisedConvolution):
            products += pixels * np.dot(_ROW_COST, (1, depth))
        return float(products + (convolution.inputs[0].size + pixels * lanes) * _CONVERSION_COST)
    return float(math.prod(taps) * depth * lanes * max(pixels, _MACS_PER_WEIGHT))
