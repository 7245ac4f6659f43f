"""Recovers the integers behind weights that were dequantised from 8 bits."""

import numpy as np

from evo._util.tensors import Array

_TOLERANCE = 1e-3  # of a step
# The number of steps from zero to a filter's largest weight. The usual ones are tried first.
_STEP_COUNTS = (64, 127, *range(1, 256))


def integer_weights(weights: Array) -> tuple[Array, Array] | None:
    """Return int8 weights and a scale for each filter, or None if they were never 8-bit.

    They are exact, except in a filter whose zero point put it past 127 steps on one side. That
    one is rounded again, to steps at most twice as large.
    """
    filters = weights.reshape(len(weights), -1)
    largest = abs(filters).max(axis=1)
    scales = np.ones(len(filters), np.float32)
    unsolved = np.flatnonzero(largest)
    for steps in _STEP_COUNTS:
        if not unsolved.size:
            break
        candidates = unsolved[_on_grid(filters[unsolved, :32], largest[unsolved] / steps)]
        solved = candidates[_on_grid(filters[candidates], largest[candidates] / steps)]
        fits = steps < 128 or (steps == 128) & (filters[solved].max(axis=1) < largest[solved])
        scales[solved] = largest[solved] / np.where(fits, steps, 127)
        unsolved = np.setdiff1d(unsolved, solved, assume_unique=True)
    if unsolved.size:
        return None
    return (filters / scales[:, None]).round().astype(np.int8).reshape(weights.shape), scales


def _on_grid(filters: Array, scales: Array) -> Array:
    steps = filters / scales[:, None]
    return np.asarray((abs(steps - steps.round()) < _TOLERANCE).all(axis=1))
