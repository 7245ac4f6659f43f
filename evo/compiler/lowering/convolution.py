"""Rules for convolutions and pooling, over one or two spatial axes."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from evo._util.tensors import Array
from evo.compiler.errors import require
from evo.compiler.expressions import Load
from evo.compiler.lowering.graph_builder import GraphBuilder, constant_view, new_view
from evo.compiler.lowering.movement import repeat_each
from evo.compiler.lowering.node import Node, Rule
from evo.compiler.lowering.reduction import mean
from evo.compiler.operations import CHANNELS, Convolution, Depthwise, Pool, Sweep
from evo.compiler.views import View

_MAX_TAPS = 64  # along one axis, since the code grows with them
_MAX_DISTANCE = 2**20  # of a stride, dilation or padding, so that no index can overflow
_MAX_PHASES = 64  # of a transposed convolution, each of which is a kernel


class _Extent(NamedTuple):
    """One spatial axis of a window operator."""

    sweep: Sweep
    pad_after: int
    outputs: int


def _image(builder: GraphBuilder, node: Node) -> View:
    """The first input as (N, C, H, W). A signal becomes one row."""
    x = node.view()
    require(x.rank in (3, 4), "it has more than two spatial axes")
    return builder.strided(builder.reshape(x, _as_2d(x.shape)))


def _as_2d(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(shape) if len(shape) == 4 else (*shape[:2], 1, *shape[2:])


def _like_input(builder: GraphBuilder, node: Node, image: View) -> View:
    """Undo `_image`."""
    signal = (*image.shape[:2], image.shape[3])
    return image if node.view().rank == 4 else builder.reshape(image, signal)


def _per_axis(node: Node, name: str, default: int, per_axis: int = 1) -> list[int]:
    """An attribute with `per_axis` values for each spatial axis, for both rows and columns."""
    count = node.view().rank - 2
    values = list(node.attribute(name) or [default] * count * per_axis)
    usual = all(default <= value <= _MAX_DISTANCE for value in values)
    require(usual and len(values) == count * per_axis, f"its {name} are unusual")
    return values if count == 2 else [each for value in values for each in (default, value)]


def _sweeps(node: Node, taps: Sequence[int]) -> tuple[list[Sweep], list[int]]:
    """How the window moves along the rows and the columns, and the padding after each."""
    if node.attribute("kernel_shape"):
        require(_per_axis(node, "kernel_shape", 1) == list(taps), "its kernel_shape is wrong")
    require(max(taps) <= _MAX_TAPS, f"its window is wider than {_MAX_TAPS}")
    strides, dilations = _per_axis(node, "strides", 1), _per_axis(node, "dilations", 1)
    pads = _per_axis(node, "pads", 0, per_axis=2)
    return list(map(Sweep, taps, strides, dilations, pads)), pads[2:]


def _span(sweep: Sweep) -> int:
    return (sweep.taps - 1) * sweep.dilation + 1


def _split_padding(total: int, auto_pad: str) -> tuple[int, int]:
    before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
    return before, total - before


def _extents(node: Node, x: View, taps: Sequence[int], round_up: bool = False) -> list[_Extent]:
    auto_pad, extents = node.attribute("auto_pad") or "NOTSET", []
    for size, sweep, after in zip(x.shape[2:], *_sweeps(node, taps), strict=True):
        if auto_pad in ("SAME_UPPER", "SAME_LOWER"):
            total = (math.ceil(size / sweep.stride) - 1) * sweep.stride + _span(sweep) - size
            # Runtimes disagree on these, so they are left to the reference.
            require(total >= 0 and sweep.dilation == 1, "its automatic padding is ambiguous")
            before, after = _split_padding(total, auto_pad)
            sweep = sweep._replace(pad=before)
        else:
            plain = auto_pad == "NOTSET" or (auto_pad == "VALID" and not sweep.pad and not after)
            require(plain, "its automatic padding is ambiguous")
        room = size + sweep.pad + after - _span(sweep)
        require(room >= 0, "its window is larger than its input")
        outputs = room // sweep.stride + 1
        if round_up and room % sweep.stride and outputs * sweep.stride < size + sweep.pad:
            outputs += 1
        extents.append(_Extent(sweep, after, outputs))
    return extents


def _bias(node: Node, channels: int) -> Array:
    bias = node.weights(2) if node.has(2) else np.zeros(channels, np.float32)
    require(bias.shape == (channels,), "its bias does not fit its weights")
    return bias


def _convolve(
    builder: GraphBuilder, output: View, x: View, weights: Array, bias: Array, *sweeps: Sweep
) -> None:
    """Add a dense, grouped or depthwise convolution, whichever the weights' shape means."""
    filters, depth = weights.shape[:2]
    groups = x.shape[CHANNELS] // depth
    # Kernels skip the padding, where multiplying its zeros by infinity would give NaN.
    require(np.isfinite(weights).all(), "its weights are not finite")
    fields = {"bias": bias, "rows": sweeps[0], "columns": sweeps[1]}
    if depth == 1 and groups > 1:
        repeated = repeat_each(builder, x, CHANNELS, filters // groups)
        builder.add(Depthwise, output, repeated, weights=weights[:, 0], **fields)
    else:
        builder.add(Convolution, output, x, weights=weights, groups=groups, **fields)


def conv(builder: GraphBuilder, node: Node) -> View:
    x, weights, groups = _image(builder, node), node.weights(1), node.attribute("group", 1)
    require(weights.ndim == node.view().rank, "its weights do not fit its input")
    weights = weights.reshape(_as_2d(weights.shape))
    filters, depth = weights.shape[:2]
    fits = depth * groups == x.shape[CHANNELS] and filters % groups == 0
    require(fits, "its weights do not fit its input")
    rows, columns = _extents(node, x, weights.shape[2:])
    output = new_view((x.shape[0], filters, rows.outputs, columns.outputs))
    _convolve(builder, output, x, weights, _bias(node, filters), rows.sweep, columns.sweep)
    return _like_input(builder, node, output)


def _phases(sweep: Sweep, outputs: int) -> list[tuple[range, list[int], Sweep]]:
    """Split one axis of a transposed convolution by the remainder of its output positions.

    The positions with one remainder are an ordinary convolution of stride 1. Returns those
    positions, the taps that reach them, and that convolution's sweep.
    """
    phases = []
    for phase in range(min(sweep.stride, outputs)):
        reach = {tap: phase + sweep.pad - tap * sweep.dilation for tap in range(sweep.taps)}
        taps = [tap for tap in reversed(reach) if reach[tap] % sweep.stride == 0]
        dilation = sweep.dilation // math.gcd(sweep.stride, sweep.dilation)
        pad = -reach[taps[0]] // sweep.stride if taps else 0
        positions = range(phase, outputs, sweep.stride)
        phases.append((positions, taps, Sweep(len(taps), 1, dilation, pad)))
    return phases


def conv_transpose(builder: GraphBuilder, node: Node) -> View:
    x, weights, groups = _image(builder, node), node.weights(1), node.attribute("group", 1)
    fits = weights.ndim == node.view().rank and len(weights) == x.shape[CHANNELS]
    require(fits and groups > 0, "its weights do not fit its input")
    channels, per_group, *taps = _as_2d(weights.shape)
    weights = weights.reshape(groups, channels // groups, per_group, *taps).swapaxes(1, 2)
    weights = weights.reshape(groups * per_group, channels // groups, *taps)
    bias = _bias(node, len(weights))

    auto_pad, sizes, phases = node.attribute("auto_pad") or "NOTSET", [], []
    extras = _per_axis(node, "output_padding", 0)
    stated = node.attribute("output_shape")
    wanted = _as_2d([1, 1, *stated[2 - node.view().rank :]])[2:] if stated else (None, None)
    axes = zip(x.shape[2:], *_sweeps(node, taps), extras, wanted, strict=True)
    for size, sweep, after, extra, outputs in axes:
        require(sweep.stride**2 <= _MAX_PHASES, "its stride is too large")
        full = (size - 1) * sweep.stride + _span(sweep) + extra
        if outputs is None and auto_pad in ("SAME_UPPER", "SAME_LOWER"):
            outputs = size * sweep.stride
        if outputs is not None:
            require(full >= outputs, "its automatic padding is ambiguous")
            before, after = _split_padding(full - outputs, auto_pad)
            sweep = sweep._replace(pad=before)
        else:
            plain = auto_pad == "NOTSET" or not (sweep.pad or after)
            require(plain, "its automatic padding is ambiguous")
        sizes.append(full - sweep.pad - after)
        phases.append(_phases(sweep, sizes[-1]))

    output = new_view((x.shape[0], len(weights), *sizes))
    for (ys, row_taps, rows), (xs, column_taps, columns) in itertools.product(*phases):
        part = builder.slice(builder.slice(output, 2, ys), 3, xs)
        if row_taps and column_taps:
            chosen = weights[:, :, row_taps][:, :, :, column_taps]
            _convolve(builder, part, x, chosen, bias, rows, columns)
        else:
            builder.assign(part, Load(constant_view(bias[:, None, None])))
    return _like_input(builder, node, output)


def _taps_inside(extent: _Extent, size: int, with_padding: bool) -> Array:
    """How many of the window's taps count, at each output position."""
    taps, stride, dilation, pad = extent.sweep
    positions = np.arange(extent.outputs)[:, None] * stride + np.arange(taps) * dilation - pad
    low, high = (-pad, size + extent.pad_after) if with_padding else (0, size)
    return np.asarray(((positions >= low) & (positions < high)).sum(axis=1))


def _covers_input(node: Node, x: View, taps: Sequence[int], round_up: bool) -> bool:
    """Whether a pool has one window, with the whole input in it and no padding."""
    is_plain = (
        node.attribute("auto_pad", "NOTSET") in ("NOTSET", "VALID")
        and not any(_per_axis(node, "pads", 0, per_axis=2))
        and _per_axis(node, "dilations", 1) == [1, 1]
    )
    node.attribute("count_include_pad")  # there is no padding to count
    return is_plain and all(
        count == size or (round_up and size < count < size + stride)
        for count, size, stride in zip(
            taps, x.shape[2:], _per_axis(node, "strides", 1), strict=True
        )
    )


def pool(builder: GraphBuilder, node: Node) -> View:
    x, is_average = _image(builder, node), node.op_type == "AveragePool"
    node.attribute("storage_order")  # it is for the indices, which are not compiled
    taps, round_up = _per_axis(node, "kernel_shape", 1), bool(node.attribute("ceil_mode"))
    if _covers_input(node, x, taps, round_up):
        whole = mean(builder, x, (2, 3)) if is_average else builder.reduce("maximum", x, (2, 3))
        return _like_input(builder, node, whole)
    rows, columns = _extents(node, x, taps, round_up)
    axes = list(zip((rows, columns), x.shape[2:], strict=True))
    require(all(_taps_inside(*axis, False).all() for axis in axes), "a window is all padding")
    output = new_view((*x.shape[:2], rows.outputs, columns.outputs))
    function = "add" if is_average else "maximum"
    builder.add(Pool, output, x, function=function, rows=rows.sweep, columns=columns.sweep)
    if is_average:
        with_padding = bool(node.attribute("count_include_pad"))
        counts = np.outer(*(_taps_inside(*axis, with_padding) for axis in axes))
        scale = Load(constant_view((1 / counts).astype(np.float32)))
        output = builder.compute(Load(output) * scale)
    return _like_input(builder, node, output)


RULES: dict[str, Rule] = {
    "AveragePool": pool,
    "Conv": conv,
    "ConvTranspose": conv_transpose,
    "MaxPool": pool,
}
