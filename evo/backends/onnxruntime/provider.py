"""Runs a model on a GPU through one of onnxruntime's execution providers."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

import onnxruntime as ort
from onnxruntime.capi import onnxruntime_inference_collection as original

from evo import cache
from evo._util import limits
from evo._util.tensors import Tensors
from evo.backends.arithmetic import accelerator_arithmetic
from evo.backends.forking import check_not_forked
from evo.backends.onnxruntime.graph_cache import export_portable
from evo.backends.onnxruntime.options import Level, run_options, session_options
from evo.backends.onnxruntime.run_lock import RunLock
from evo.backends.protocols import Call, Runner
from evo.backends.selection.hardware import Hardware
from evo.errors import DeviceError
from evo.models.model import Model

_EMULATED_8_BIT = "8-bit values, computed in FP32"
# If two threads register one plugin at once, both succeed, and its first session then crashes.
_registration_lock = threading.Lock()


@dataclass(frozen=True)
class Provider:
    """The backend for one device of an execution provider.

    `configure` asks for the provider, given the format: it changes the session's options, or
    returns a list of providers. `lock` is held while a session is created or run. `precisions`
    says in words what really runs, for each format that the provider does not take literally.
    """

    name: str
    configure: Callable[[ort.SessionOptions, str], list[Any] | None]
    lock: RunLock | None = None
    precisions: Mapping[str, str] = field(default_factory=dict)
    has_8_bit: bool = True  # whether it has an 8-bit convolution
    reads_external_weights: bool = True
    if_not_loaded: str = ""  # a sentence of advice

    def load(self, model: Model, format: str) -> "ProviderRunner":
        check_not_forked(self.name)
        return ProviderRunner(self, model, format)


def is_discrete(adapter: ort.OrtEpDevice) -> bool:
    """Return whether a device is known to be a discrete card. On Linux, only NVIDIA's are."""
    return bool(adapter.device.metadata.get("Discrete") == "1")


def list_adapters(provider: str) -> list[ort.OrtEpDevice]:
    """List a provider's devices: discrete cards first, then by address."""

    def sort_key(adapter: ort.OrtEpDevice) -> tuple[bool, list[tuple[str, str]]]:
        return not is_discrete(adapter), sorted(adapter.device.metadata.items())

    adapters = [adapter for adapter in ort.get_ep_devices() if adapter.ep_name == provider]
    return sorted(adapters, key=sort_key)


def list_plugin_adapters(plugin: ModuleType) -> list[ort.OrtEpDevice]:
    """Register the provider in a plugin's package, and list its devices."""
    provider = plugin.get_ep_name()
    with _registration_lock:
        if not list_adapters(provider):  # the host program may have registered it
            try:
                path = plugin.get_library_path()
                ort.register_execution_provider_library(f"evo-{provider}", path)
            except Exception as error:
                if "already registered" not in str(error):  # with no devices
                    raise
        return list_adapters(provider)


def describe_adapter(
    adapter: ort.OrtEpDevice, backend: str, lock: RunLock, has_8_bit: bool = True
) -> Hardware:
    """Describe one of a provider's devices as `Hardware` with one stream."""

    def configure(options: ort.SessionOptions, format: str) -> None:
        options.add_provider_for_devices([adapter], {})

    device = adapter.device
    if device.type == ort.OrtHardwareDeviceType.CPU:
        name = "A software driver on the CPU"
    else:
        name = device.metadata.get("Description") or f"{device.vendor} GPU".strip()
    provider = Provider(adapter.ep_name, configure, lock, has_8_bit=has_8_bit)
    return Hardware(name, backend, device.vendor_id, 1, lambda: provider)


class ProviderRunner(Runner):
    """A model loaded in one session of the provider, which serves every stream."""

    def __init__(self, provider: Provider, model: Model, format: str) -> None:
        path = export_portable(model, accelerator_arithmetic(format))
        # Nodes that fall back get the stream's own thread, and no pool.
        options = session_options(1, Level.ORT_ENABLE_ALL)
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        options.enable_mem_pattern = False  # DirectML forbids it, and it grows with each shape
        self.precision = provider.precisions.get(format, format)
        if format == "I8" and not provider.has_8_bit:
            self.precision = _EMULATED_8_BIT
            # The weights are then turned into floats once, and not for every frame.
            options.add_session_config_entry("session.disable_quant_qdq", "1")
        with contextlib.ExitStack() as stack:
            if not provider.reads_external_weights:
                path = stack.enter_context(_in_one_file(path))
            try:
                with provider.lock.for_loading if provider.lock else contextlib.nullcontext():
                    providers = provider.configure(options, format)
                    self.session = original.InferenceSession(
                        path, options, providers, enable_fallback=0
                    )
            except Exception as error:  # onnxruntime's errors derive from Exception alone
                reason = f"{provider.name} cannot load {model.path.name}: {error}"
                raise DeviceError(reason) from None
        if provider.name not in self.session.get_providers():
            reason = f"{provider.name} did not load, so the CPU would run the model"
            raise DeviceError(f"{reason}. {provider.if_not_loaded}".rstrip(". "))
        parts = self.session.get_provider_graph_assignment_info()
        if parts and all(part.ep_name != provider.name for part in parts):
            raise DeviceError(
                f"{provider.name} can run no node of {model.path.name}, so the CPU would run "
                "them all. List the CPU instead."
            )
        cpu_parts = [part for part in parts if part.ep_name != provider.name]
        cpu_nodes = [node for part in cpu_parts for node in part.get_nodes()]
        self.fallbacks = tuple(f"{node.name} ({node.op_type})" for node in cpu_nodes)
        self.lock = provider.lock
        self.output_names = [spec.name for spec in model.outputs]

    def call(self, feed: Tensors, units: int, timeout: float) -> "ProviderCall":
        return ProviderCall(self, feed, timeout)


@contextlib.contextmanager
def _in_one_file(path: Path) -> Iterator[Path]:
    """Lend a copy of a portable graph that holds its own weights, if one file can hold them."""
    from evo.graph import onnx_files

    if sum(file.stat().st_size for file in path.parent.iterdir()) > limits.MODEL_BYTES:
        yield path
        return
    with cache.scratch_folder() as folder:
        (folder / path.name).write_bytes(onnx_files.load(path).SerializeToString())
        yield folder / path.name


class ProviderCall(Call):
    def __init__(self, runner: ProviderRunner, feed: Tensors, timeout: float) -> None:
        self._runner, self._feed, self._timeout = runner, feed, timeout
        self._options = run_options()

    def run(self) -> Tensors:
        names, lock = self._runner.output_names, self._runner.lock
        with lock.for_run(self._timeout) if lock else contextlib.nullcontext():
            values = self._runner.session.run(names, self._feed, self._options)
        return dict(zip(names, values, strict=True))

    def stop(self) -> None:
        self._options.terminate = True
