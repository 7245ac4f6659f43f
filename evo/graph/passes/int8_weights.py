"""Rounds a layer's weights to integers."""

import numpy as np

from evo._util.tensors import Array

LIMIT = 64
"""Without VNNI, x86 adds pairs of 8-bit products in 16 bits: 2 * 255 * 64 is the most that fits."""

_DEPTHWISE_LIMIT = 127  # those kernels widen each product
_DAMPING = 0.02  # of the inputs' mean square, so that rare directions get no huge corrections
_BLOCK = 64  # channels whose corrections to the later ones are applied in one matrix product


def quantise_rows(
    rows: Array, least_scale: Array, moments: Array | None = None, is_depthwise: bool = False
) -> tuple[Array, Array]:
    """Round weights of shape (outputs, inputs, positions) to int8, with a scale per output.

    `moments` are the mean products of each two input channels. With them, the channels are rounded
    in turn, and those that are still to come make up for each one's error as far as they are
    correlated with it. This is the GPTQ method of Frantar et al. (2022), applied to each position.
    """
    limit = _DEPTHWISE_LIMIT if is_depthwise else LIMIT
    scales = np.maximum(np.abs(rows).max(axis=(1, 2)) / limit, least_scale).astype(np.float32)
    exact = rows / scales[:, None, None]
    if moments is None or moments.shape != (rows.shape[1],) * 2 or not moments.trace() > 0:
        return _round_kernels(exact, limit).astype(np.int8), scales

    order = np.argsort(-moments.diagonal(), kind="stable")  # the strongest have the most to help
    damping = _DAMPING * moments.diagonal().mean()
    damped = moments[np.ix_(order, order)] + damping * np.eye(len(order))
    factor = np.linalg.cholesky(np.linalg.inv(damped))
    # The share of each channel's error that each later channel makes up for.
    shares = (factor / factor.diagonal()).astype(np.float32)
    pending = np.ascontiguousarray(exact[:, order].swapaxes(0, 1))
    steps = np.empty(rows.shape, np.int8)
    for start in range(0, len(order), _BLOCK):
        block = slice(start, start + _BLOCK)
        errors = np.zeros_like(pending[block])
        for place, channel in enumerate(order[block], start):
            wanted = pending[place] - np.tensordot(shares[place, block], errors, 1)
            steps[:, channel] = _round_kernels(wanted, limit)
            errors[place - start] = wanted - steps[:, channel]
        pending[block.stop :] -= np.tensordot(shares[block.stop :, block], errors, 1)
    return steps, scales


def _round_kernels(exact: Array, limit: int) -> Array:
    """Round kernels whose positions are the last axis.

    Neighbouring pixels are alike, so a kernel's errors add up. Where they sum to more than half
    a step, the weights nearest to a tie are rounded the other way until they cancel.
    """
    steps = exact.round()
    if exact.shape[-1] > 1:
        errors = steps - exact
        excess = errors.sum(axis=-1, keepdims=True).round()
        rank = np.argsort(np.argsort(-errors * np.sign(excess), axis=-1), axis=-1)
        steps -= np.sign(excess) * (rank < np.abs(excess))
    return np.asarray(steps.clip(-limit, limit))


def mean_error(rows: Array, steps: Array, scales: Array, input_means: Array, groups: int) -> Array:
    """Compute the mean error that rounding adds to each output channel, to correct its bias."""
    errors = (steps * scales[:, None, None] - rows).sum(axis=2)
    grouped = errors.reshape(groups, -1, errors.shape[1])
    return np.asarray((grouped * input_means.reshape(groups, 1, -1)).sum(axis=2).ravel())
