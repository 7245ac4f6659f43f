"""What every real accelerator has in common, whichever backend drives it."""

import functools
from pathlib import Path

import numpy as np
from onnx import parser

from evo._util.tensors import Tensors
from evo.backends.arithmetic import Arithmetic
from evo.backends.onnxruntime.options import run_options
from evo.backends.onnxruntime.sessions import sessions_for
from evo.backends.overflow import OverflowMonitor
from evo.backends.protocols import Backend, Call, Runner
from evo.errors import DeviceError, EvoError, warn
from evo.models import cache
from evo.models.model import Model, open_model

_TINY = """<ir_version: 8, opset_import: ["": 17]>
    tiny (float[1,1,4,4] x) => (float[1,2,4,4] y) <float[2,1,1,1] w = {2, -1}> {
        scaled = Conv(x, w)
        y = Relu(scaled) }"""


def run_smoke_test(backend: Backend, format: str, must_compile: bool = False) -> str | None:
    """Why a tiny model gives no right answer on this backend, or None if it does."""

    def write(folder: Path) -> None:
        (folder / "tiny.onnx").write_bytes(parser.parse_model(_TINY).SerializeToString())

    model = open_model(cache.entry("tiny", cache.key_of(_TINY), write) / "tiny.onnx")
    x = np.arange(-8, 8, dtype=np.float32).reshape(1, 1, 4, 4)
    try:
        runner = backend.load(model, format)
        if must_compile and not runner.compiled_share:
            return " ".join(runner.notes).rstrip(".")
        y = runner.call({"x": x}, 1, 30).run()["y"]
    except Exception as error:
        return str(error).strip()
    right = np.array_equal(y, np.maximum(np.hstack([2 * x, -x]), 0))
    return None if right else "a tiny model gave the wrong answer"


class Accelerator:
    """Trusts a backend only after a tiny model has run on it."""

    def __init__(self, name: str, backend: Backend, formats: tuple[str, ...]) -> None:
        self._name, self._backend = name, backend
        self._widest = "FP32" if "FP32" in formats else "FP16"
        self._fault = functools.cache(functools.partial(run_smoke_test, backend))

    def check(self) -> None:
        if fault := self._fault(self._widest):
            raise DeviceError(
                f"{self._name} is listed, but does not work: {fault}\nInstall or update its "
                "driver (`evo devices` says which), or rehearse with simulate='always'."
            )

    def load(self, model: Model, format: str) -> Runner:
        self.check()
        # A format is the lowest precision that a device may use, so a higher one will do.
        widened = format == "FP16" and self._fault(format) is not None
        if widened:
            warn(f"{self._name} cannot compute in FP16, so it uses FP32.")
        runner = self._backend.load(model, "FP32" if widened else format)
        return _Runner(runner, model, OverflowMonitor(self._name, runner.precision))


class _Runner(Runner):
    def __init__(self, runner: Runner, model: Model, overflow: OverflowMonitor) -> None:
        self._runner, self.model, self.overflow = runner, model, overflow
        self.precision, self.fallbacks = runner.precision, runner.fallbacks
        self.notes = runner.notes

    def prepare(self, units: int, streams: int) -> None:
        self._runner.prepare(units, streams)

    def call(self, feed: Tensors, units: int, timeout: float) -> Call:
        return _Call(self, self._runner.call(feed, units, timeout), feed)


class _Call(Call):
    def __init__(self, runner: _Runner, call: Call, feed: Tensors) -> None:
        self._runner, self._call, self._feed = runner, call, feed
        self._options = run_options()

    def run(self) -> Tensors:
        try:
            outputs = self._call.run()
        except EvoError:
            raise
        except Exception:
            # A driver's error does not say who is at fault. If the CPU fails too, the frame is.
            if not self._options.terminate:
                sessions_for(self._runner.model, Arithmetic()).run(self._feed, 1, self._options)
            raise
        self._runner.overflow.check(self._feed, outputs)
        return outputs

    def stop(self) -> None:
        self._options.terminate = True
        self._call.stop()
