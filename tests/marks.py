"""Dividing a test's cases between `make test` and `make test-slow`."""

import pytest


def slow(*values):
    """One case of a parametrised test, which `make test` leaves out."""
    return pytest.param(*values, marks=pytest.mark.slow)


def seeds(count, quick):
    """Like `range(count)`, but `make test` takes only the first `quick` of them."""
    return [seed if seed < quick else slow(seed) for seed in range(count)]


# For a test that tries every point in a call: `make test` tries a sample, and the rest are slow.
_STRIDE = 11
POINTS = [
    pytest.param(lambda point: point % _STRIDE == 0, id="some points"),
    pytest.param(lambda point: point % _STRIDE != 0, id="other points", marks=pytest.mark.slow),
]
