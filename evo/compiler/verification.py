"""Compares a compiled program with onnxruntime before it is first used."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from evo._util.tensors import Array, Tensors
from evo.compiler.runtime.executable import Executable
from evo.compiler.runtime.program import Flags, Port

Reference = Callable[[Tensors], Tensors]

THREADS = 3  # which divides few layers evenly

_MAX_RELATIVE_NORM = 1e-4  # of an output's error, as in the conformance suite
_MAX_RELATIVE_ERROR = 1e-3  # of one element, against the output's largest
_NOISE_MARGIN = 4  # since two roundings of a deep network can end far apart
NARROW_FLOOR = 5e-3  # of an output's norm: what one rounding to a narrow type can cost
_NOISE_FLOOR = 1e-6  # onnxruntime's sigmoid is no closer than this, however small its value
_SHAKE = 2e-6  # of an input's values: what a few float32 layers round by
_BLANK_SHAKE = 1e-4  # for an input that has no size of its own
_SHAKES = 4
_SPARSE_SHARE = 0.03  # of the pixels


def first_mismatch(
    executable: Executable, reference: Reference, rounded_reference: Reference | None = None
) -> str | None:
    """Describe an input on which the two differ, or return None if they agree on all.

    For a program with narrow layers, `rounded_reference` is the same graph with every rounding that
    is allowed. The program may then be a few times as far from either as they are apart.
    """
    for kind, feed in _trial_inputs(executable.program.inputs):
        found, expected = executable.run(feed, THREADS, Flags()), reference(feed)
        if kind == "a dense":
            alone = executable.run(feed, 1, Flags())
            if any(alone[name].tobytes() != values.tobytes() for name, values in found.items()):
                return "its outputs depend on the number of threads"
        doubted = [name for name in found if not is_close(found[name], expected[name])]
        if doubted and rounded_reference:
            rounded = rounded_reference(feed)
            doubted = [
                x for x in doubted if not is_within_rounding(found[x], expected[x], rounded[x])
            ]
        # An output that magnifies the rounding of its inputs magnifies that of the layers too.
        for nearby in shaken(feed, _SHAKE):
            if not doubted:
                break
            other = reference(nearby)
            doubted = [x for x in doubted if not _is_as_near(found[x], expected[x], other[x])]
        if doubted:
            return f"its output {doubted[0]!r} differs from onnxruntime's on {kind} input"
    return None


def shaken(feed: Tensors, share: float) -> Iterator[Tensors]:
    """Give copies of a feed in which floats move by about this share, and bytes by a step.

    They come in opposite pairs, so that one of the two crosses any threshold that is near.
    """
    random = np.random.default_rng(0)
    for _ in range(_SHAKES):
        moves = {name: random.standard_normal(x.shape) for name, x in feed.items()}
        for sign in 1, -1:
            yield {name: _moved(x, sign * moves[name], share) for name, x in feed.items()}


def _moved(values: Array, moves: Array, share: float) -> Array:
    if values.dtype.kind == "f":
        steps = values * share if values.any() else _BLANK_SHAKE
        return np.asarray(values + steps * moves, values.dtype)
    if values.dtype.name in ("uint8", "int8"):
        limits = np.iinfo(values.dtype)
        return np.asarray((values + np.sign(moves)).clip(limits.min, limits.max), values.dtype)
    return values


def distance(one: Array, other: Array) -> float:
    """The Euclidean distance between two arrays, over the places where both are finite."""
    if one.shape != other.shape or one.dtype.kind in "OU":
        return 0.0
    finite = np.isfinite(one) & np.isfinite(other)
    return float(np.linalg.norm(one[finite].astype(float) - other[finite].astype(float)))


def is_within_noise(found: Array, expected: Array, noise: float, floor: float) -> bool:
    """Whether the error is at most a few times a distance, plus the share `floor` of the norm."""
    noise += floor * distance(expected, np.zeros_like(expected))
    allowed = _NOISE_MARGIN * noise + _NOISE_FLOOR * math.sqrt(found.size)
    return distance(found, expected) <= allowed


def _is_as_near(found: Array, expected: Array, other: Array, floor: float = 0) -> bool:
    """Whether an output is about as near to two correct ones as they are to each other."""
    if found.shape != expected.shape:
        return False
    is_finite = np.isfinite(found)
    is_odd = (is_finite != np.isfinite(expected)) & (is_finite != np.isfinite(other))
    if is_odd.any():
        return False
    noise = distance(expected, other)
    return any(is_within_noise(found, truth, noise, floor) for truth in (expected, other))


def is_within_rounding(found: Array, exact: Array, rounded: Array) -> bool:
    """Whether an output's error is of the size that rounding to a narrow type causes."""
    return _is_as_near(found, exact, rounded, NARROW_FLOOR)


def is_close(found: Array, expected: Array, tolerance: float | None = None) -> bool:
    """Whether two outputs differ only by rounding, with NaN and infinity in the same places."""
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return False
    if expected.dtype.kind != "f":
        return np.array_equal(found, expected)
    finite = np.isfinite(expected)
    if not np.array_equal(found[~finite], expected[~finite], equal_nan=True):
        return False
    truth = expected[finite].astype(float)
    error = np.maximum(abs(found[finite] - truth) - _NOISE_FLOOR, 0)
    if tolerance:  # for the norm alone
        return bool(np.linalg.norm(error) <= tolerance * np.linalg.norm(truth))
    return bool(
        np.linalg.norm(error) <= _MAX_RELATIVE_NORM * np.linalg.norm(truth)
        and error.max(initial=0) <= _MAX_RELATIVE_ERROR * abs(truth).max(initial=0)
    )


def _trial_inputs(ports: Sequence[Port]) -> Iterator[tuple[str, Tensors]]:
    random = np.random.default_rng(0)
    dense = {
        port.name: np.asarray(
            random.random(port.shape)
            if port.dtype == "float32"
            else random.integers(256, size=port.shape)
        ).astype(port.dtype)
        for port in ports
    }
    yield "a dense", dense
    yield "a blank", {name: np.zeros_like(values) for name, values in dense.items()}
    yield "a partly blank", {name: _with_blank_border(values) for name, values in dense.items()}
    # No edge lines up with the tiles of every layer, but scattered pixels fall all over them.
    masks = {name: random.random(x.shape[-2:]) < _SPARSE_SHARE for name, x in dense.items()}
    yield "a sparse", {name: np.asarray(values * masks[name]) for name, values in dense.items()}


def _with_blank_border(values: Array) -> Array:
    """Clear the first third of each long axis but the channels, as a letterbox or a mask would."""
    values = values.copy()
    for axis in range(max(values.ndim - 2, 0), values.ndim):
        if values.shape[axis] > 4:
            values.swapaxes(0, axis)[: values.shape[axis] // 3] = 0
    return values
