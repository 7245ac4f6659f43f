"""Rounding a layer's weights to integers."""

import numpy as np

from evo.tensors import Array

LIMIT = 64
"""Without VNNI, x86 adds pairs of 8-bit products in 16 bits: 2 * 255 * 64 is the most that fits."""


def quantise_rows(rows: Array, least_scale: Array) -> tuple[Array, Array]:
    """Integers, and one scale for each output channel, from (channels, inputs, kernel positions).

    Neighbouring pixels are alike, so a kernel's errors add up. Where they sum to more than half
    a step, the weights nearest to a tie are rounded the other way until they cancel.
    """
    scales = np.maximum(np.abs(rows).max(axis=(1, 2)) / LIMIT, least_scale).astype(np.float32)
    exact = rows / scales[:, None, None]
    steps = exact.round()
    if rows.shape[2] > 1:
        errors = steps - exact
        excess = errors.sum(axis=2, keepdims=True).round()
        rank = np.argsort(np.argsort(-errors * np.sign(excess), axis=2), axis=2)
        steps -= np.sign(excess) * (rank < np.abs(excess))
    return steps.clip(-LIMIT, LIMIT).astype(np.int8), scales


def mean_error(rows: Array, steps: Array, scales: Array, input_means: Array, groups: int) -> Array:
    """What rounding adds to each output channel on average, and so what its bias must give back."""
    errors = (steps * scales[:, None, None] - rows).sum(axis=2)
    grouped = errors.reshape(groups, -1, errors.shape[1])
    return np.asarray((grouped * input_means.reshape(groups, 1, -1)).sum(axis=2).ravel())
