"""Seeded random graphs of the operators that the compiler takes, with awkward shapes."""

import math

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from evo.compiler.errors import UnsupportedError
from tests.compiler.harness import lowered, reference
from tests.compiler.random_decisions import DECIDING_STEPS

CHANNELS = 1, 2, 3, 4, 5, 8, 12, 16, 17, 24, 31, 32, 48, 67, 80
SIDES = 1, 1, 2, 3, 5, 7, 8, 12, 15, 20, 33
ACTIVATIONS = (
    *("Relu", "Sigmoid", "Tanh", "HardSwish", "HardSigmoid", "LeakyRelu", "Elu", "Selu"),
    *("Softplus", "Mish", "Gelu", "Erf", "Abs", "Neg", "Sin", "Cos"),
)
MOST_ELEMENTS = 60_000


class RandomGraph:
    """Grows a node at a time. onnxruntime finds each shape, and a refused step is undone."""

    def __init__(self, seed, steps=None, length=5):
        self.random = np.random.default_rng(seed)
        self.nodes, self.constants = [], []
        shape = self.pick(1, 1, 1, 2, 3), self.pick(*CHANNELS), *self.picks(2, *SIDES)
        self.is_nhwc = self.chance(0.4) and math.prod(shape) <= MOST_ELEMENTS
        shape = (shape[0], *shape[2:], shape[1]) if self.is_nhwc else shape
        self.feed = {"x": self.random.normal(size=shape).astype(np.float32)}
        self.shapes = {"x": shape}
        if self.is_nhwc:
            self.grow(lambda _, x: self.add("Transpose", x, perm=[0, 3, 1, 2]), "x")
        wanted = len(self.shapes) + length
        for _ in range(20 * length):
            if len(self.shapes) < wanted:
                names = list(self.shapes)[self.is_nhwc :]
                source = names[-1] if self.chance(0.8) else self.pick(*names)
                self.grow(self.pick(*(steps or STEPS)), source)
        read = {name for node in self.nodes for name in node.input}
        made = list(self.shapes)[1:]
        self.model = self.build([name for name in made if name not in read or self.chance(0.1)])

    def grow(self, step, source):
        sizes = len(self.nodes), len(self.constants)
        try:
            name = step(self, source)
            model = self.build([name])
            # The compiler goes first, since onnxruntime can crash on what it should refuse.
            if lowered(model).outputs[name].size <= MOST_ELEMENTS:
                self.shapes[name] = reference(model, self.feed)[name].shape
                return
        except (UnsupportedError, ValueError, IndexError, ZeroDivisionError):
            pass
        except Exception as error:
            if "onnxruntime" not in type(error).__module__:
                raise
        del self.nodes[sizes[0] :], self.constants[sizes[1] :]

    def build(self, outputs):
        x = helper.make_tensor_value_info("x", TensorProto.FLOAT, self.shapes["x"])
        ends = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs]
        graph = helper.make_graph(self.nodes, "random", [x], ends, self.constants)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)], ir_version=10)

    def add(self, op, *inputs, outputs=1, **attributes):
        names = []
        for value in inputs:
            if not isinstance(value, str):
                array = np.asarray(value)
                array = array.astype(np.float32) if array.dtype == float else array
                self.constants.append(numpy_helper.from_array(array, f"c{len(self.constants)}"))
            names.append(value if isinstance(value, str) else self.constants[-1].name)
        results = [f"t{len(self.nodes)}_{number}" for number in range(outputs)]
        self.nodes.append(helper.make_node(op, names, results, **attributes))
        return results[0] if outputs == 1 else results

    def pick(self, *options):
        return options[self.random.integers(len(options))]

    def picks(self, count, *options):
        return [self.pick(*options) for _ in range(count)]

    def chance(self, probability):
        return bool(self.random.random() < probability)

    def weights(self, *shape):
        return self.random.normal(size=shape) / math.sqrt(math.prod(shape[1:]))

    def axis(self, x):
        return int(self.random.integers(len(self.shapes[x])))

    def divisor(self, number):
        return self.pick(*(n for n in range(1, number + 1) if number % n == 0))

    def window(self, x):
        count = len(self.shapes[x]) - 2
        return {
            "kernel_shape": self.picks(count, 1, 2, 3, 3, 5),
            "strides": self.picks(count, 1, 1, 2, 3),
            "dilations": self.picks(count, 1, 1, 1, 2, 4),
            "pads": self.picks(2 * count, 0, 0, 1, 1, 2, 4),
        }


def conv(graph, x):
    channels, window = graph.shapes[x][1], graph.window(x)
    groups = graph.pick(1, 1, channels, graph.divisor(channels))
    filters = graph.pick(*CHANNELS) if groups == 1 else groups * graph.pick(1, 1, 2, 3, 8)
    weights = graph.weights(filters, channels // groups, *window["kernel_shape"])
    if graph.chance(0.15):
        window |= {"pads": None, "auto_pad": graph.pick("SAME_UPPER", "SAME_LOWER", "VALID")}
    bias = [graph.weights(filters)] * graph.chance(0.7)
    return graph.add("Conv", x, weights, *bias, group=groups, **window)


def usual_conv(graph, x):
    """The shapes that have kernels of their own: pointwise, and 3x3 of stride 1."""
    filters, size = graph.pick(*CHANNELS), graph.pick(1, 3)
    weights = graph.weights(filters, graph.shapes[x][1], size, size)
    pads = graph.picks(4, 0, 1, 1, 1, 2) if size == 3 else [0] * 4
    return graph.add("Conv", x, weights, graph.weights(filters), pads=pads)


def conv_transpose(graph, x):
    channels, window = graph.shapes[x][1], graph.window(x)
    groups, per_group = graph.pick(1, 1, graph.divisor(channels)), graph.pick(1, 2, 5, 16)
    weights = graph.weights(channels, per_group, *window["kernel_shape"])
    window["output_padding"] = [graph.pick(0, stride - 1) for stride in window["strides"]]
    if graph.chance(0.3):
        window |= {"pads": None, "auto_pad": graph.pick("SAME_UPPER", "SAME_LOWER", "VALID")}
    elif graph.chance(0.3):
        sides = zip(graph.shapes[x][2:], window["strides"], strict=True)
        window |= {"pads": None, "output_shape": [side * stride for side, stride in sides]}
    bias = graph.weights(groups * per_group)
    return graph.add("ConvTranspose", x, weights, bias, group=groups, **window)


def average_pool(graph, x):
    settings = {"ceil_mode": graph.pick(0, 1), "count_include_pad": graph.pick(0, 1)}
    return graph.add("AveragePool", x, **graph.window(x), **settings)


def max_pool(graph, x):
    return graph.add("MaxPool", x, **graph.window(x), ceil_mode=graph.pick(0, 1))


def activation(graph, x):
    if graph.chance(0.2):
        return graph.add("Mul", x, graph.add("Sigmoid", x))
    if graph.chance(0.2):
        return graph.add("PRelu", x, graph.weights(graph.shapes[x][1], 1, 1))
    if graph.chance(0.15):
        positive = graph.add("Add", graph.add("Abs", x), 0.5)
        exponent = graph.pick(None, -2.0, -0.5, 0.3, 2.2, 4.0)
        return graph.add("Pow", positive, exponent) if exponent else graph.add("Log", positive)
    if graph.chance(0.1):
        return graph.add("Clip", x, -0.5, 1.0)
    return graph.add(graph.pick(*ACTIVATIONS), x)


def arithmetic(graph, x):
    shape = graph.shapes[x]
    if graph.chance(0.5):
        other = graph.pick(*(name for name in graph.shapes if graph.shapes[name] == shape))
    else:
        sizes = [size if graph.chance(0.5) else 1 for size in shape]
        other = graph.random.normal(size=sizes[graph.axis(x) :])
    return graph.add(graph.pick("Add", "Sub", "Mul"), *graph.pick((x, other), (other, x)))


def squeeze_and_excite(graph, x):
    channels = graph.shapes[x][1]
    mean = graph.add("GlobalAveragePool", x)
    gate = graph.add("Conv", mean, graph.weights(channels, channels, 1, 1))
    return graph.add("Mul", x, graph.add("HardSigmoid", gate))


def concat(graph, x):
    axis = graph.pick(1, graph.axis(x))

    def without_axis(name):
        return [size for number, size in enumerate(graph.shapes[name]) if number != axis]

    fitting = [name for name in graph.shapes if without_axis(name) == without_axis(x)]
    return graph.add("Concat", x, *graph.picks(graph.pick(1, 2), *fitting), axis=axis)


def split(graph, x):
    axis = graph.pick(1, graph.axis(x))
    first = int(graph.random.integers(1, graph.shapes[x][axis]))
    parts = graph.add("Split", x, [first, graph.shapes[x][axis] - first], axis=axis, outputs=2)
    if graph.chance(0.5):
        return graph.add("Concat", *parts, graph.add("Neg", parts[1]), axis=axis)
    return graph.pick(*parts)


def slice_(graph, x):
    start, end = graph.picks(2, -99, -3, -1, 0, 0, 1, 2, 5, 99)
    return graph.add("Slice", x, [start], [end], [graph.axis(x)], [graph.pick(1, 1, 2, 3, -1, -2)])


def gather(graph, x):
    axis = graph.axis(x)
    size = graph.shapes[x][axis]
    indices = graph.random.integers(-size, size, graph.pick((), (3,), (12,)))
    return graph.add("Gather", x, indices, axis=axis)


def shuffle(graph, x):
    batch, channels, *rest = graph.shapes[x]
    groups = graph.add("Reshape", x, [batch, graph.divisor(channels), -1, *rest])
    swapped = graph.add("Transpose", groups, perm=[0, 2, 1, *range(3, 3 + len(rest))])
    return graph.add("Reshape", swapped, [0, -1, *rest])


def reshape(graph, x):
    left, shape = math.prod(graph.shapes[x]), []
    for _ in range(graph.pick(1, 2, 3, 3)):
        shape.append(graph.divisor(left))
        left //= shape[-1]
    return graph.add("Reshape", x, [*shape, left])


def transpose(graph, x):
    return graph.add("Transpose", x, perm=graph.random.permutation(len(graph.shapes[x])).tolist())


def depth_and_space(graph, x):
    if graph.chance(0.5):
        return graph.add("SpaceToDepth", x, blocksize=graph.pick(2, 3))
    return graph.add("DepthToSpace", x, blocksize=2, mode=graph.pick("DCR", "CRD"))


def pad(graph, x):
    mode = graph.pick("constant", "constant", "edge", "reflect")
    amounts = (0, 0, 0, 1, 2, -1) if mode == "constant" else (0, 0, 1)
    return graph.add("Pad", x, graph.picks(2 * len(graph.shapes[x]), *amounts), 0.5, mode=mode)


def resize(graph, x):
    settings = {
        "mode": graph.pick("nearest", "linear", "cubic"),
        "nearest_mode": graph.pick("floor", "ceil", "round_prefer_floor", "round_prefer_ceil"),
        "coordinate_transformation_mode": graph.pick(
            "half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel"
        ),
    }
    if graph.chance(0.5):
        scales = [1.0, 1.0, *graph.picks(2, 0.5, 1.0, 1.5, 2.0, 2.0, 3.0)]
        return graph.add("Resize", x, "", scales, **settings)
    sizes = [*graph.shapes[x][:2], *graph.picks(2, *SIDES)]
    return graph.add("Resize", x, "", "", sizes, **settings)


def mean_or_sum(graph, x):
    axes = sorted({graph.axis(x), graph.axis(x)})
    op = graph.pick("ReduceMean", "ReduceSum", "ReduceL1", "ReduceL2", "ReduceSumSquare")
    return graph.add(op, x, axes, keepdims=graph.pick(0, 1, 1))


def extreme(graph, x):
    if graph.chance(0.3):
        return graph.add(graph.pick("Max", "Min"), x, graph.weights(graph.shapes[x][-1]))
    return graph.add(graph.pick("ReduceMax", "ReduceMin"), x, [graph.axis(x)])


def softmax(graph, x):
    return graph.add(graph.pick("Softmax", "Softmax", "LogSoftmax"), x, axis=graph.axis(x))


def normalisation(graph, x):
    shape = graph.shapes[x]
    if graph.chance(0.3):
        op = graph.pick("LayerNormalization", "RMSNormalization")
        return graph.add(op, x, graph.weights(shape[-1]), epsilon=0.1)
    if graph.chance(0.15):
        apart = graph.add("Add", graph.add("Abs", x), 0.5)
        return graph.add("LpNormalization", apart, axis=graph.axis(x), p=graph.pick(1, 2))
    scale, bias, mean = (graph.weights(shape[1]) for _ in range(3))
    if graph.chance(0.3):
        groups = graph.divisor(shape[1])
        return graph.add("GroupNormalization", x, scale, bias, num_groups=groups, epsilon=0.1)
    if graph.chance(0.5):
        return graph.add("InstanceNormalization", x, scale, bias, epsilon=0.1)
    return graph.add("BatchNormalization", x, scale, bias, mean, 1 + abs(mean))


def matrix_product(graph, x):
    *outer, depth = graph.shapes[x]
    weights = graph.weights(graph.pick(*CHANNELS), depth)
    if graph.chance(0.3):
        swapped = [*range(len(outer) - 1), len(outer), len(outer) - 1]
        return graph.add("MatMul", x, graph.add("Transpose", x, perm=swapped))
    if graph.chance(0.5):
        rows = graph.add("Flatten", x, axis=len(outer))
        return graph.add("Gemm", rows, weights, weights[:, 0], transB=1, alpha=0.5, beta=2.0)
    return graph.add("MatMul", x, weights[0] if graph.chance(0.2) else weights.T)


def einsum(graph, x):
    own = "abcdefgh"[: len(graph.shapes[x])]
    sizes = dict(zip(own, graph.shapes[x], strict=True)) | {"z": graph.pick(*CHANNELS)}

    def some_of(letters):
        return "".join(graph.random.permutation([*letters])[: graph.pick(1, 2, 3, 4)])

    labels = some_of(sizes)
    other = graph.weights(*map(sizes.get, labels))
    if graph.chance(0.3):
        labels, other = own, x
    result = some_of(sorted({*own, *labels}))
    return graph.add("Einsum", x, other, equation=f"{own},{labels}->{result}")


def tile(graph, x):
    return graph.add("Tile", x, graph.picks(len(graph.shapes[x]), 1, 1, 2, 3))


def running_sum(graph, x):
    settings = {"exclusive": graph.pick(0, 1), "reverse": graph.pick(0, 1)}
    return graph.add("CumSum", x, graph.axis(x), **settings)


def triangle(graph, x):
    return graph.add("Trilu", x, graph.pick(-2, 0, 1), upper=graph.pick(0, 1))


def attention(graph, x):
    """Self-attention or attention to other keys, with a bias, a mask or huge scores."""
    *outer, tokens, depth = graph.shapes[x]
    swapped, count = [*range(len(outer)), len(outer) + 1, len(outer)], graph.pick(tokens, 1, 6, 150)
    keys = x if count == tokens else graph.add("MatMul", graph.weights(count, tokens), x)
    values = graph.add("MatMul", keys, graph.weights(graph.pick(*CHANNELS), depth).T)
    scores = graph.add("MatMul", graph.add("Tanh", x), graph.add("Transpose", keys, perm=swapped))
    scores = graph.add("Div", scores, float(depth))
    shape = [size if graph.chance(0.7) else 1 for size in (*outer, tokens, count)]
    hidden = graph.random.random(shape) < 0.4
    hidden[..., 0, :] = True  # a whole row
    match graph.pick("plain", "bias", "huge", "lowest", "infinite"):
        case "bias":
            scores = graph.add("Add", scores, graph.random.normal(size=shape))
        case "huge":
            scores = graph.add("Add", scores, graph.random.normal(size=shape) * 1e30)
        case "lowest":
            scores = graph.add("Add", scores, hidden * np.finfo("f").min)
        case "infinite":
            weights = graph.add("Softmax", graph.add("Where", hidden, -np.inf, scores))
            weights = graph.add("Where", graph.add("IsNaN", weights), 0.0, weights)
            return graph.add("MatMul", weights, values)
    return graph.add("MatMul", graph.add("Softmax", scores), values)


def written_out_normalisation(graph, x):
    axes = [graph.axis(x)]
    centred = graph.add("Sub", x, graph.add("ReduceMean", x, axes)) if graph.chance(0.7) else x
    variance = graph.add("ReduceMean", graph.add("Pow", centred, 2.0), axes)
    return graph.add("Div", centred, graph.add("Sqrt", graph.add("Add", variance, 0.1)))


# onnxruntime's own result for a NaN or an infinity in the remaining steps depends on where it lies.
WELL_DEFINED_ON_NAN = (
    *(conv, usual_conv, usual_conv, average_pool, arithmetic, squeeze_and_excite, concat, split),
    *(slice_, gather, shuffle, reshape, transpose, depth_and_space, pad, mean_or_sum),
    matrix_product,
)
STEPS = (
    *(*WELL_DEFINED_ON_NAN, conv, conv, usual_conv, conv_transpose, max_pool, arithmetic, concat),
    *(activation, activation, activation, resize, extreme, softmax, normalisation),
    *(einsum, tile, running_sum, triangle, *DECIDING_STEPS),
    *(attention, written_out_normalisation),
)
