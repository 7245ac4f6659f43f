"""Rules for the operators that only rearrange values. Most of them just return another view."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from evo.compiler.errors import require
from evo.compiler.expressions import Load, Number
from evo.compiler.lowering.graph_builder import GraphBuilder, new_view
from evo.compiler.lowering.node import Node, Rule, axis_of
from evo.compiler.views import View


def identity(builder: GraphBuilder, node: Node) -> View:
    return node.any_view(0)


def reshape(builder: GraphBuilder, node: Node) -> View:
    x, sizes = node.any_view(0), node.constant(1).tolist()
    if not node.attribute("allowzero"):
        sizes = [size or x.shape[axis] for axis, size in enumerate(sizes)]
    if -1 in sizes:
        sizes[sizes.index(-1)] = x.size // -math.prod(sizes)
    return builder.reshape(x, sizes)


def flatten(builder: GraphBuilder, node: Node) -> View:
    x = node.any_view(0)
    rows = math.prod(x.shape[: node.attribute("axis", 1)])
    return builder.reshape(x, (rows, x.size // rows))


def squeeze(builder: GraphBuilder, node: Node) -> View:
    x = node.any_view(0)
    axes = node.numbers("axes", 1) or [axis for axis, size in enumerate(x.shape) if size == 1]
    dropped = {axis_of(axis, x.rank) for axis in axes}
    return builder.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in dropped])


def unsqueeze(builder: GraphBuilder, node: Node) -> View:
    x, axes = node.any_view(0), node.numbers("axes", 1) or []
    shape = list(x.shape)
    for axis in sorted(axis_of(axis, x.rank + len(axes)) for axis in axes):
        shape.insert(axis, 1)
    return builder.reshape(x, shape)


def transpose(builder: GraphBuilder, node: Node) -> View:
    x = node.any_view(0)
    return x.transpose(node.attribute("perm", range(x.rank)[::-1]))


def expand(builder: GraphBuilder, node: Node) -> View:
    x = node.any_view(0)
    return x.broadcast(np.broadcast_shapes(x.shape, tuple(node.constant(1).tolist())))


def repeat_each(builder: GraphBuilder, x: View, axis: int, times: int) -> View:
    """Repeat each element along an axis, as `np.repeat` does."""
    before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    column = builder.reshape(x, (*before, size, 1, *after))
    repeated = column.broadcast((*before, size, times, *after))
    return builder.reshape(repeated, (*before, size * times, *after))


def slice_(builder: GraphBuilder, node: Node) -> View:
    x, starts, ends = node.any_view(0), node.numbers("starts", 1), node.numbers("ends", 2)
    axes = node.numbers("axes", 3) or range(len(starts or []))
    steps = node.numbers("steps", 4) or [1] * len(axes)
    require(len({axis_of(axis, x.rank) for axis in axes}) == len(axes), "it repeats an axis")
    for axis, start, end, step in zip(axes, starts or [], ends or [], steps, strict=True):
        size = x.shape[axis]
        start = max(start, -size)  # ONNX clamps it to the first element, also when going backwards
        x = builder.slice(x, axis_of(axis, x.rank), range(size)[start:end:step])
    return x


def split(builder: GraphBuilder, node: Node) -> Sequence[View]:
    x = node.any_view(0)
    axis = axis_of(node.attribute("axis", 0), x.rank)
    size, count = x.shape[axis], node.attribute("num_outputs", node.output_count)
    part = math.ceil(size / count)
    sizes = node.numbers("split", 1) or [*[part] * (count - 1), size - part * (count - 1)]
    require(sum(sizes) == size and len(sizes) == node.output_count, "its parts do not add up")
    edges = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [builder.slice(x, axis, range(start, end)) for start, end in edges]


def concat(builder: GraphBuilder, node: Node) -> View:
    views = [node.any_view(position) for position in range(node.input_count)]
    return builder.concatenate(views, axis_of(node.attribute("axis"), views[0].rank))


def tile(builder: GraphBuilder, node: Node) -> View:
    x = node.any_view(0)
    pairs = list(zip(node.constant(1).tolist(), x.shape, strict=True))
    require(all(times > 0 for times, _ in pairs), "it makes an empty tensor")
    spaced = builder.reshape(x, [length for _, size in pairs for length in (1, size)])
    repeated = spaced.broadcast([length for pair in pairs for length in pair])
    return builder.reshape(repeated, [times * size for times, size in pairs])


def _channels_first(node: Node) -> bool:
    mode = node.attribute("mode", "DCR")
    require(mode in ("DCR", "CRD"), "its mode is unknown")
    return bool(mode == "CRD")


def depth_to_space(builder: GraphBuilder, node: Node) -> View:
    x, block = node.any_view(0), node.attribute("blocksize")
    batch, depth, height, width = x.shape
    channels = depth // block**2
    if _channels_first(node):
        blocks = builder.reshape(x, (batch, channels, block, block, height, width))
        blocks = blocks.transpose((0, 1, 4, 2, 5, 3))
    else:
        blocks = builder.reshape(x, (batch, block, block, channels, height, width))
        blocks = blocks.transpose((0, 3, 4, 1, 5, 2))
    return builder.reshape(blocks, (batch, channels, height * block, width * block))


def space_to_depth(builder: GraphBuilder, node: Node) -> View:
    x, block = node.any_view(0), node.attribute("blocksize")
    batch, channels, height, width = x.shape
    rows, columns = height // block, width // block
    blocks = builder.reshape(x, (batch, channels, rows, block, columns, block))
    blocks = blocks.transpose((0, 1, 3, 5, 2, 4) if _channels_first(node) else (0, 3, 5, 1, 2, 4))
    return builder.reshape(blocks, (batch, channels * block**2, rows, columns))


def pad(builder: GraphBuilder, node: Node) -> View:
    x, mode = node.any_view(0), node.attribute("mode", "constant")
    require(mode in ("constant", "edge", "reflect", "wrap"), "its mode is unknown")
    pads, [value] = node.numbers("pads", 1) or [], node.numbers("value", 2) or [0.0]
    axes = [axis_of(axis, x.rank) for axis in node.numbers("axes", 3) or range(x.rank)]
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        x = builder.slice(x, axis, range(max(0, -before), x.shape[axis] + min(0, after)))
        before, after, size = max(0, before), max(0, after), x.shape[axis]
        if not before and not after:
            continue
        padded = new_view(
            (*x.shape[:axis], before + size + after, *x.shape[axis + 1 :]), x.tensor.dtype
        )
        if mode != "constant":
            x = builder.take(x, axis, np.pad(np.arange(size), (before, after), mode)[:, None])
            continue
        builder.assign(builder.slice(padded, axis, range(before, before + size)), Load(x))
        for border in filter(None, (range(before), range(before + size, before + size + after))):
            builder.assign(builder.slice(padded, axis, border), Number(float(value)))
        x = padded
    return x


RULES: dict[str, Rule] = {
    "Concat": concat,
    "DepthToSpace": depth_to_space,
    "Expand": expand,
    "Flatten": flatten,
    "Identity": identity,
    "Pad": pad,
    "Reshape": reshape,
    "Slice": slice_,
    "SpaceToDepth": space_to_depth,
    "Split": split,
    "Squeeze": squeeze,
    "Tile": tile,
    "Transpose": transpose,
    "Unsqueeze": unsqueeze,
}
