"""Compares a compiled program with onnxruntime before it is first used."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from evo._util.tensors import Array, Tensors
from evo.compiler.runtime.executable import Executable
from evo.compiler.runtime.program import Flag, Flags, Port

Reference = Callable[[Tensors], Tensors]

_MAX_RELATIVE_NORM = 1e-4  # of an output's error, as in the conformance suite
_MAX_RELATIVE_ERROR = 1e-3  # of one element, against the output's largest
_NOISE_MARGIN = 4  # since two roundings of a deep network can end far apart
_NARROW_FLOOR = 5e-3  # of an output's norm: what one rounding to a narrow type can cost
_NOISE_FLOOR = 1e-6  # onnxruntime's sigmoid is no closer than this, however small its value


def first_mismatch(
    executable: Executable, reference: Reference, rounded_reference: Reference | None = None
) -> str | None:
    """Describe an input on which the two differ, or return None if they agree on all.

    For a program with narrow layers, `rounded_reference` is the same graph with every rounding that
    is allowed. The program may then be a few times as far from either as they are apart.
    """
    for kind, feed in _trial_inputs(executable.program.inputs):
        flags = Flags()
        found, expected = executable.run(feed, 1, flags), reference(feed)
        if flags[Flag.OUT_OF_RANGE]:
            return f"its values are out of range on {kind} input"
        rounded = rounded_reference(feed) if rounded_reference else {}
        for name, values in found.items():
            if is_close(values, expected[name]):
                continue
            if not rounded or not is_within_rounding(values, expected[name], rounded[name]):
                return f"its output {name!r} differs from onnxruntime's on {kind} input"
    return None


def is_within_rounding(found: Array, exact: Array, rounded: Array) -> bool:
    """Whether an output's error is of the size that rounding to a narrow type causes."""
    finite = np.isfinite(exact) & np.isfinite(rounded)
    found, exact, rounded = (x[finite].astype(float) for x in (found, exact, rounded))
    error = min(np.linalg.norm(found - exact), np.linalg.norm(found - rounded))
    noise = np.linalg.norm(rounded - exact) + _NARROW_FLOOR * np.linalg.norm(exact)
    return bool(error <= _NOISE_MARGIN * noise)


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


def _with_blank_border(values: Array) -> Array:
    """Clear the first third of each long axis but the channels, as a letterbox or a mask would."""
    values = values.copy()
    for axis in range(max(values.ndim - 2, 0), values.ndim):
        if values.shape[axis] > 4:
            values.swapaxes(0, axis)[: values.shape[axis] // 3] = 0
    return values
