"""Every backend, by name. Each has a module in this package, which is imported only when used.

A backend for the CPU defines `cpu_backend()`. One for accelerators defines `find(kind)`.
"""

import importlib
import importlib.util
from types import ModuleType
from typing import NamedTuple


class _Entry(NamedTuple):
    module: str
    devices: tuple[str, ...]
    package: str | None = None  # that it needs beyond Evo's own dependencies


# For each kind of device, the preferred backend comes first. The order also numbers the GPUs.
_BACKENDS = {
    "native": _Entry("native", ("CPU",)),
    "onnxruntime": _Entry("onnxruntime.cpu", ("CPU",)),
    "cuda": _Entry("onnxruntime.cuda", ("GPU",)),
    "directml": _Entry("onnxruntime.directml", ("GPU",)),
    "coreml": _Entry("onnxruntime.coreml", ("GPU",)),
    "openvino": _Entry("openvino", ("CPU", "GPU", "NPU"), "openvino"),
    "webgpu": _Entry("onnxruntime.webgpu", ("GPU",), "onnxruntime_ep_webgpu"),
}

AUTO = "auto"
BACKEND_CHOICES = (AUTO, *(name for name, entry in _BACKENDS.items() if "CPU" in entry.devices))
"""What `backend=` accepts."""


def is_installed(backend: str) -> bool:
    package = _BACKENDS[backend].package
    return package is None or importlib.util.find_spec(package) is not None


def installed_for(kind: str) -> list[str]:
    """The installed backends for a kind of device, the preferred one first."""
    return [name for name, x in _BACKENDS.items() if kind in x.devices and is_installed(name)]


def module_of(backend: str) -> ModuleType:
    return importlib.import_module(f"evo.backends.{_BACKENDS[backend].module}")
