"""The table of backends. Each has a module in this package, which is imported only when used.

A module for the CPU defines `cpu_backend()`, and one for accelerators defines `find(kind)`.
docs/extending.md says how to add one. One that needs a package has an extra of its own name.
"""

import importlib
import importlib.util
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple

from evo.errors import DeviceError

if TYPE_CHECKING:
    from evo.backends.protocols import Backend


class _Entry(NamedTuple):
    module: str  # relative to this package
    devices: tuple[str, ...]
    package: str | None = None  # the import that it needs beyond Evo's own dependencies


# For each kind of device, the preferred backend comes first. The order also numbers the GPUs.
_BACKENDS = {
    "native": _Entry("native", ("CPU",)),
    "onnxruntime": _Entry("onnxruntime.cpu", ("CPU",)),
    "tensorrt": _Entry("onnxruntime.tensorrt", ("GPU",), "onnxruntime_ep_nv_tensorrt_rtx"),
    "cuda": _Entry("onnxruntime.cuda", ("GPU",)),
    "directml": _Entry("onnxruntime.directml", ("GPU",)),
    "coreml": _Entry("onnxruntime.coreml", ("GPU",)),
    "openvino": _Entry("openvino.backend", ("CPU", "GPU", "NPU"), "openvino"),
    "webgpu": _Entry("onnxruntime.webgpu", ("GPU",), "onnxruntime_ep_webgpu"),
    "remote": _Entry("remote.backend", ()),  # its devices are those that a runtime names
}

AUTO = "auto"
DEFAULT = "onnxruntime"  # which runs whatever no other backend does
REMOTE = "remote"
CPU_BACKENDS = tuple(name for name, entry in _BACKENDS.items() if "CPU" in entry.devices)
BACKEND_CHOICES = (AUTO, *CPU_BACKENDS)
"""The values that `backend=` accepts."""
SIMULATE = ("missing", "never", "always")
"""The values that `simulate=` accepts."""


def is_installed(backend: str) -> bool:
    """Return whether the package that a backend needs is present, without importing it."""
    package = _BACKENDS[backend].package
    return package is None or importlib.util.find_spec(package) is not None


def installed_for(kind: str) -> list[str]:
    """List the installed backends for a kind of device, the preferred one first."""
    return [
        name for name, entry in _BACKENDS.items() if kind in entry.devices and is_installed(name)
    ]


def module_of(backend: str) -> ModuleType:
    """Import a backend's module."""
    return importlib.import_module(f"evo.backends.{_BACKENDS[backend].module}")


def open_cpu_backend(backend: str) -> "Backend":
    """Create a CPU backend by name. Raises DeviceError if it cannot be imported or started."""
    try:
        opened: Backend = module_of(backend).cpu_backend()
    except Exception as error:  # a native library that does not load raises anything
        raise DeviceError(
            f"The {backend} backend is installed, but cannot start: {error}. "
            "Repair or uninstall it."
        ) from error
    return opened
