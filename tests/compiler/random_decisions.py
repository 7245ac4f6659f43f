"""Steps of random graphs that compare, rank and index. Each gives floats in the end.

They decide from the graph's input, or from values rounded to a coarse grid, so that onnxruntime
and the compiled code decide alike, and ties are common.
"""

import numpy as np
from onnx import TensorProto

COMPARISONS = "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"


def levels(graph, shape):
    """Small whole numbers of a given shape, as floats, taken from the graph's input."""
    places = graph.random.integers(graph.feed["x"].size, size=shape)
    taken = graph.add("Gather", graph.add("Reshape", "x", [-1]), places)
    return graph.add(graph.pick("Round", "Floor", "Ceil"), graph.add("Mul", taken, 4.0))


def integers(graph, shape):
    kind = graph.pick(TensorProto.INT64, TensorProto.INT32)
    whole = graph.add("Cast", graph.add("Mul", levels(graph, shape), 2.75), to=kind)
    return graph.add("Cast", whole, to=TensorProto.INT64)


def indices(graph, shape, size):
    """Valid ones, of which some count from the end."""
    return graph.add("Mod", integers(graph, shape), size, fmod=graph.pick(0, 1))


def floats(graph, name):
    return graph.add("Cast", name, to=TensorProto.FLOAT)


def broadcastable(graph, x):
    return [size if graph.chance(0.7) else 1 for size in graph.shapes[x][graph.axis(x) :]]


def integer_arithmetic(graph, x):
    one, other = (integers(graph, broadcastable(graph, x)) for _ in range(2))
    total = graph.add(graph.pick("Add", "Sub", "Mul", "Max", "Min"), one, other)
    total = graph.add(graph.pick("Div", "Mod"), total, graph.pick(-7, -2, 3, 80))
    if graph.chance(0.3):
        total = graph.add(graph.pick("ReduceSum", "ReduceMax"), total, [-1])
    return graph.add("Add", x, floats(graph, graph.add(graph.pick("Abs", "Neg", "Sign"), total)))


def where(graph, x):
    def comparison():
        make = graph.pick(levels, integers)
        sides = (make(graph, broadcastable(graph, x)) for _ in range(2))
        return graph.add(graph.pick(*COMPARISONS), *sides)

    mask = graph.add(graph.pick("And", "Or", "Xor"), comparison(), graph.add("Not", comparison()))
    if graph.chance(0.3):
        return graph.add("Mul", x, floats(graph, mask))
    return graph.add("Where", mask, x, graph.pick(-2.0, graph.weights(graph.shapes[x][-1])))


def top_k(graph, x):
    shape, axis = graph.shapes[x], graph.axis(x)
    count = int(graph.random.integers(shape[axis])) + 1
    settings = {"axis": axis, "largest": graph.pick(0, 1, 1), "outputs": 2}
    best, places = graph.add("TopK", levels(graph, shape), [count], **settings)
    return graph.add("Add", graph.add("GatherElements", x, places, axis=axis), best)


def arg_extreme(graph, x):
    settings = {"axis": graph.axis(x), "select_last_index": graph.pick(0, 1)}
    place = graph.add(graph.pick("ArgMax", "ArgMin"), levels(graph, graph.shapes[x]), **settings)
    return graph.add("Add", x, floats(graph, place))


def gather_by_variable(graph, x):
    shape, axis = graph.shapes[x], graph.axis(x)
    if graph.chance(0.5):
        places = indices(graph, graph.pick((), (5,), (2, 3)), shape[axis])
        return graph.add("Gather", x, places, axis=axis)
    if graph.chance(0.3):
        return graph.add("GatherND", x, indices(graph, (4, axis + 1), min(shape[: axis + 1])))
    column = [7 if each == axis else 1 for each in range(len(shape))]
    repeats = [1 if each == axis else size for each, size in enumerate(shape)]
    places = graph.add("Tile", indices(graph, column, shape[axis]), repeats)
    return graph.add("GatherElements", x, places, axis=axis)


def scatter(graph, x):
    shape = graph.shapes[x]
    places = np.argwhere(graph.random.random(shape[: graph.axis(x) + 1]) < 0.5)
    return graph.add(
        "ScatterND", x, places, levels(graph, (len(places), *shape[places.shape[1] :]))
    )


def grid_sample(graph, x):
    points = levels(graph, (graph.shapes[x][0], *graph.picks(2, 1, 3, 10), 2))
    settings = {
        "mode": graph.pick("linear", "linear", "nearest"),
        "padding_mode": graph.pick("zeros", "border"),
        "align_corners": graph.pick(0, 1),
    }
    return graph.add("GridSample", x, graph.add("Mul", points, graph.pick(0.2, 0.25)), **settings)


DECIDING_STEPS = (
    *(integer_arithmetic, where, top_k, arg_extreme),
    *(gather_by_variable, scatter, grid_sample),
)
