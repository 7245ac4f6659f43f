"""Compares a compiled program with onnxruntime before it is first used."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from evo.compiler.runtime.executable import Executable
from evo.compiler.runtime.program import Flag, Flags, Port
from evo.tensors import Array, Tensors

Reference = Callable[[Tensors], Tensors]

_MAX_RELATIVE_NORM = 1e-4  # of an output's error, as in the conformance suite
_MAX_RELATIVE_ERROR = 1e-3  # of one element, against the output's largest
_NOISE_FLOOR = 1e-6  # onnxruntime's sigmoid is no closer than this, however small its value


def first_mismatch(executable: Executable, reference: Reference) -> str | None:
    """Describe an input on which the two differ, or return None if they agree on all."""
    for kind, feed in _trial_inputs(executable.program.inputs):
        flags = Flags()
        found, expected = executable.run(feed, 1, flags), reference(feed)
        if flags[Flag.NOT_FINITE]:  # onnxruntime would be given this frame
            continue
        for name, values in found.items():
            if not is_close(values, expected[name]):
                return f"its output {name!r} differs from onnxruntime's on {kind} input"
    return None


def is_close(found: Array, expected: Array) -> bool:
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
