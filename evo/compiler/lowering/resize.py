"""The rule for Resize and the older Upsample, which are applied to one axis at a time."""

import numpy as np
import onnxruntime as ort
from onnx import TensorProto, helper, numpy_helper
from onnxruntime.capi import onnxruntime_inference_collection as original

from evo._util import limits
from evo._util.tensors import Array
from evo.compiler.errors import require
from evo.compiler.lowering.graph_builder import GraphBuilder
from evo.compiler.lowering.movement import repeat_each
from evo.compiler.lowering.node import Node, Rule, axis_of
from evo.compiler.views import View

_ROUNDINGS = ("ceil", "floor", "round_prefer_ceil", "round_prefer_floor")
_Scale = np.float32  # as in onnxruntime, so that sizes round alike


def _has_sizes(node: Node) -> bool:
    return node.has(3) and node.constant(3).size > 0


def _targets(node: Node, x: View) -> dict[int, tuple[int, _Scale]]:
    """The new size and the scale of each axis that is named."""
    axes = [axis_of(axis, x.rank) for axis in node.attribute("axes") or range(x.rank)]
    if _has_sizes(node):
        sizes = zip(axes, node.constant(3).tolist(), strict=True)
        return {axis: (size, _Scale(size) / _Scale(x.shape[axis])) for axis, size in sizes}
    given = node.numbers("scales", 2 if node.opset >= 11 else 1) or []
    scales = zip(axes, map(_Scale, given), strict=True)
    return {axis: (int(scale * _Scale(x.shape[axis])), scale) for axis, scale in scales}


def _coordinates(transformation: str, inputs: int, outputs: int, scale: _Scale) -> Array:
    """Where each output lies in the input."""
    index = np.arange(outputs, dtype=np.float32)
    centres = (index + 0.5) / scale - 0.5
    choices = {
        "align_corners": index * (inputs - 1) / max(outputs - 1, 1),
        "asymmetric": index / scale,
        "half_pixel": centres,
        "half_pixel_symmetric": centres + (inputs - outputs / scale) / 2,
        "pytorch_half_pixel": centres if outputs > 1 else index,
        "tf_half_pixel_for_nn": (index + 0.5) / scale,
    }
    require(transformation in choices, f"its coordinates are {transformation}")
    return np.asarray(choices[transformation])


def _nearest(node: Node, inputs: int, outputs: int, scale: _Scale, **attributes: str) -> Array:
    """The input that each output copies, found by having onnxruntime resize the positions.

    No formula would do: how it settles a near tie differs between its releases.
    """
    if node.opset < 11:
        opset, names, attributes = 10, ["x", "target"], {}
    else:
        opset, names = 19, ["x", "", *[""] * _has_sizes(node), "target"]
    target = np.array([outputs], np.int64) if _has_sizes(node) else np.array([scale])
    graph = helper.make_graph(
        [helper.make_node("Resize", names, ["y"], **attributes)],
        "positions",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, [inputs])],
        [helper.make_empty_tensor_value_info("y")],
        [numpy_helper.from_array(target, "target")],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=9)
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = original.InferenceSession(
        model.SerializeToString(), options, ["CPUExecutionProvider"]
    )
    return np.asarray(session.run(None, {"x": np.arange(inputs, dtype=np.float32)})[0], int)


def _linear(coordinates: Array, inputs: int) -> tuple[Array, Array]:
    coordinates = coordinates.clip(0, inputs - 1)
    left = np.floor(coordinates)
    share = coordinates - left
    return np.stack([left, left + 1], axis=1), np.stack([1 - share, share], axis=1)


def _cubic(coordinates: Array, inputs: int, a: float, drop_outside: bool) -> tuple[Array, Array]:
    positions = np.floor(coordinates)[:, None] + np.arange(-1, 3)
    distance = abs(positions - coordinates[:, None])
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    far = a * (((distance - 5) * distance + 8) * distance - 4)
    weights = np.where(distance <= 1, near, far)
    if drop_outside:
        weights *= (positions >= 0) & (positions < inputs)
        weights /= weights.sum(axis=1, keepdims=True)
    return positions, weights


def resize(builder: GraphBuilder, node: Node) -> View:
    x, mode, is_old = node.view(), node.attribute("mode", "nearest"), node.opset < 11
    require(mode in ("nearest", "linear", "cubic"), "its mode is unknown")
    require(not node.attribute("antialias"), "it antialiases")
    require(node.attribute("keep_aspect_ratio_policy", "stretch") == "stretch", "it keeps aspect")
    node.attribute("extrapolation_value")  # it is for cropping, which is not compiled
    usual = "asymmetric" if is_old else "half_pixel"
    transformation = node.attribute("coordinate_transformation_mode", usual)
    rounding = node.attribute("nearest_mode", "round_prefer_floor")
    require(rounding in _ROUNDINGS, "its nearest_mode is unknown")
    cubic = node.attribute("cubic_coeff_a", -0.75), bool(node.attribute("exclude_outside"))

    # The last axis goes first, so that the final and largest pass reads whole rows.
    for axis, (outputs, scale) in sorted(_targets(node, x).items(), reverse=True):
        inputs = x.shape[axis]
        require(0 < outputs <= limits.SIDE, "its output is empty or too large")
        require(outputs != inputs or scale == 1, "it scales an axis without changing its size")
        if scale == 1:
            continue
        coordinates = _coordinates(transformation, inputs, outputs, scale)
        if mode == "nearest":
            require(inputs <= 2**24, "its input is too large")  # for float32 to hold each position
            settings = {"coordinate_transformation_mode": transformation, "nearest_mode": rounding}
            x = _take_nearest(builder, x, axis, _nearest(node, inputs, outputs, scale, **settings))
            continue
        positions, weights = (
            _linear(coordinates, inputs)
            if mode == "linear"
            else _cubic(coordinates, inputs, *cubic)
        )
        positions = positions.clip(0, inputs - 1).astype(int)
        x = builder.take(x, axis, positions, weights.astype(np.float32))
    return x


def _take_nearest(builder: GraphBuilder, x: View, axis: int, positions: Array) -> View:
    inputs = x.shape[axis]
    times = len(positions) // inputs
    if np.array_equal(positions, np.arange(inputs).repeat(times)):
        return repeat_each(builder, x, axis, times)
    return builder.take(x, axis, positions[:, None])


RULES: dict[str, Rule] = {"Resize": resize, "Upsample": resize}
