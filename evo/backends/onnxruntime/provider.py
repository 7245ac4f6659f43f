"""Runs a model on a GPU through one of onnxruntime's execution providers."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import onnxruntime as ort

from evo._util.tensors import Tensors
from evo.backends.arithmetic import accelerator_arithmetic
from evo.backends.hardware import Hardware
from evo.backends.onnxruntime.graph_cache import export_portable
from evo.backends.onnxruntime.options import Level, run_options, session_options
from evo.backends.protocols import Call, Runner
from evo.errors import DeviceError
from evo.models.model import Model

Lock = contextlib.AbstractContextManager[Any]


@dataclass(frozen=True)
class Provider:
    """The backend for one device of an execution provider.

    `configure` asks for the provider: it changes the session's options, or returns a list of
    providers. `lock` is held while a session is created or run.
    """

    name: str
    configure: Callable[[ort.SessionOptions], list[Any] | None]
    lock: Lock = contextlib.nullcontext()  # noqa: RUF009  (it has no state)

    def load(self, model: Model, format: str) -> "ProviderRunner":
        return ProviderRunner(self, model, format)


def list_adapters(provider: str) -> list[ort.OrtEpDevice]:
    """List a provider's devices: discrete cards first, then by address."""

    def sort_key(adapter: ort.OrtEpDevice) -> tuple[bool, list[tuple[str, str]]]:
        metadata = adapter.device.metadata
        return metadata.get("Discrete") != "1", sorted(metadata.items())

    adapters = [adapter for adapter in ort.get_ep_devices() if adapter.ep_name == provider]
    return sorted(adapters, key=sort_key)


def describe_adapter(adapter: ort.OrtEpDevice, backend: str, lock: Lock) -> Hardware:
    """Describe one of a provider's devices as `Hardware` with one stream."""

    def configure(options: ort.SessionOptions) -> None:
        options.add_provider_for_devices([adapter], {})

    device = adapter.device
    if device.type == ort.OrtHardwareDeviceType.CPU:
        name = "A software driver on the CPU"
    else:
        name = device.metadata.get("Description") or f"{device.vendor} GPU".strip()
    provider = Provider(adapter.ep_name, configure, lock)
    return Hardware(name, backend, device.vendor_id, 1, lambda: provider)


class ProviderRunner(Runner):
    """A model loaded in one session of the provider, which serves every stream."""

    def __init__(self, provider: Provider, model: Model, format: str) -> None:
        path = export_portable(model, accelerator_arithmetic(format))
        # Nodes that fall back get the stream's own thread, and no pool.
        options = session_options(1, Level.ORT_ENABLE_ALL)
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        options.enable_mem_pattern = False  # DirectML forbids it, and it grows with each shape
        try:
            with provider.lock:
                providers = provider.configure(options)
                self.session = ort.InferenceSession(path, options, providers, enable_fallback=0)
        except Exception as error:  # onnxruntime's errors derive from Exception alone
            raise DeviceError(f"{provider.name} cannot load {model.path.name}: {error}") from None
        if provider.name not in self.session.get_providers():
            raise DeviceError(f"{provider.name} did not load, so the CPU would run the model")
        parts = self.session.get_provider_graph_assignment_info()
        if parts and all(part.ep_name != provider.name for part in parts):
            raise DeviceError(
                f"{provider.name} can run no node of {model.path.name}, so the CPU would run "
                "them all. List the CPU instead."
            )
        cpu_parts = [part for part in parts if part.ep_name != provider.name]
        cpu_nodes = [node for part in cpu_parts for node in part.get_nodes()]
        self.fallbacks = tuple(f"{node.name} ({node.op_type})" for node in cpu_nodes)
        self.precision = format
        self.lock = provider.lock
        self.output_names = [spec.name for spec in model.outputs]

    def call(self, feed: Tensors, units: int, timeout: float) -> "ProviderCall":
        return ProviderCall(self, feed)


class ProviderCall(Call):
    def __init__(self, runner: ProviderRunner, feed: Tensors) -> None:
        self._runner, self._feed = runner, feed
        self._options = run_options()

    def run(self) -> Tensors:
        names = self._runner.output_names
        with self._runner.lock:
            values = self._runner.session.run(names, self._feed, self._options)
        return dict(zip(names, values, strict=True))

    def stop(self) -> None:
        self._options.terminate = True
