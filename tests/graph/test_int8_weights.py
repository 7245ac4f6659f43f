import numpy as np

from evo.graph.passes.int8_weights import LIMIT, quantise_rows
from tests import nets


def test_correlated_inputs_make_up_for_each_others_rounding():
    inputs = nets.noise(4000, 8) @ nets.noise(8, 100, seed=1) + nets.noise(
        4000, 100, seed=2, scale=0.1
    )
    rows, least = nets.noise(20, 100, 1, seed=3), np.zeros(20)

    def error(moments):
        steps, scales = quantise_rows(rows, least, moments)
        assert abs(steps).max() <= LIMIT
        return np.linalg.norm(inputs @ (steps * scales[:, None, None] - rows)[..., 0].T)

    assert error(inputs.T.astype(float) @ inputs) < 0.5 * error(None)
    assert error(np.zeros((100, 100))) == error(None)
