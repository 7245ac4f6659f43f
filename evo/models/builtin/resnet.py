"""Builds a ResNet's ONNX graph from its published weights, whose shapes give the architecture."""

import itertools
import re
from collections.abc import Mapping, Sequence

import numpy as np
from onnx import ModelProto

from evo._util.tensors import Array
from evo.models.builtin.graph_builder import GraphBuilder

_EPSILON = 1e-5  # of batch normalisation, in every publisher's code


def build_resnet(weights: Mapping[str, Array], labels: Sequence[str]) -> ModelProto:
    """Build a classifier from weights that are named as timm or as Transformers names them."""
    net = GraphBuilder("resnet", {_timm_name(name): value for name, value in weights.items()})
    x = add_backbone(net, "input")
    x = net.add("Flatten", "features", net.add("GlobalAveragePool", "pool", x))
    net.add("Gemm", "logits", x, net.weight("fc.weight"), net.weight("fc.bias"), transB=1)
    return net.finish({"input": [1, 3, 224, 224]}, {"logits": [1, len(labels)]}, labels)


def add_backbone(net: GraphBuilder, image: str) -> str:
    """Add the stem and the four stages, from weights with timm's names. The stride is 32."""
    x = net.add("Relu", "stem", _add_conv(net, image, "conv1", "bn1", stride=2))
    x = net.add("MaxPool", "maxpool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for stage in range(1, 5):
        for index in itertools.count():
            name = f"layer{stage}.{index}"
            if f"{name}.conv1.weight" not in net.weights:
                break
            x = _add_block(net, x, name, stride=2 if stage > 1 and index == 0 else 1)
    return x


def _add_conv(net: GraphBuilder, x: str, name: str, norm: str, stride: int) -> str:
    """Add a convolution, with the batch normalisation after it folded in."""
    gamma, beta, mean, variance = (
        net.weights[f"{norm}.{part}"].astype(np.float64)
        for part in ("weight", "bias", "running_mean", "running_var")
    )
    gain = gamma / np.sqrt(variance + _EPSILON)
    kernel = net.weights[f"{name}.weight"] * gain[:, None, None, None]
    size = kernel.shape[-1]
    return net.add(
        "Conv",
        name,
        x,
        net.constant(f"{name}.weight", kernel),
        net.constant(f"{name}.bias", beta - mean * gain),
        kernel_shape=[size, size],
        strides=[stride, stride],
        pads=[size // 2] * 4,
    )


def _add_block(net: GraphBuilder, x: str, name: str, stride: int) -> str:
    """Add a basic or a bottleneck block. The first 3x3 convolution takes the stride."""
    depth = 3 if f"{name}.conv3.weight" in net.weights else 2
    y = x
    for n in range(1, depth + 1):
        y = _add_conv(net, y, f"{name}.conv{n}", f"{name}.bn{n}", stride if n == depth - 1 else 1)
        if n < depth:
            y = net.add("Relu", f"{name}.relu{n}", y)
    if f"{name}.downsample.0.weight" in net.weights:
        x = _add_conv(net, x, f"{name}.downsample.0", f"{name}.downsample.1", stride)
    return net.add("Relu", name, net.add("Add", f"{name}.add", y, x))


def _timm_name(name: str) -> str:
    """Translate a weight's name from Transformers' scheme to timm's."""
    name = re.sub(r"resnet\.encoder\.stages\.(\d)\.layers", lambda m: f"layer{int(m[1]) + 1}", name)
    name = name.replace("resnet.embedder.embedder", "layer.0").replace("classifier.1", "fc")
    for theirs, ours, branch in ("convolution", "conv", 0), ("normalization", "bn", 1):
        name = name.replace(f"shortcut.{theirs}", f"downsample.{branch}")
        if match := re.search(rf"layer\.(\d)\.{theirs}", name):
            name = name.replace(match[0], f"{ours}{int(match[1]) + 1}")
    return name
