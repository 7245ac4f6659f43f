"""Intel's GPUs and NPUs, and any CPU, through OpenVINO.

A compiled model runs only as many requests at once as it has streams. So there is a pool of idle
requests for each width, and more streams are compiled when it runs dry.
"""

import functools
import os
import threading
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import openvino as ov

from evo._util.tensors import Tensors, refusal
from evo.backends.arithmetic import accelerator_arithmetic, arithmetic_of, precision_on_cpu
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
_compiled_in: set[int] = set()  # processes


@functools.cache
def _core() -> ov.Core:
    return ov.Core()


def find(kind: str) -> list[Hardware]:
    names = [name for name in _core().available_devices if name.partition(".")[0] == kind]
    named = [(name, str(_core().get_property(name, "FULL_DEVICE_NAME"))) for name in names]
    return [
        Hardware(full, "OpenVINO", INTEL, _STREAMS, functools.partial(OpenVinoBackend, name))
        for name, full in named
        if kind == "NPU"
        or "Intel" in full  # it lists other OpenCL cards, but does not support them
    ]


@dataclass(frozen=True)
class OpenVinoBackend:
    device: str  # as OpenVINO names it

    def load(self, model: Model, format: str) -> "OpenVinoRunner":
        _compiled_in.add(os.getpid())
        if len(_compiled_in) > 1:
            raise DeviceError(
                "OpenVINO has run in the parent process, and its threads do not survive a fork. "
                "Start children with multiprocessing's 'spawn' method."
            )
        return OpenVinoRunner(self.device, model, format)


def cpu_backend() -> OpenVinoBackend:
    return OpenVinoBackend("CPU")


class OpenVinoRunner(Runner):
    def __init__(self, device: str, model: Model, format: str) -> None:
        self._device, self._model, self._format = device, model, format
        self.inline = self._on_cpu = device == "CPU"
        self.precision = precision_on_cpu(format) if self._on_cpu else format
        self._arithmetic = arithmetic_of(format) if self._on_cpu else accelerator_arithmetic(format)
        self._compiling = threading.Lock()
        self._streams = Counter[int]()
        self._idle = defaultdict[int, list[ov.InferRequest]](list)
        self._inputs: list[str] = []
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
        if wide := [spec for spec in model.inputs if spec.dtype.itemsize == 8]:
            warn(f"OpenVINO computes in 32 bits, so large values of {wide[0]} would be cut short.")

    def prepare(self, units: int, streams: int) -> None:
        with preparing(), self._compiling:
            if streams > self._streams[units]:
                self._compile(units, streams - self._streams[units])

    def call(self, feed: Tensors, units: int, timeout: float) -> "OpenVinoCall":
        return OpenVinoCall(self, feed, units)

    def take(self, units: int) -> ov.InferRequest:
        while True:
            try:
                return self._idle[units].pop()
            except IndexError:
                with preparing(), self._compiling:
                    if not self._idle[units]:
                        self._compile(units, max(1, self._streams[units]))

    def give_back(self, units: int, request: ov.InferRequest) -> None:
        self._idle[units].append(request)

    def infer(self, request: ov.InferRequest, feed: Tensors) -> Tensors:
        try:
            # Shared inputs or outputs would let a later frame overwrite the caller's arrays.
            values = request.infer(
                {n: np.asarray(feed[name], order="C") for n, name in enumerate(self._inputs)}
            )
        except Exception as error:
            if self._on_cpu:
                raise refusal(feed, error) from None
            raise
        return {spec.name: values[n] for n, spec in enumerate(self._model.outputs)}

    def _compile(self, units: int, streams: int) -> None:
        path = export_portable(self._model, self._arithmetic)
        try:
            compiled = _core().compile_model(path, self._device, self._settings(units, streams))
        except RuntimeError as error:
            kind = ModelError if self._on_cpu else DeviceError
            reason = str(error).replace(str(path), self._model.path.name).strip()
            raise kind(f"OpenVINO cannot load {self._model.path}: {reason}") from None
        # It drops the inputs that nothing reads, and may give one the name of an output too.
        places = {spec.name: place for place, spec in enumerate(self._model.inputs)}
        self._inputs = [
            min(places.keys() & port.names, key=places.__getitem__) for port in compiled.inputs
        ]
        self._idle[units] += [compiled.create_infer_request() for _ in range(streams)]
        self._streams[units] += streams

    def _settings(self, units: int, streams: int) -> dict[str, Any]:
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
        self._request = request = self._runner.take(self._units)
        try:
            if self._stopped:
                raise DeviceError("stopped before it began")
            return self._runner.infer(request, self._feed)
        finally:
            self._request = None
            if self._stopped:  # `stop` may be about to cancel it, so no other frame may have it
                request = request.get_compiled_model().create_infer_request()
            self._runner.give_back(self._units, request)

    def stop(self) -> None:
        self._stopped = True
        if request := self._request:
            request.cancel()
