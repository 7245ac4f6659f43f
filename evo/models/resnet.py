"""Builds a ResNet's ONNX graph from its published weights, whose shapes give the architecture."""

import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from evo._util.tensors import Array

_EPSILON = 1e-5  # of batch normalisation, in both publishers' code


def build_resnet(weights: Mapping[str, Array], labels: Sequence[str]) -> ModelProto:
    """Build a classifier from weights that are named as timm or as Transformers names them."""
    net = _Builder({_timm_name(name): value for name, value in weights.items()})
    x = net.add("Relu", "stem", net.conv("input", "conv1", "bn1", stride=2))
    x = net.add("MaxPool", "maxpool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for stage in range(1, 5):
        for index in itertools.count():
            if f"layer{stage}.{index}.conv1.weight" not in net.weights:
                break
            x = net.block(x, f"layer{stage}.{index}", stride=2 if stage > 1 and not index else 1)
    x = net.add("Flatten", "features", net.add("GlobalAveragePool", "pool", x))
    fc = [net.constant(name, net.weights[name]) for name in ("fc.weight", "fc.bias")]
    net.add("Gemm", "logits", x, *fc, transB=1)

    graph = helper.make_graph(
        net.nodes,
        "resnet",
        [helper.make_tensor_value_info("input", TensorProto.FLOAT, [1, 3, 224, 224])],
        [helper.make_tensor_value_info("logits", TensorProto.FLOAT, [1, len(labels)])],
        net.constants,
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    helper.set_model_props(model, {"names": repr(dict(enumerate(labels)))})
    return model


class _Builder:
    """Collects nodes and constants. Each method returns the name of the tensor that it adds."""

    def __init__(self, weights: Mapping[str, Array]) -> None:
        self.weights = weights
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []

    def add(self, op: str, name: str, *inputs: str, **attributes: Any) -> str:
        self.nodes.append(helper.make_node(op, inputs, [name], name, **attributes))
        return name

    def constant(self, name: str, value: Array) -> str:
        self.constants.append(numpy_helper.from_array(value.astype(np.float32), name))
        return name

    def conv(self, x: str, name: str, norm: str, stride: int) -> str:
        """Add a convolution, with the batch normalisation after it folded in."""
        gamma, beta, mean, variance = (
            self.weights[f"{norm}.{part}"].astype(np.float64)
            for part in ("weight", "bias", "running_mean", "running_var")
        )
        gain = gamma / np.sqrt(variance + _EPSILON)
        kernel = self.weights[f"{name}.weight"] * gain[:, None, None, None]
        size = kernel.shape[-1]
        return self.add(
            "Conv",
            name,
            x,
            self.constant(f"{name}.weight", kernel),
            self.constant(f"{name}.bias", beta - mean * gain),
            kernel_shape=[size, size],
            strides=[stride, stride],
            pads=[size // 2] * 4,
        )

    def block(self, x: str, name: str, stride: int) -> str:
        """Add a basic or a bottleneck block. The first 3x3 convolution takes the stride."""
        depth = 3 if f"{name}.conv3.weight" in self.weights else 2
        y = x
        for n in range(1, depth + 1):
            y = self.conv(y, f"{name}.conv{n}", f"{name}.bn{n}", stride if n == depth - 1 else 1)
            if n < depth:
                y = self.add("Relu", f"{name}.relu{n}", y)
        if f"{name}.downsample.0.weight" in self.weights:
            x = self.conv(x, f"{name}.downsample.0", f"{name}.downsample.1", stride)
        return self.add("Relu", name, self.add("Add", f"{name}.add", y, x))


def _timm_name(name: str) -> str:
    """Translate a weight's name from Transformers' scheme to timm's."""
    name = re.sub(r"resnet\.encoder\.stages\.(\d)\.layers", lambda m: f"layer{int(m[1]) + 1}", name)
    name = name.replace("resnet.embedder.embedder", "layer.0").replace("classifier.1", "fc")
    for theirs, ours, branch in ("convolution", "conv", 0), ("normalization", "bn", 1):
        name = name.replace(f"shortcut.{theirs}", f"downsample.{branch}")
        if match := re.search(rf"layer\.(\d)\.{theirs}", name):
            name = name.replace(match[0], f"{ours}{int(match[1]) + 1}")
    return name
