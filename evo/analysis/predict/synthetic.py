"""Small networks that each repeat one kind of layer, at sizes that no well-known network has.

Each starts from four channels and ends in an average, as a real network does. So its time is that
of its layers, and not of moving or rearranging a large input and output.
"""

import math
from collections.abc import Iterator, Mapping

import numpy as np
from onnx import ModelProto, TensorProto, helper, numpy_helper, parser

from evo.graph.layers import Shape

ANCHORS = ("deep", "pool", "product1", "product120", "tiny", "transfer")
"""Networks that are the only evidence for some number in a profile, so no fit can do without."""

_DEPTH = 6
_RELU = "{y} = Relu({x}_c)"


def networks() -> Iterator[tuple[str, ModelProto]]:
    """Yield each calibration network with its name."""
    for channels, side in (24, 88), (48, 44), (112, 24), (336, 8):
        yield f"conv{channels}", _convolutions(channels, side, 3)
    yield "large96", _convolutions(96, 14, 5)
    for channels, side in (16, 136), (48, 88), (176, 30), (832, 8):
        yield f"pointwise{channels}", _convolutions(channels, side, 1)
    for channels, side in (32, 104), (112, 44), (400, 18):
        yield f"depthwise{channels}", _convolutions(channels, side, 3, groups=channels)
    yield "tiny", _convolutions(16, 4, 1)
    yield "deep", _convolutions(16, 4, 1, depth=80)
    for channels, side, size in (32, 384, 3), (64, 152, 7):
        text = f"a = Conv<strides=[2,2], pads={[size // 2] * 4}>(x, w)  b = Relu(a)"
        text += " y = GlobalAveragePool(b)"
        yield f"stem{size}", _network((1, 3, side, side), text, {"w": (channels, 3, size, size)})

    endings = {
        "add": "{x}_a = Add({x}_c, {x})  {y} = Relu({x}_a)",
        "swish": "{x}_s = Sigmoid({x}_c)  {y} = Mul({x}_c, {x}_s)",
        "pool": "{y} = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>({x}_c)",
        "join": "{x}_p, {x}_q = Split<axis=1>({x}_c)  {x}_j = Concat<axis=1>({x}_q, {x}_p)"
        "  {y} = Tanh({x}_j)",
    }
    for name, ending in endings.items():
        yield name, _convolutions(32, 76, 1, ending=ending)
    for rows, columns in (120, 384), (1, 1600):
        text = " ".join(f"t{n + 1} = MatMul(t{n}, w{n})" for n in range(_DEPTH))
        weights = {f"w{n}": (columns, columns) for n in range(_DEPTH)}
        text = f"t0 = Relu(x) {text} y = Relu(t{_DEPTH})"
        yield f"product{rows}", _network((rows, columns), text, weights)
    yield "transfer", _network((1, 400_000), "y = Relu(x)", {})


def _convolutions(
    channels: int, side: int, size: int, groups: int = 1, ending: str = _RELU, depth: int = _DEPTH
) -> ModelProto:
    """Repeat a convolution and `ending`, ONNX text that makes {y} from its result {x}_c and {x}."""
    step = f"{{x}}_c = Conv<pads={[size // 2] * 4}, group={groups}>({{x}}, {{w}}) {ending}"
    body = " ".join(step.format(x=f"t{n}", y=f"t{n + 1}", w=f"w{n}") for n in range(depth))
    weights: dict[str, Shape] = {"w": (channels, 4, 1, 1)}
    weights |= {f"w{n}": (channels, channels // groups, size, size) for n in range(depth)}
    text = f"t0 = Conv(x, w) {body} y = GlobalAveragePool(t{depth})"
    return _network((1, 4, side, side), text, weights)


def _network(shape: Shape, text: str, weights: Mapping[str, Shape]) -> ModelProto:
    """Build a network from ONNX text that computes y from x, with random weights."""
    graph = parser.parse_graph(f"synthetic () => () {{ {text} }}")
    graph.input.append(helper.make_tensor_value_info("x", TensorProto.FLOAT, shape))
    graph.output.append(helper.make_tensor_value_info("y", TensorProto.FLOAT, [None] * len(shape)))
    random = np.random.default_rng(0)
    for name, sizes in weights.items():
        # Scaled so that values neither overflow nor become so small that a CPU slows down.
        spread = np.float32(math.sqrt(2 / math.prod(sizes[1:])))
        values = random.standard_normal(sizes, np.float32) * spread
        graph.initializer.append(numpy_helper.from_array(values, name))
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
