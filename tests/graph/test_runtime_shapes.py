"""Inferred shapes are those that onnxruntime really gives."""

import itertools

import numpy as np
import pytest

from evo.graph.layers import LayerCounter
from evo.graph.types import infer_types
from tests import nets
from tests.compiler.harness import reference


def assert_shape_is_inferred(node, size, **weights):
    model = nets.parse(
        f"g (float[1,1,{size}] x) => (float y) {{ t = {node} y = Neg(t) }}", **weights
    )
    model.graph.output[0].type.tensor_type.ClearField("shape")
    real = reference(model, {"x": np.ones((1, 1, size), "f")})["y"].shape
    declared = infer_types(model, ["t"])["t"].type.tensor_type.shape.dim
    assert LayerCounter(model).count({}).shapes["y"] == real, node
    assert tuple(x.dim_value for x in declared) == real, node


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool"])
def test_pools_that_round_up(op):
    for size, taps, stride in itertools.product((7, 8), (1, 2, 3), (1, 2, 4)):
        paddings = [f"pads=[{pad},{taps - 1}]" for pad in range(taps)]
        for padding in *paddings, "pads=[0,0]", 'auto_pad="VALID"', 'auto_pad="SAME_UPPER"':
            if "SAME" not in padding or taps >= stride:  # onnxruntime refuses some of the others
                settings = f"kernel_shape=[{taps}], strides=[{stride}], ceil_mode=1, {padding}"
                assert_shape_is_inferred(f"{op}<{settings}>(x)", size)


def test_transposed_convolutions_with_automatic_and_output_padding():
    for taps, extra in itertools.product((1, 2, 4, 5), range(4)):
        settings = (
            f'kernel_shape=[{taps}], strides=[4], output_padding=[{extra}], auto_pad="SAME_LOWER"'
        )
        assert_shape_is_inferred(f"ConvTranspose<{settings}>(x, w)", 3, w=nets.noise(1, 1, taps))
