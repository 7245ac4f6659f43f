"""Compares a compiled program with onnxruntime before it is first used.

A near tie can change what follows a decision, such as a TopK, by any amount. So the reference is
*cut* at the tensors that decisions are made from: it computes each, for comparison, but goes on
from the program's own value. Both then decide from the same bits. Cutting at every tensor compares
each layer by itself, which finds the one at fault.
"""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from evo._util.tensors import Array, Tensors
from evo.compiler.errors import OutOfRangeError
from evo.compiler.operations import WinogradConvolution, WinogradProduct
from evo.compiler.runtime.executable import Executable
from evo.compiler.runtime.program import Flags, Probe, Program

Reference = Callable[[Tensors], Tensors]
"""Runs a graph. If that is cut, the feed has the cut tensors too, and so has the result."""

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


class Mismatch(NamedTuple):
    tensors: list[str]  # that differ; none if the code gave up, so that nothing was compared
    description: str


def first_mismatch(
    executable: Executable,
    reference: Reference,
    rounded_reference: Reference | None = None,
    cuts: Sequence[Probe] = (),
    shakes: int = _SHAKES,
) -> Mismatch | None:
    """Describe an input on which the two differ, or return None if they agree on all.

    For a program with narrow layers, `rounded_reference` is the same graph with every rounding that
    is allowed. The program may then be a few times as far from either as they are apart.
    """
    program, is_first = executable.program, True
    steady = {x.name for x in cuts if x.is_deciding or x.dtype != "float32"}
    for kind, inputs in _trial_inputs(program):
        try:
            found = executable.run(inputs, THREADS, Flags(), probes=cuts)
            alone = executable.run(inputs, 1, Flags(), probes=cuts) if is_first else {}
        except OutOfRangeError:
            continue
        is_first = False
        for name in (*(cut.name for cut in cuts), *alone) if alone else ():
            if alone[name].tobytes() != found[name].tobytes():
                return Mismatch([name], "its outputs depend on the number of threads")
        feed = inputs | {cut.name: found[cut.name] for cut in cuts}
        expected = reference(feed)
        doubted = [name for name in found if not is_close(found[name], expected[name])]
        if doubted and rounded_reference:
            rounded = rounded_reference(feed)
            doubted = [
                x for x in doubted if not is_within_rounding(found[x], expected[x], rounded[x])
            ]
        # An output that magnifies the rounding of its inputs magnifies that of the layers too.
        for nearby in shaken(feed, _SHAKE, steady, shakes) if doubted else ():
            other = reference(nearby)
            doubted = [x for x in doubted if not _is_as_near(found[x], expected[x], other[x])]
            if not doubted:
                break
        if doubted:
            problem = f"its output {doubted[0]!r} differs from onnxruntime's on {kind} input"
            return Mismatch(doubted, problem)
        if all(np.isfinite(x).all() for x in expected.values()) and not uses_winograd(program):
            break  # another input would show nothing more
    return Mismatch([], "its values are out of the kernels' range") if is_first else None


def uses_winograd(program: Program) -> bool:
    kernels = WinogradConvolution.__name__, WinogradProduct.__name__
    return any(layer.kernel in kernels for layer in program.layers)


def shaken(
    feed: Tensors, share: float, steady: Collection[str] = (), shakes: int = _SHAKES
) -> Iterator[Tensors]:
    """Give copies of a feed in which floats move by about this share, and bytes by a step.

    They come in opposite pairs, so that one of the two crosses any threshold that is near.
    """
    random = np.random.default_rng(0)
    for _ in range(shakes):
        names = (name for name in feed if name not in steady)
        moves = {name: random.standard_normal(feed[name].shape, np.float32) for name in names}
        for sign in 1, -1:
            yield feed | {name: _moved(feed[name], sign * x, share) for name, x in moves.items()}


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
    # The least difference before rounding to float16 can be a whole step after it.
    step = abs(np.spacing(expected[finite])) if expected.dtype == np.float16 else 0
    error = np.maximum(abs(found[finite] - truth) - _NOISE_FLOOR - step, 0)
    if tolerance:  # for the norm alone
        return bool(np.linalg.norm(error) <= tolerance * np.linalg.norm(truth))
    return bool(
        np.linalg.norm(error) <= _MAX_RELATIVE_NORM * np.linalg.norm(truth)
        and error.max(initial=0) <= _MAX_RELATIVE_ERROR * abs(truth).max(initial=0)
    )


def _trial_inputs(program: Program) -> Iterator[tuple[str, Tensors]]:
    """Give signed noise, and then positive noise with the blank areas that strain Winograd."""
    random, dense, patchy = np.random.default_rng(0), dict[str, Array](), dict[str, Array]()
    for name, shape, dtype in program.inputs:
        values: Array
        if np.dtype(dtype).kind == "f":
            values = random.standard_normal(shape, np.float32)
            dense[name], patchy[name] = values, _with_blanks(abs(values) / 3, random)
        elif dtype in ("uint8", "int8"):
            values = random.integers(256, size=shape)
            dense[name], patchy[name] = values, _with_blanks(values, random)
        else:  # a mask, an index or a size. If 0 is no good, the second input has none.
            dense[name], patchy[name] = random.integers(2, size=shape), np.ones(shape)
    for kind, feed in ("a dense", dense), ("a partly blank", patchy):
        yield kind, {x.name: np.asarray(feed[x.name]).astype(x.dtype) for x in program.inputs}


def _with_blanks(values: Array, random: np.random.Generator) -> Array:
    """Along the height and the width, clear the first quarter, and leave the second one sparse.

    No edge lines up with the tiles of every layer, but scattered pixels fall all over them.
    """
    shape = values.shape[-3:] if values.shape[-1:] <= (4,) else values.shape[-2:]
    plane = tuple(size if size > 4 else 1 for size in shape)  # a shorter axis holds colours
    is_kept, is_scattered = np.ones(plane, bool), random.random(plane) < _SPARSE_SHARE
    for place, size in zip(np.indices(plane, sparse=True), plane, strict=True):
        is_kept &= (place >= size // 2) | ((place >= size // 4) & is_scattered)
    return np.asarray(values * is_kept)
