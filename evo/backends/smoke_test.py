"""Checks that a backend works, by running a tiny model on it."""

from pathlib import Path

import numpy as np
from onnx import parser

from evo import cache
from evo.backends.protocols import Backend
from evo.models.model import open_model

_TINY_MODEL = """<ir_version: 8, opset_import: ["": 17]>
    tiny (float[1,1,4,4] x) => (float[1,2,4,4] y) <float[2,1,1,1] w = {2, -1}> {
        scaled = Conv(x, w)
        y = Relu(scaled) }"""
_TIMEOUT_S = 30


def run_smoke_test(backend: Backend, format: str, must_compile: bool = False) -> str | None:
    """Run a tiny model. Return None if its answer is right, and otherwise what went wrong.

    With `must_compile`, it is also a failure if Evo's own kernels did not run the model.
    """

    def write_model(folder: Path) -> None:
        (folder / "tiny.onnx").write_bytes(parser.parse_model(_TINY_MODEL).SerializeToString())

    model = open_model(cache.entry("tiny", cache.key_of(_TINY_MODEL), write_model) / "tiny.onnx")
    x = np.arange(-8, 8, dtype=np.float32).reshape(1, 1, 4, 4)
    try:
        runner = backend.load(model, format)
        if must_compile and not runner.compiled_share:
            return " ".join(runner.notes).rstrip(".")
        runner.prepare(1, 1)
        y = runner.call({"x": x}, 1, _TIMEOUT_S).run()["y"]
    except Exception as error:
        return str(error).strip() or type(error).__name__
    expected = np.maximum(np.hstack([2 * x, -x]), 0)
    return None if np.array_equal(y, expected) else "a tiny model gave the wrong answer"
