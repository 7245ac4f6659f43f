"""The backend for Intel's GPUs and NPUs, and any CPU, through OpenVINO.

A compiled model runs only as many requests at once as it has streams. So there is a pool of idle
requests for each number of units, and more streams are compiled when it is empty.
"""

import functools
import os
import threading
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import openvino as ov

from evo._util.tensors import Tensors
from evo.backends.arithmetic import accelerator_arithmetic, arithmetic_of, precision_on_cpu
from evo.backends.failures import classify_cpu_error, device_error, is_resource_failure
from evo.backends.hardware import INTEL, Hardware
from evo.backends.host_cpu import saturates_8_bit
from evo.backends.onnxruntime.graph_cache import export_portable
from evo.backends.preparation import preparing
from evo.backends.protocols import Call, Runner
from evo.errors import DeviceError, ModelError, warn
from evo.graph.metadata import FORMAT_KEY
from evo.models.model import Model

_STREAMS = 2
# The CPU plugin keeps the kernels that it builds for each input size: by default, 5,000 of a kind.
_CACHED_KERNELS = 64
_used_in_processes: set[int] = set()  # holds two ids in a child that was forked after a use


@functools.cache
def _core() -> ov.Core:
    return ov.Core()


def find(kind: str) -> list[Hardware]:
    """List Intel's devices of a kind, "GPU" or "NPU"."""
    found = []
    for device in _core().available_devices:
        if device.partition(".")[0] != kind:
            continue
        name = str(_core().get_property(device, "FULL_DEVICE_NAME"))
        if kind == "NPU" or "Intel" in name:  # it lists other OpenCL cards, but cannot use them
            open_backend = functools.partial(OpenVinoBackend, device)
            found.append(Hardware(name, "OpenVINO", INTEL, _STREAMS, open_backend))
    return found


@dataclass(frozen=True)
class OpenVinoBackend:
    device: str  # as OpenVINO names it

    def load(self, model: Model, format: str) -> "OpenVinoRunner":
        _used_in_processes.add(os.getpid())
        if len(_used_in_processes) > 1:
            raise DeviceError(
                "OpenVINO has run in the parent process, and its threads do not survive a fork. "
                "Start children with multiprocessing's 'spawn' method."
            )
        return OpenVinoRunner(self.device, model, format)


def cpu_backend() -> OpenVinoBackend:
    return OpenVinoBackend("CPU")


class OpenVinoRunner(Runner):
    """A model compiled for one OpenVINO device, with its pools of inference requests."""

    def __init__(self, device: str, model: Model, format: str) -> None:
        self._device, self._model, self._format = device, model, format
        self.inline = self._on_cpu = device == "CPU"
        self.precision = precision_on_cpu(format) if self._on_cpu else format
        self._arithmetic = arithmetic_of(format) if self._on_cpu else accelerator_arithmetic(format)
        self._compile_lock = threading.Lock()
        self._streams = Counter[int]()
        self._idle = defaultdict[int, list[ov.InferRequest]](list)
        self._inputs: list[str] = []
        self._is_dynamic = False  # whether tensors are allocated as a frame runs
        if (
            self._on_cpu
            and model.quantised
            and FORMAT_KEY not in model.metadata
            and saturates_8_bit()
        ):
            warn(
                "On a CPU without VNNI, OpenVINO overflows on 8-bit weights that use their full "
                "range. Check this model with `evo compare`, or quantise it with `evo convert`."
            )
        wide = [spec for spec in model.inputs if spec.dtype.itemsize == 8]
        if wide:
            warn(f"OpenVINO computes in 32 bits, so large values of {wide[0]} would be cut short.")

    def prepare(self, units: int, streams: int) -> None:
        with preparing(), self._compile_lock:
            if streams > self._streams[units]:
                self._compile(units, streams - self._streams[units])

    def call(self, feed: Tensors, units: int, timeout: float) -> "OpenVinoCall":
        return OpenVinoCall(self, feed, units)

    def acquire_request(self, units: int) -> ov.InferRequest:
        """Take an idle request from the pool, doubling the streams if there is none."""
        while True:
            try:
                return self._idle[units].pop()
            except IndexError:
                with preparing(), self._compile_lock:
                    if not self._idle[units]:
                        self._compile(units, max(1, self._streams[units]))

    def release_request(self, units: int, request: ov.InferRequest) -> None:
        """Return a request to the pool."""
        self._idle[units].append(request)

    def infer(self, request: ov.InferRequest, feed: Tensors) -> Tensors:
        """Run a frame on a request. An accelerator's errors are left to accelerator.py."""
        try:
            inputs = dict(enumerate(np.asarray(feed[name], order="C") for name in self._inputs))
            # Both ways copy. Sharing would let a later frame overwrite the caller's arrays.
            if self._is_dynamic:
                # If a tensor cannot grow, `infer` raises nothing, and returns the outputs of the
                # request's previous frame. Only the asynchronous call reports the failure.
                request.start_async(inputs)
                request.wait()
                values = request.results
            else:
                values = request.infer(inputs)
        except Exception as error:
            if self._on_cpu:
                raise classify_cpu_error("OpenVINO", self._model, feed, error) from None
            raise
        return {spec.name: values[index] for index, spec in enumerate(self._model.outputs)}

    def _compile(self, units: int, streams: int) -> None:
        """Compile the model for `streams` more calls at once, and pool their requests."""
        path = export_portable(self._model, self._arithmetic)
        try:
            compiled = _core().compile_model(path, self._device, self._settings(units, streams))
        except (RuntimeError, MemoryError) as error:
            if is_resource_failure(error):
                raise device_error("OpenVINO", error) from None
            kind = ModelError if self._on_cpu else DeviceError
            reason = str(error).replace(str(path), self._model.path.name).strip()
            raise kind(f"OpenVINO cannot load {self._model.path}: {reason}") from None
        # It drops the inputs that nothing reads, and may give one the name of an output too.
        positions = {spec.name: index for index, spec in enumerate(self._model.inputs)}
        self._inputs = [
            min(positions.keys() & port.names, key=positions.__getitem__)
            for port in compiled.inputs
        ]
        ports = *compiled.inputs, *compiled.outputs
        self._is_dynamic = any(port.get_partial_shape().is_dynamic for port in ports)
        self._idle[units] += [compiled.create_infer_request() for _ in range(streams)]
        self._streams[units] += streams

    def _settings(self, units: int, streams: int) -> dict[str, Any]:
        """Return OpenVINO's configuration for `streams` calls at once, each on `units` units."""
        if self._on_cpu:
            return {
                "NUM_STREAMS": streams,
                "INFERENCE_NUM_THREADS": units * streams,
                "ENABLE_CPU_PINNING": False,  # other engines share these cores
                "ENABLE_HYPER_THREADING": True,  # the budget has decided that already
                "INFERENCE_PRECISION_HINT": "f32",  # some CPUs would choose bf16
                "CPU_RUNTIME_CACHE_CAPACITY": str(_CACHED_KERNELS),
            }
        settings = {"PERFORMANCE_HINT": "LATENCY" if units == _STREAMS else "THROUGHPUT"}
        if self._format == "FP32":
            settings["INFERENCE_PRECISION_HINT"] = "f32"
        return settings


class OpenVinoCall(Call):
    def __init__(self, runner: OpenVinoRunner, feed: Tensors, units: int) -> None:
        self._runner, self._feed, self._units = runner, feed, units
        self._request: ov.InferRequest | None = None
        self._stopped = False

    def run(self) -> Tensors:
        self._request = request = self._runner.acquire_request(self._units)
        succeeded = False
        try:
            if self._stopped:
                raise DeviceError("stopped before it began")
            outputs = self._runner.infer(request, self._feed)
            succeeded = True
            return outputs
        finally:
            self._request = None
            # No other frame may have a request that failed, or that `stop` may be about to cancel.
            if self._stopped or not succeeded:
                request = request.get_compiled_model().create_infer_request()
            self._runner.release_request(self._units, request)

    def stop(self) -> None:
        self._stopped = True
        if request := self._request:
            request.cancel()
