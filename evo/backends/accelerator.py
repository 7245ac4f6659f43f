"""Wraps the backend of a real GPU or NPU with what all of them need.

That is a smoke test before the first use, FP32 where FP16 does not work, a warning on FP16
overflow, and telling a bad frame from a failed device.
"""

import contextlib
import functools

from evo._util.options import to_give
from evo._util.stdout import diverting_stdout
from evo._util.tensors import Tensors
from evo.backends.arithmetic import Arithmetic
from evo.backends.failures import device_error
from evo.backends.onnxruntime.options import run_options
from evo.backends.onnxruntime.sessions import sessions_for
from evo.backends.overflow import OverflowMonitor
from evo.backends.protocols import Backend, Call, Runner
from evo.backends.smoke_test import run_smoke_test
from evo.errors import DeviceError, EvoError, ModelError, warn
from evo.models.model import Model


class Accelerator:
    """A backend that loads models only once its device has passed the smoke test."""

    def __init__(
        self,
        name: str,
        backend: Backend,
        formats: tuple[str, ...],
        advice: str = "Check its driver",
    ) -> None:
        self._name, self._backend, self._advice = name, backend, advice
        self._widest_format = "FP32" if "FP32" in formats else "FP16"
        self._smoke_test = functools.cache(functools.partial(run_smoke_test, backend))

    def load(self, model: Model, format: str) -> Runner:
        with diverting_stdout():
            return self._load(model, format)

    def _load(self, model: Model, format: str) -> Runner:
        failure = self._smoke_test(self._widest_format)
        if failure:
            raise DeviceError(
                f"{self._name} is listed, but does not work: {failure}\n{self._advice}, or "
                f"rehearse with {to_give('simulate', 'always')}."
            )
        # A format is the lowest precision that a device may use, so a higher one will do.
        if format == "FP16" and self._smoke_test(format):
            warn(f"{self._name} cannot compute in FP16, so it uses FP32.")
            format = "FP32"
        runner = _AcceleratorRunner(self._name, self._backend.load(model, format), model, format)
        if format == "FP32" and runner.precision != format:
            warn(f"{self._name} computes FP32 in {runner.precision}.")
        return runner


class _AcceleratorRunner(Runner):
    def __init__(self, device: str, runner: Runner, model: Model, format: str) -> None:
        self._runner = runner
        self.device, self.model = device, model
        self.precision = runner.precision or format
        self.fallbacks, self.notes = runner.fallbacks, runner.notes
        self.overflow = OverflowMonitor(device, format)

    def prepare(self, units: int, streams: int) -> None:
        with diverting_stdout():
            self._runner.prepare(units, streams)

    def call(self, feed: Tensors, units: int, timeout: float) -> Call:
        return _AcceleratorCall(self, self._runner.call(feed, units, timeout), feed)


class _AcceleratorCall(Call):
    def __init__(self, runner: _AcceleratorRunner, call: Call, feed: Tensors) -> None:
        self._runner, self._call, self._feed = runner, call, feed
        self._cpu_options = run_options()

    def run(self) -> Tensors:
        try:
            outputs = self._call.run()
        except EvoError:
            raise
        except Exception as error:  # a driver's error does not say who is at fault
            self._check_frame_on_cpu()
            raise device_error(self._runner.device, error) from error
        self._runner.overflow.check(self._feed, outputs)
        return outputs

    def stop(self) -> None:
        self._cpu_options.terminate = True
        self._call.stop()

    def _check_frame_on_cpu(self) -> None:
        """Raise FrameError if the CPU rejects the frame too."""
        if self._cpu_options.terminate:
            return
        # A failure of the CPU's own says nothing of the frame, and must not hide the driver's.
        with contextlib.suppress(DeviceError, ModelError, MemoryError):
            sessions_for(self._runner.model, Arithmetic()).run(self._feed, 1, self._cpu_options)
