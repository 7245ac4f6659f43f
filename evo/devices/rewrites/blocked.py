"""onnxruntime's blocked layout, in which its fastest convolutions work.

A tensor that says it is (N, C, H, W) lies as (N, C/b, H, W, b), and a kernel that says it is
(K, C, h, w) as (K/b, C/b, h, w, b inputs, b outputs). A blocked Conv adds its fourth input, if any,
to its result, and then applies its `activation`.
"""

import functools

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from evo.devices.ort_options import Level, cpu_session, session_options
from evo.models import graphs

DOMAIN = "com.microsoft.nchwc"
_NEUTRAL = {"auto_pad": b"NOTSET", "group": 1, "strides": [1, 1], "dilations": [1, 1]}


def is_plain_conv(node: NodeProto) -> bool:
    """Whether it is a blocked Conv that reads every channel, at every pixel."""
    return (node.domain, node.op_type) == (DOMAIN, "Conv") and all(
        graphs.settings(node).get(name, value) == value for name, value in _NEUTRAL.items()
    )


def addends(conv: NodeProto) -> tuple[str, str]:
    """The names of its bias and of the tensor that it adds, each empty if it has none."""
    _, _, bias, residual, *_ = *conv.input, "", ""
    return bias, residual


@functools.cache
def block_size() -> int | None:
    """The `b` above, or None if this onnxruntime is not seen to work as described.

    The layout is no public promise, so it is tried, with small whole numbers that sum exactly.
    """
    random = np.random.default_rng(0)
    x, kernel, more = (
        random.integers(-4, 5, shape).astype(np.float32)
        for shape in [(1, 32, 3, 2), (32, 32, 3, 2), (1, 32, 1, 1)]
    )
    options = session_options(1, Level.ORT_DISABLE_ALL)
    try:
        session = cpu_session(_probe(kernel).SerializeToString(), options)
        [found] = session.run(None, {"x": x, "more": more})
    except Exception:  # this CPU or build has no such operator
        return None
    for b in 8, 16:
        sums = np.einsum(
            "chwi,kchwio->ko", x.reshape(-1, 3, 2, b), kernel.reshape(32 // b, -1, 3, 2, b, b)
        )
        if np.array_equal(found.ravel(), np.maximum(sums.ravel() + more.ravel(), 0)):
            return b
    return None


def _probe(kernel: np.ndarray) -> ModelProto:
    x, more, y = (
        helper.make_tensor_value_info(n, TensorProto.FLOAT, None) for n in ("x", "more", "y")
    )
    conv = helper.make_node("Conv", ["x", "w", "", "more"], ["y"], domain=DOMAIN, activation="Relu")
    graph = helper.make_graph(
        [conv], "probe", [x, more], [y], [numpy_helper.from_array(kernel, "w")]
    )
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid(DOMAIN, 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=8)
