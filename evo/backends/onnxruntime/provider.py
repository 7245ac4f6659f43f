"""A GPU, through one of onnxruntime's execution providers."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import onnxruntime as ort

from evo._util.tensors import Tensors
from evo.backends.arithmetic import accelerator_arithmetic
from evo.backends.onnxruntime.graph_cache import export_portable
from evo.backends.onnxruntime.options import Level, run_options, session_options
from evo.backends.protocols import Call, Runner
from evo.errors import DeviceError
from evo.models.model import Model

Lock = contextlib.AbstractContextManager[Any]


@dataclass(frozen=True)
class Provider:
    """`select` asks for the provider: it changes the options, or returns a list of providers."""

    name: str
    select: Callable[[ort.SessionOptions], list[Any] | None]
    lock: Lock = contextlib.nullcontext()  # noqa: RUF009  (it has no state)

    def load(self, model: Model, format: str) -> "ProviderRunner":
        return ProviderRunner(self, model, format)


def adapters(provider: str) -> list[tuple[str, ort.OrtEpDevice]]:
    """The provider's devices, each with a name: discrete cards first, then by address."""

    def order(each: ort.OrtEpDevice) -> tuple[bool, list[tuple[str, str]]]:
        facts = each.device.metadata
        return facts.get("Discrete") != "1", sorted(facts.items())

    def name(each: ort.OrtEpDevice) -> str:
        if each.device.type == ort.OrtHardwareDeviceType.CPU:
            return "A software driver on the CPU"
        return str(each.device.metadata.get("Description") or f"{each.device.vendor} GPU".strip())

    found = (each for each in ort.get_ep_devices() if each.ep_name == provider)
    return [(name(each), each) for each in sorted(found, key=order)]


def on_adapter(adapter: ort.OrtEpDevice) -> Callable[[ort.SessionOptions], None]:
    return lambda options: options.add_provider_for_devices([adapter], {})


class ProviderRunner(Runner):
    def __init__(self, provider: Provider, model: Model, format: str) -> None:
        path = export_portable(model, accelerator_arithmetic(format))
        # Nodes that fall back get the stream's own thread, and no pool.
        options = session_options(1, Level.ORT_ENABLE_ALL)
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        options.enable_mem_pattern = False  # DirectML forbids it, and it grows with each shape
        try:
            with provider.lock:
                providers = provider.select(options)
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
        left = (node for p in parts if p.ep_name != provider.name for node in p.get_nodes())
        self.fallbacks = tuple(f"{node.name} ({node.op_type})" for node in left)
        self.precision = format
        self.lock = provider.lock
        self.names = [spec.name for spec in model.outputs]

    def call(self, feed: Tensors, units: int, timeout: float) -> "ProviderCall":
        return ProviderCall(self, feed)


class ProviderCall(Call):
    def __init__(self, runner: ProviderRunner, feed: Tensors) -> None:
        self._runner, self._feed = runner, feed
        self._options = run_options()

    def run(self) -> Tensors:
        with self._runner.lock:
            values = self._runner.session.run(self._runner.names, self._feed, self._options)
        return dict(zip(self._runner.names, values, strict=True))

    def stop(self) -> None:
        self._options.terminate = True
