"""Builds DETR's ONNX graph from its published weights, for a picture of any size.

DETR (Carion et al., 2020) is a ResNet, a transformer encoder over the cells of its feature map, and
a decoder that turns each of a fixed set of learned queries into one class and one box. The graph
takes one unpadded picture, so it needs no attention mask.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from onnx import ModelProto, TensorProto

from evo._util.tensors import Array
from evo.models.builtin.graph_builder import GraphBuilder
from evo.models.builtin.resnet import add_backbone

_HEADS = 8  # the one size that the weights' shapes do not show
_TEMPERATURE = 10_000  # the ratio of the position encoding's longest wavelength to its shortest


def build_detr(weights: Mapping[str, Array], labels: Sequence[str]) -> ModelProto:
    """Build a detector from weights that are named as Transformers names them."""
    net = GraphBuilder("detr", {_short_name(name): value for name, value in weights.items()})
    query_count, width = net.weights["query_position_embeddings.weight"].shape

    features = net.add(
        "Conv",
        "input_projection",
        add_backbone(net, "pixel_values"),
        net.weight("input_projection.weight"),
        net.weight("input_projection.bias"),
        kernel_shape=[1, 1],
    )
    positions = _add_position_encoding(net, features, width)
    cells = _add_reshape(net, features, "cells.flat", [1, width, -1])
    cells = net.add("Transpose", "cells", cells, perm=[0, 2, 1])
    for layer in _layer_names(net, "encoder"):
        placed = net.add("Add", f"{layer}.placed", cells, positions)
        cells = _add_attention(net, cells, f"{layer}.self_attn", placed, placed, cells)
        cells = _add_feed_forward(net, cells, layer)

    keys = net.add("Add", "decoder.keys", cells, positions)
    queries = net.weight("query_position_embeddings.weight")
    objects = net.constant("decoder.start", np.zeros((1, query_count, width)))
    for layer in _layer_names(net, "decoder"):
        placed = net.add("Add", f"{layer}.placed", objects, queries)
        objects = _add_attention(net, objects, f"{layer}.self_attn", placed, placed, objects)
        placed = net.add("Add", f"{layer}.placed_again", objects, queries)
        objects = _add_attention(net, objects, f"{layer}.encoder_attn", placed, keys, cells)
        objects = _add_feed_forward(net, objects, layer)
    objects = _add_layer_norm(net, objects, "decoder.layernorm")

    net.add("Identity", "logits", _add_linear(net, objects, "class_labels_classifier"))
    x = objects
    for layer in "bbox_predictor.layers.0", "bbox_predictor.layers.1":
        x = net.add("Relu", f"{layer}.relu", _add_linear(net, x, layer))
    net.add("Sigmoid", "pred_boxes", _add_linear(net, x, "bbox_predictor.layers.2"))
    return net.finish(
        {"pixel_values": [1, 3, "height", "width"]},
        # The last class means "no object". A box is its centre and size, as fractions.
        {"logits": [1, query_count, len(labels) + 1], "pred_boxes": [1, query_count, 4]},
        labels,
    )


def _short_name(name: str) -> str:
    """Drop the prefixes of a weight's name, which leaves timm's names for the backbone."""
    return name.removeprefix("model.").removeprefix("backbone.conv_encoder.model.")


def _layer_names(net: GraphBuilder, stack: str) -> Iterator[str]:
    """Yield the name of each layer of the encoder or the decoder."""
    names = (f"{stack}.layers.{index}" for index in itertools.count())
    return itertools.takewhile(lambda name: f"{name}.fc1.weight" in net.weights, names)


def _add_position_encoding(net: GraphBuilder, features: str, width: int) -> str:
    """Add the sine encoding of each cell's place in the feature map, of shape (1, cells, width).

    The first half of the channels encodes the row and the second the column, each as a fraction of
    a full turn, in pairs of a sine and a cosine whose frequencies fall geometrically.
    """
    half = width // 2
    frequencies = 2 * math.pi / _TEMPERATURE ** (np.arange(0, half, 2) / half).repeat(2)
    unused = np.zeros(half)
    rows = _add_fractions(net, features, "positions.rows", axis=2)
    columns = _add_fractions(net, features, "positions.columns", axis=3)
    row_angles = net.add(
        "Mul",
        "positions.row_angles",
        _add_reshape(net, rows, "positions.down", [-1, 1, 1]),
        net.constant("positions.row_frequencies", np.concatenate([frequencies, unused])),
    )
    column_angles = net.add(
        "Mul",
        "positions.column_angles",
        _add_reshape(net, columns, "positions.across", [1, -1, 1]),
        net.constant("positions.column_frequencies", np.concatenate([unused, frequencies])),
    )
    angles = net.add("Add", "positions.angles", row_angles, column_angles)
    # A cosine is a sine a quarter of a turn later.
    phases = net.constant("positions.phases", [0, math.pi / 2] * half)
    waves = net.add("Sin", "positions.waves", net.add("Add", "positions.shifted", angles, phases))
    return _add_reshape(net, waves, "positions", [1, -1, width])


def _add_fractions(net: GraphBuilder, x: str, name: str, axis: int) -> str:
    """Add the numbers 1/n, 2/n, ..., 1, where n is the length of an axis of `x`."""
    shape = net.add("Shape", f"{name}.shape", x)
    length = net.add(
        "Gather", f"{name}.length", shape, net.constant(f"{name}.axis", axis, np.int64)
    )
    length = net.add("Cast", f"{name}.float_length", length, to=TensorProto.FLOAT)
    one = net.constant(f"{name}.one", 1)
    numbers = net.add(
        "Range", f"{name}.numbers", one, net.add("Add", f"{name}.end", length, one), one
    )
    return net.add("Div", name, numbers, length)


def _add_attention(net: GraphBuilder, x: str, name: str, query: str, key: str, value: str) -> str:
    """Add multi-head attention, whose result is added to `x` and then normalised."""
    width = len(net.weights[f"{name}.q_proj.weight"])
    head_width = width // _HEADS

    def add_heads(source: str, projection: str, order: list[int], gain: float = 1) -> str:
        projected = _add_linear(net, source, f"{name}.{projection}", gain)
        heads = _add_reshape(net, projected, f"{projected}.split", [1, -1, _HEADS, head_width])
        return net.add("Transpose", f"{projected}.heads", heads, perm=order)

    query = add_heads(query, "q_proj", [0, 2, 1, 3], gain=head_width**-0.5)
    key = add_heads(key, "k_proj", [0, 2, 3, 1])
    value = add_heads(value, "v_proj", [0, 2, 1, 3])
    scores = net.add("MatMul", f"{name}.scores", query, key)
    shares = net.add("Softmax", f"{name}.shares", scores, axis=-1)
    y = net.add("MatMul", f"{name}.mixed", shares, value)
    y = net.add("Transpose", f"{name}.by_token", y, perm=[0, 2, 1, 3])
    y = _add_reshape(net, y, f"{name}.joined", [1, -1, width])
    y = net.add("Add", f"{name}.add", x, _add_linear(net, y, f"{name}.out_proj"))
    return _add_layer_norm(net, y, f"{name}_layer_norm")


def _add_feed_forward(net: GraphBuilder, x: str, layer: str) -> str:
    """Add two linear layers, whose result is added to `x` and then normalised."""
    y = net.add("Relu", f"{layer}.relu", _add_linear(net, x, f"{layer}.fc1"))
    y = net.add("Add", f"{layer}.add", x, _add_linear(net, y, f"{layer}.fc2"))
    return _add_layer_norm(net, y, f"{layer}.final_layer_norm")


def _add_linear(net: GraphBuilder, x: str, name: str, gain: float = 1) -> str:
    """Add a linear layer, with a factor on its output folded into the weights."""
    weight = net.constant(f"{name}.weight", net.weights[f"{name}.weight"].T * gain)
    bias = net.constant(f"{name}.bias", net.weights[f"{name}.bias"] * gain)
    return net.add("Add", name, net.add("MatMul", f"{name}.product", x, weight), bias)


def _add_layer_norm(net: GraphBuilder, x: str, name: str) -> str:
    return net.add(
        "LayerNormalization", name, x, net.weight(f"{name}.weight"), net.weight(f"{name}.bias")
    )


def _add_reshape(net: GraphBuilder, x: str, name: str, shape: list[int]) -> str:
    return net.add("Reshape", name, x, net.constant(f"{name}.shape", shape, np.int64))
