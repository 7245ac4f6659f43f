"""A chain of views shows what numpy's own reshapes, transposes and slices give."""

import math

import numpy as np
import pytest

from evo.compiler.views import Tensor, View


def values_of(view, array):
    offsets = np.array(np.ravel_multi_index(view.origin, array.shape))
    for size, axis, step in view.factors:
        offsets = offsets[..., None] + np.arange(size) * step * math.prod(array.shape[axis + 1 :])
    return array.ravel()[offsets].reshape(view.shape)


@pytest.mark.parametrize("seed", range(20))
def test_views_agree_with_numpy(seed):
    random = np.random.default_rng(seed)
    for _ in range(50):
        shape = tuple(random.choice([1, 2, 3, 4, 6], 3).tolist())
        source = expected = np.arange(math.prod(shape)).reshape(shape)
        view = View.of(Tensor(shape))
        for _ in range(6):
            axis, kind = int(random.integers(expected.ndim)), random.integers(4)
            if kind == 0:
                order = random.permutation(expected.ndim).tolist()
                changed, wanted = view.transpose(order), expected.transpose(order)
            elif kind == 1:
                first = random.choice([n for n in range(1, 7) if expected.size % n == 0])
                wanted = expected.reshape(first, 1, -1)
                changed = view.reshape(wanted.shape)
            elif kind == 2:
                wanted = np.broadcast_to(expected, [2 if n == 1 else n for n in expected.shape])
                changed = view.broadcast(wanted.shape)
            else:
                start, end = sorted(random.choice(expected.shape[axis] + 1, 2, replace=False))
                positions = range(start, end)[:: random.choice([1, 1, 2, -1])]
                changed, wanted = view.slice(axis, positions), expected.take(positions, axis)
            if changed:
                view, expected = changed, wanted
                np.testing.assert_array_equal(values_of(view, source), expected)
