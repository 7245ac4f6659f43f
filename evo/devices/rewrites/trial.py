"""A rewritten graph is kept only if it is seen to give what the plain one does.

The rules rely on inferred shapes, and for a few operators, such as a Resize by 0.7, onnxruntime's
inference disagrees with its own kernel.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from evo.devices.ort_options import Level, cpu_session, run_options, session_options
from evo.tensors import Array, TensorSpec, noise

_TOLERANCE = 1e-4  # of an output's largest value
_FREE_SIDE = 64


def agree(plain: Path, rewritten: Path, inputs: Sequence[TensorSpec]) -> bool:
    try:
        feed = {spec.name: noise(spec, _shape(spec)) for spec in inputs}
        return all(map(_close, _outputs(rewritten, feed), _outputs(plain, feed)))
    except Exception:  # perhaps it only takes no noise, but then nothing has been shown
        return False


def _shape(spec: TensorSpec) -> list[int]:
    assert spec.shape is not None
    return [x if isinstance(x, int) else _FREE_SIDE if n else 1 for n, x in enumerate(spec.shape)]


def _outputs(path: Path, feed: dict[str, Array]) -> Any:
    session = cpu_session(path, session_options(1, Level.ORT_DISABLE_ALL))
    return session.run(None, feed, run_options())


def _close(found: Array, expected: Array) -> bool:
    margin = _TOLERANCE * float(abs(expected[np.isfinite(expected)].astype(float)).max(initial=0))
    return found.shape == expected.shape and np.allclose(found, expected, 0, margin, equal_nan=True)
