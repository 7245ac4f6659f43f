"""Rules for the operators that find places in a tensor, or read it at places that vary."""

import math

import numpy as np

from evo.compiler.encodings import EXACT_INTEGERS
from evo.compiler.errors import require
from evo.compiler.expressions import Expression, Load, Number, apply
from evo.compiler.lowering.graph_builder import GraphBuilder, constant_view, new_view
from evo.compiler.lowering.node import Node, Rule, axis_of
from evo.compiler.operations import GridSample, Lookup, Ranking
from evo.compiler.views import INDEX, View

_MAX_GATHER_SLICES = 8


def _look_up(builder: GraphBuilder, x: View, indices: View, axis: int) -> View:
    """Index one axis. Along the others, the tensor and the indices broadcast."""
    require(indices.tensor.dtype.name in ("int32", "int64"), "its indices are not integers")
    before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    shape = np.broadcast_shapes((*before, 1, *after), indices.shape)
    x = builder.strided(x).broadcast((*shape[:axis], size, *shape[axis + 1 :]))
    indices = builder.strided(indices).broadcast(shape)
    return builder.add(Lookup, new_view(shape, x.tensor.dtype), x, indices, axis=axis)


def gather(builder: GraphBuilder, node: Node) -> View:
    x = node.any_view(0)
    axis = axis_of(node.attribute("axis", 0), x.rank)
    if node.is_constant(1):
        shape, taken = node.constant(1).shape, _gather_constants(builder, node, axis)
    else:
        indices = node.any_view(1)
        column = builder.reshape(indices, (indices.size, *[1] * (x.rank - axis - 1)))
        shape, taken = indices.shape, _look_up(builder, x, column, axis)
    return builder.reshape(taken, (*x.shape[:axis], *shape, *x.shape[axis + 1 :]))


def _gather_constants(builder: GraphBuilder, node: Node, axis: int) -> View:
    x, indices = node.any_view(0), node.constant(1)
    positions = np.where(indices < 0, indices + x.shape[axis], indices).ravel()
    runs = np.split(positions, np.flatnonzero(np.diff(positions) != 1) + 1)
    if len(runs) > _MAX_GATHER_SLICES:
        return builder.take(x, axis, positions[:, None])
    parts = [builder.slice(x, axis, range(int(run[0]), int(run[-1]) + 1)) for run in runs]
    return builder.concatenate(parts, axis) if len(parts) > 1 else parts[0]


def gather_elements(builder: GraphBuilder, node: Node) -> View:
    x, indices = node.any_view(0), node.any_view(1)
    require(x.rank == indices.rank, "its shapes do not fit")
    axis = axis_of(node.attribute("axis", 0), x.rank)
    for other, size in enumerate(indices.shape):
        x = x if other == axis else builder.slice(x, other, range(size))
    return _look_up(builder, x, indices, axis)


def gather_nd(builder: GraphBuilder, node: Node) -> View:
    """Turn each row of coordinates into one index, and flatten the axes that they are for."""
    x, indices, first = node.any_view(0), node.any_view(1), node.attribute("batch_dims", 0)
    end = first + indices.shape[-1]
    fits = 0 <= first < indices.rank and end <= x.rank and x.shape[:first] == indices.shape[:first]
    require(fits, "its shapes do not fit")
    batch, entries = math.prod(x.shape[:first]), math.prod(x.shape[first:end])
    require(entries <= EXACT_INTEGERS, "its input is too long to index")
    rows = builder.reshape(indices, (batch, math.prod(indices.shape[first:-1]), end - first))
    flat: Expression = Number(0)
    for column, size in enumerate(x.shape[first:end]):
        given = Load(builder.slice(rows, 2, range(column, column + 1)))
        index = apply("if_negative", given, given + size, given)
        is_inside = apply("less", index, size) * apply("less", -1, index)
        flat = flat * size + apply("where", is_inside, index, math.nan)  # no integer holds a NaN
    table = builder.reshape(x, (batch, entries, math.prod(x.shape[end:])))
    taken = _look_up(builder, table, builder.compute(flat, INDEX), 1)
    return builder.reshape(taken, (*indices.shape[:-1], *x.shape[end:]))


def scatter_nd(builder: GraphBuilder, node: Node) -> View:
    """Exporters write an assignment to a slice so. Each entry is taken from the old or the new."""
    x, indices, updates = node.any_view(0), node.constant(1), node.any_view(2)
    require(node.attribute("reduction", "none") == "none", "it combines the old and new values")
    indexed, rest = x.shape[: indices.shape[-1]], x.shape[indices.shape[-1] :]
    require(updates.shape == (*indices.shape[:-1], *rest), "its shapes do not fit")
    rows = indices.reshape(-1, len(indexed))
    places = np.ravel_multi_index(tuple(np.where(rows < 0, rows + indexed, rows).T), indexed)
    sources = np.arange(math.prod(indexed))
    sources[places] = len(sources) + np.arange(len(places))
    both = [builder.reshape(y, (y.size // math.prod(rest), *rest)) for y in (x, updates)]
    return builder.reshape(builder.take(builder.concatenate(both, 0), 0, sources[:, None]), x.shape)


def grid_sample(builder: GraphBuilder, node: Node) -> View:
    image, grid = node.view(0), node.view(1)
    require(image.rank == grid.rank == 4, "it samples something other than an image")
    require((grid.shape[0], grid.shape[3]) == (image.shape[0], 2), "its shapes do not fit")
    require(max(image.shape) <= EXACT_INTEGERS, "its input is too long to index")
    mode, padding = node.attribute("mode", "linear"), node.attribute("padding_mode", "zeros")
    require(mode in ("bilinear", "linear", "nearest"), "it is neither linear nor nearest")
    require(padding in ("zeros", "border"), "it pads with neither zeros nor the border")
    settings = {
        "aligns_corners": bool(node.attribute("align_corners")),
        "is_nearest": mode == "nearest",
        "repeats_border": padding == "border",
    }
    output = new_view((*image.shape[:2], *grid.shape[1:3]))
    return builder.add(GridSample, output, image, grid, **settings)


def top_k(builder: GraphBuilder, node: Node) -> tuple[View, View]:
    x, [count] = node.any_view(0), node.numbers("k", 1) or [0]
    axis = axis_of(node.attribute("axis", -1), x.rank)
    require(node.attribute("sorted", 1) or count == 1, "its order is up to the runtime")
    require(count <= x.shape[axis] <= EXACT_INTEGERS, "its input is too short or too long")
    scores = x if node.attribute("largest", 1) else builder.compute(Load(x) * -1)
    rows = scores.move_axis(axis, -1)
    places = builder.add(Ranking, new_view((*rows.shape[:-1], count), INDEX), rows)
    places = places.move_axis(-1, axis)
    return _look_up(builder, x, places, axis), places


def arg_extreme(builder: GraphBuilder, node: Node) -> View:
    """Find the extreme value, and then the first or the last place that has it."""
    x = node.any_view(0)
    axis = axis_of(node.attribute("axis", 0), x.rank)
    require(x.shape[axis] <= EXACT_INTEGERS, "its input is too long to index")
    extreme = builder.reduce("maximum" if node.op_type == "ArgMax" else "minimum", x, [axis])
    places = np.arange(x.shape[axis], dtype=np.float32).reshape(-1, *[1] * (x.rank - axis - 1))
    is_last = node.attribute("select_last_index")
    # Nothing equals a NaN, which leaves an infinity. The code gives up on storing that.
    pick, nowhere = ("maximum", -math.inf) if is_last else ("minimum", math.inf)
    is_extreme = apply("equal", Load(x), Load(extreme))
    found = builder.compute(apply("where", is_extreme, Load(constant_view(places)), nowhere))
    place = builder.reduce(pick, found, [axis], INDEX)
    if node.attribute("keepdims", 1):
        return place
    return builder.reshape(place, (*x.shape[:axis], *x.shape[axis + 1 :]))


RULES: dict[str, Rule] = {
    "ArgMax": arg_extreme,
    "ArgMin": arg_extreme,
    "Gather": gather,
    "GatherElements": gather_elements,
    "GatherND": gather_nd,
    "GridSample": grid_sample,
    "ScatterND": scatter_nd,
    "TopK": top_k,
}
