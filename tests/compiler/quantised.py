"""Single random layers whose inputs and weights a narrow type holds exactly."""

import numpy as np

from evo.graph.passes import row_quantisation
from evo.graph.passes.node_names import name_nodes
from tests import nets


def random_layer(seed, largest_weight=128, is_integer=True):
    """Return a model and a feed. With `is_integer` it has quantisers, and else small values."""
    random = np.random.default_rng(seed)

    def pick(*options, count=None):
        return random.choice(options, count).tolist()

    groups = pick(1, 1, 1, 2)
    depth = pick(4, 6, 8, 13, 16, 32, 58, *[1, 3, 3] * (groups == 1))
    filters, taps = groups * pick(1, 2, 5, 8, 16, 24, 33, 80), pick(1, 1, 2, 3, 3, count=2)
    shape = pick(1, 1, 2), depth * groups, *pick(5, 6, 9, 20, 31, count=2)
    settings = (
        f"group={groups}, strides={pick(1, 1, 2, count=2)}, dilations={pick(1, 1, 2, count=2)}, "
        f"pads={pick(0, 1, 1, 2, count=4)}"
    )
    steps = random.integers(-largest_weight, min(largest_weight, 127) + 1, (filters, depth, *taps))
    zero, bias = pick(0, 7, 128, 255), nets.noise(filters)
    x = ((random.integers(256, size=shape) - zero) / 16).astype("f")
    head = f"g (float{list(shape)} x) => (float[n,c,h,w] y)"
    if not is_integer:
        text = f"{head} {{ y = Conv<{settings}>(x, w, bias) }}"
        return nets.parse(text, w=(steps / 64).astype("f"), bias=bias), {"x": x}
    text = f"""{head} {{ q = QuantizeLinear(x, step, zero) d = DequantizeLinear(q, step, zero)
        w = DequantizeLinear<axis=0>(steps, scales) y = Conv<{settings}>(d, w, bias) }}"""
    model = nets.parse(
        text,
        step=np.array(1 / 16, "f"),
        zero=pick_type(zero, random),
        steps=steps.astype(np.int8),
        scales=(2.0 ** random.integers(-8, -4, filters)).astype("f"),
        bias=bias,
    )
    return model, {"x": x}


def row_layer(seed):
    """Return a product that may round each row, and rows that each lie on their own 8-bit steps."""
    random = np.random.default_rng(seed)
    rows, depth, columns = map(random.choice, ((1, 7, 33), (2, 13, 64, 150), (1, 5, 24, 80)))
    steps = random.integers(255, size=(rows, depth))
    steps[:, :2] = 0, 254
    x = (steps - random.choice([0, 9, 254], (rows, 1))) * 2.0 ** random.integers(-9, 9, (rows, 1))
    text = f"""g (float[{rows},{depth}] x) => (float[{rows},{columns}] y)
        {{ y = Gemm<transB=1>(x, w, bias) }}"""
    model = nets.parse(text, w=nets.noise(columns, depth), bias=nets.noise(columns))
    name_nodes(model.graph)
    rounded = row_quantisation.round_weights(model, row_quantisation.convertible_nodes(model))
    return rounded, {"x": x.astype("f")}


def pick_type(zero, random):
    return np.array(zero, np.uint8) if random.random() < 0.5 else np.array(zero - 128, np.int8)
