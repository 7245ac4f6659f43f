"""Small networks that each repeat one kind of layer, at sizes that no well-known network has."""

from collections.abc import Iterator

import numpy as np
from onnx import ModelProto, TensorProto, helper, numpy_helper, parser

_DEPTH = 6


def networks() -> Iterator[tuple[str, ModelProto]]:
    """Yield each calibration network with its name."""
    for channels, side in (24, 72), (48, 48), (96, 24), (192, 12), (384, 6):
        yield f"conv{channels}", _convolutions(channels, side, 3)
    for channels, side in (64, 24), (128, 12):
        yield f"large{channels}", _convolutions(channels, side, 5)
    for channels, side in (16, 120), (32, 88), (80, 44), (160, 22), (480, 12), (960, 8), (16, 4):
        yield f"pointwise{channels}x{side}", _convolutions(channels, side, 1)
    for channels, side in (32, 88), (96, 36), (240, 12):
        yield f"depthwise{channels}", _convolutions(channels, side, 3, groups=channels)
    for channels, side in (6, 112), (12, 80):
        yield f"thin{channels}", _convolutions(channels, side, 3)
    for channels, side in (24, 96), (64, 36):
        step = "{x}_j = Concat<axis=1>({x}, {x}) {y} = Conv({x}_j, {w})"
        network = _repeat((1, channels, side, side), step, (channels, 2 * channels, 1, 1))
        yield f"concat{side}", network
    yield "softmax", _repeat((1, 2000, 12), "{x}_s = Softmax({x}) {y} = Mul({x}_s, {w})", (1, 12))
    yield "product", _repeat((48, 384), "{y} = MatMul({x}, {w})", (384, 384))
    # Between convolutions, as in a real network, so that no tensor changes its layout for them.
    steps = {
        "add": "{y} = Add({x}_c, {x})",
        "swish": "{x}_s = Sigmoid({x}_c) {y} = Mul({x}_c, {x}_s)",
        "pool": "{y} = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>({x}_c)",
    }
    for name, step in steps.items():
        for channels, side in (32, 72), (64, 20):
            text = "{x}_c = Conv({x}, {w}) " + step
            network = _repeat((1, channels, side, side), text, (channels, channels, 1, 1))
            yield f"{name}{side}", network


def _convolutions(channels: int, side: int, size: int, groups: int = 1) -> ModelProto:
    settings = f"pads={[size // 2] * 4}, group={groups}"
    step = "{x}_c = Conv<" + settings + ">({x}, {w}) {y} = Relu({x}_c)"
    return _repeat((1, channels, side, side), step, (channels, channels // groups, size, size))


def _repeat(shape: tuple[int, ...], step: str, weights: tuple[int, ...]) -> ModelProto:
    """Build a network that repeats `step`, ONNX text that computes {y} from {x} and {w}."""
    body = " ".join(step.format(x=f"t{n}", y=f"t{n + 1}", w=f"w{n}") for n in range(_DEPTH))
    graph = parser.parse_graph(f"synthetic () => () {{ {body} }}")
    graph.input.append(helper.make_tensor_value_info("t0", TensorProto.FLOAT, shape))
    graph.output.append(helper.make_tensor_value_info(f"t{_DEPTH}", TensorProto.FLOAT, shape))
    # Scaled so that values neither overflow nor become so small that a CPU slows down.
    random = np.random.default_rng(0)
    spread = np.sqrt(1.5 / np.prod(weights[1:]))
    graph.initializer.extend(
        numpy_helper.from_array(random.normal(0, spread, weights).astype(np.float32), f"w{n}")
        for n in range(_DEPTH)
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
