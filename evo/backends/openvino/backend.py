"""The backend for Intel's GPUs and NPUs, and any CPU, through OpenVINO.

A compiled model runs only as many requests at once as it has streams. So there is a pool of idle
requests for each number of units (and on an NPU, for each shape), and more streams are compiled
when it is empty.
"""

import functools
import threading
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import openvino as ov

from evo._util.options import advice, to_give
from evo._util.tensors import Tensors
from evo._util.text import listing
from evo.backends.arithmetic import accelerator_arithmetic, arithmetic_of, precision_on_cpu
from evo.backends.failures import classify_cpu_error, device_error, is_resource_failure
from evo.backends.forking import check_not_forked
from evo.backends.host_cpu import saturates_8_bit
from evo.backends.onnxruntime.graph_cache import export_portable
from evo.backends.openvino.compiler import Shapes, compile_cached, input_name
from evo.backends.preparation import preparing
from evo.backends.protocols import Call, Runner
from evo.backends.selection.hardware import INTEL, Hardware, ask_in_child
from evo.errors import DeviceError, FrameError, ModelError, warn
from evo.graph.metadata import FORMAT_KEY
from evo.models.model import Model

_STREAMS = 2
# The CPU plugin keeps the kernels that it builds for each input size: by default, 5,000 of a kind.
_CACHED_KERNELS = 64
_MOST_NPU_SHAPES = 64  # each is a compiled model of its own


@functools.cache
def _core() -> ov.Core:
    return ov.Core()


def find(kind: str) -> list[Hardware]:
    """List Intel's devices of a kind, "GPU" or "NPU"."""
    return [
        Hardware(name, "OpenVINO", INTEL, _STREAMS, functools.partial(OpenVinoBackend, device))
        for device, name in _accelerators().items()
        if device.startswith(kind)
        if kind == "NPU" or "Intel" in name  # it lists other OpenCL cards, but cannot use them
    ]


@functools.cache
def _accelerators() -> dict[str, str]:
    # Listing starts every OpenCL driver, NVIDIA's among them.
    return ask_in_child(_full_device_names)


def _full_device_names() -> dict[str, str]:
    devices = (device for device in _core().available_devices if device != "CPU")
    return {device: str(_core().get_property(device, "FULL_DEVICE_NAME")) for device in devices}


@dataclass(frozen=True)
class OpenVinoBackend:
    device: str  # as OpenVINO names it

    def load(self, model: Model, format: str) -> "OpenVinoRunner":
        check_not_forked("OpenVINO")
        return OpenVinoRunner(self.device, model, format)


def cpu_backend() -> OpenVinoBackend:
    return OpenVinoBackend("CPU")


class _Layout(NamedTuple):
    """What a pool's requests are compiled for."""

    units: int
    shapes: Shapes


def _fixed_shapes(model: Model) -> Shapes:
    """Return the shapes to compile for on an NPU. Raises DeviceError if they are not known."""
    shapes = model.expected_shapes()
    if shapes is None:
        free = listing((str(spec) for spec in model.inputs if not spec.static), "and")
        in_recipe = "width and height in preprocess"
        size = advice(in_recipe, "--width and --height", in_recipe)
        raise DeviceError(
            f"An NPU needs fixed sizes, but {model.path.name} takes {free}. Give {size}, or "
            "export the model with fixed sizes."
        )
    return tuple(shapes.items())


def _check_fits_32_bits(feed: Tensors) -> None:
    """Raise FrameError for a 64-bit integer that OpenVINO would cut short."""
    for name, array in feed.items():
        is_wide = array.dtype.kind in "iu" and array.dtype.itemsize == 8
        if is_wide and (array.astype(np.int32) != array).any():
            raise FrameError(
                f"Input {name!r} has a value that does not fit in the 32 bits with which OpenVINO "
                f"computes. Use the CPU with {to_give('backend', 'onnxruntime')}."
            )


class OpenVinoRunner(Runner):
    """A model compiled for one OpenVINO device, with its pools of inference requests."""

    def __init__(self, device: str, model: Model, format: str) -> None:
        self._device, self._model, self._format = device, model, format
        self.inline = self._on_cpu = device == "CPU"
        self.precision = precision_on_cpu(format) if self._on_cpu else format
        self._arithmetic = arithmetic_of(format) if self._on_cpu else accelerator_arithmetic(format)
        self._compile_lock = threading.Lock()
        self._streams = Counter[_Layout]()
        self._idle = defaultdict[_Layout, list[ov.InferRequest]](list)
        self._on_npu = device.startswith("NPU")
        self._usual_shapes = _fixed_shapes(model) if self._on_npu else ()
        if self._on_npu and FORMAT_KEY in model.metadata:
            self.notes = ("An NPU may compute in FP16 the layers that this file leaves in FP32.",)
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
            warn(f"OpenVINO computes in 32 bits, so {wide[0]} cannot use its full range.")

    def prepare(self, units: int, streams: int) -> None:
        layout = _Layout(units, self._usual_shapes)
        with preparing(), self._compile_lock:
            if streams > self._streams[layout]:
                self._compile(layout, streams - self._streams[layout])

    def call(self, feed: Tensors, units: int, timeout: float) -> "OpenVinoCall":
        shapes = tuple((name, np.shape(feed[name])) for name, _ in self._usual_shapes)
        return OpenVinoCall(self, feed, _Layout(units, shapes))

    def acquire_request(self, layout: _Layout) -> ov.InferRequest:
        """Take an idle request from the pool, doubling the streams if there is none."""
        while True:
            try:
                return self._idle.get(layout, []).pop()
            except IndexError:
                with preparing(), self._compile_lock:
                    if layout.shapes != self._usual_shapes and layout not in self._streams:
                        self._compile_new_shapes(layout)
                    elif not self._idle[layout]:
                        self._compile(layout, max(1, self._streams[layout]))

    def release_request(self, layout: _Layout, request: ov.InferRequest) -> None:
        """Return a request to the pool."""
        self._idle[layout].append(request)

    def infer(self, request: ov.InferRequest, feed: Tensors) -> Tensors:
        """Run a frame on a request. An accelerator's errors are left to accelerator.py."""
        _check_fits_32_bits(feed)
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

    def _compile_new_shapes(self, layout: _Layout) -> None:
        """Compile for the NPU a frame's unusual shapes, such as those of a larger batch."""
        shapes = ", ".join(f"{name} {shape}" for name, shape in layout.shapes)
        if len(self._streams) >= _MOST_NPU_SHAPES:
            raise FrameError(
                f"The NPU cannot run on {shapes}: it has already been compiled for "
                f"{_MOST_NPU_SHAPES} other shapes. Resize the frames to one size."
            )
        try:
            self._compile(layout, 1)
        except DeviceError as error:
            if is_resource_failure(error):
                raise
            raise FrameError(f"The NPU cannot run on {shapes}: {error}") from None

    def _compile(self, layout: _Layout, streams: int) -> None:
        """Compile the model for `streams` more calls at once, and pool their requests."""
        path = export_portable(self._model, self._arithmetic)
        settings = self._settings(layout.units, streams)
        try:
            if self._on_cpu:
                compiled = _core().compile_model(path, self._device, settings)
            else:
                compiled = compile_cached(
                    _core(), self._model, path, self._device, settings, layout.shapes
                )
        except (RuntimeError, MemoryError) as error:
            if is_resource_failure(error):
                raise device_error("OpenVINO", error) from None
            kind = ModelError if self._on_cpu else DeviceError
            reason = str(error).replace(str(path), self._model.path.name).strip()
            raise kind(f"OpenVINO cannot load {self._model.path}: {reason}") from None
        # It drops the inputs that nothing reads.
        self._inputs = [input_name(self._model, port.names) for port in compiled.inputs]
        ports = *compiled.inputs, *compiled.outputs
        self._is_dynamic = any(port.get_partial_shape().is_dynamic for port in ports)
        self._idle[layout] += [compiled.create_infer_request() for _ in range(streams)]
        self._streams[layout] += streams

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
        settings: dict[str, Any] = {
            "PERFORMANCE_HINT": "LATENCY" if units == _STREAMS else "THROUGHPUT",
            "EXECUTION_MODE_HINT": "ACCURACY",  # or every FP32 layer would be computed in FP16
            "ALLOW_AUTO_BATCHING": False,  # a frame would wait up to a second for a batch to fill
        }
        if self._format == "FP32":
            settings["INFERENCE_PRECISION_HINT"] = "f32"
        return settings


class OpenVinoCall(Call):
    def __init__(self, runner: OpenVinoRunner, feed: Tensors, layout: _Layout) -> None:
        self._runner, self._feed, self._layout = runner, feed, layout
        self._request: ov.InferRequest | None = None
        self._stopped = False

    def run(self) -> Tensors:
        self._request = request = self._runner.acquire_request(self._layout)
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
            self._runner.release_request(self._layout, request)

    def stop(self) -> None:
        self._stopped = True
        if request := self._request:
            request.cancel()
