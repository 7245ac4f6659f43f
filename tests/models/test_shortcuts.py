from collections import Counter

import numpy as np
import onnxruntime as ort
import pytest

from evo.models.shortcuts import shortened
from tests import nets

POOL = "MaxPool<kernel_shape=[{0},{0}], pads=[{1},{1},{1},{1}]>(x)"
ORDER = np.random.default_rng(0).permutation(12)


def shorten(body, outputs="float[a,b,c,d] y", **weights):
    """Checks that the outputs stay the same, and gives the new graph's nodes."""
    text, x = f"g (float[1,3,12,16] x) => ({outputs}) {{ {body} }}", nets.noise(1, 3, 12, 16)
    graphs = nets.parse(text, **weights), shortened(nets.parse(text, **weights))
    before, after = (
        ort.InferenceSession(g.SerializeToString()).run(None, {"x": x}) for g in graphs
    )
    for found, expected in zip(after, before, strict=True):
        np.testing.assert_allclose(found, expected, atol=2e-5)
    return graphs[1].graph.node


@pytest.mark.parametrize("settings", ["", "<pads=[1,0,2,1], strides=[2,1]>"])
@pytest.mark.parametrize(
    "middle",
    [
        "s = SpaceToDepth<blocksize=2>(x)",
        "t = SpaceToDepth<blocksize=2>(x)  s = Gather<axis=1>(t, order)",
    ],
)
def test_a_focus_block_becomes_one_convolution(settings, middle):
    weights = {"w": nets.noise(5, 12, 3, 2), "bias": nets.noise(5), "order": ORDER}
    nodes = shorten(f"{middle}  y = Conv{settings}(s, w, bias)", **weights)
    assert [node.op_type for node in nodes] == ["Conv"]


@pytest.mark.parametrize(
    ("settings", "order", "outputs"),
    [
        ("<dilations=[2,2]>", ORDER, ""),
        ('<auto_pad="SAME_UPPER">', ORDER, ""),
        ("", ORDER // 2, ""),
        ("", ORDER, ", float[e,f,g,h] t"),
    ],
)
def test_a_block_that_only_looks_like_one_is_left(settings, order, outputs):
    body = (
        f"t = SpaceToDepth<blocksize=2>(x)  s = Gather<axis=1>(t, order)  y = Conv{settings}(s, w)"
    )
    nodes = shorten(body, f"float[a,b,c,d] y{outputs}", w=nets.noise(5, 12, 2, 2), order=order)
    assert len(nodes) == 3


def test_wide_pools_start_from_narrower_ones():
    pools = [f"p{n} = {POOL.format(2 * reach + 1, reach)}" for n, reach in enumerate((6, 2, 4, 2))]
    nodes = shorten(f"{' '.join(pools)}  y = Concat<axis=1>(p0, p1, p2, p3)")
    kernels = (x.ints[0] for node in nodes for x in node.attribute if x.name == "kernel_shape")
    assert Counter(kernels) == {5: 4}
