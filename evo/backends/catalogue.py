"""The devices that a runtime knows, and which backend serves each."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from evo._util.documents import within
from evo._util.text import counted
from evo.backends import hardware, registry
from evo.backends.arithmetic import Arithmetic, arithmetic_of
from evo.backends.hardware import Hardware
from evo.backends.protocols import Backend
from evo.backends.simulated.profile import Profile, built_in_profiles, check_operators, load_profile
from evo.descriptors import DEVICE_FORMATS, FormatTable, split_unit
from evo.errors import ConfigError, DeviceError

SIMULATE = ("missing", "never", "always")

INSTALL_HINTS = {
    "GPU": "A real one needs its driver, and onnxruntime-gpu (NVIDIA), onnxruntime-directml "
    "(Windows), or Evo's extra `openvino` (Intel) or `webgpu` (any card; on Linux, with Vulkan)",
    "NPU": "It runs only on real hardware, with Intel's NPU driver and Evo's extra `openvino`",
}
_NO_DRIVER = {
    "MYRIAD": "its last driver is OpenVINO 2022.3, which Evo cannot use",
    "EVE": "no driver exists for a host computer",
}


@dataclass(frozen=True)
class Choice:
    """What serves one device of an engine. `why` says why it is simulated."""

    name: str
    backend: str  # a choice of `backend=`, simulation, or the hardware's backend
    units: int | None  # None for the CPU, which has the budget's
    hardware: Hardware | None = None
    why: str = ""

    @property
    def simulated(self) -> bool:
        return self.backend == "simulation"


class Catalogue:
    def __init__(self, profiles: Iterable[str | os.PathLike[str]] = ()) -> None:
        """A profile named like a built-in device replaces that device's."""
        self._profiles = dict(built_in_profiles())
        self._files: dict[str, Path] = {}
        formats = dict(DEVICE_FORMATS)
        for path in map(Path, profiles):
            profile = load_profile(path)
            with within(path):
                check_operators(profile)
                if profile.name in self._files:
                    raise ConfigError(f"{self._files[profile.name]} already names {profile.name}")
                if profile.name == "CPU" and profile.unsupported:
                    raise ConfigError("the CPU runs every operator; take `unsupported` out")
            self._profiles[profile.name], self._files[profile.name] = profile, path
            formats.setdefault(profile.name, profile.formats)
            if profile.name not in ("CPU", "NPU"):  # theirs serve estimates alone
                formats[profile.name] = profile.formats
        self.formats: FormatTable = formats

    def profile(self, device: str) -> Profile:
        kind, _ = split_unit(device)
        if kind not in self._profiles:
            raise ConfigError(
                f"{kind} has no profile. Write one with `evo calibrate` on a machine that has the "
                "device, and give it with --profile or Runtime(profiles=[...])."
            )
        return self._profiles[kind]

    def has_own_profile(self, device: str) -> bool:
        return split_unit(device)[0] in self._files

    def choose(self, device: str, simulate: str = "missing", backend: str | None = None) -> Choice:
        """Raises DeviceError if the device is missing and may not be simulated."""
        kind, number = split_unit(device)
        if kind == "CPU":
            backend = backend or registry.AUTO
            if backend != registry.AUTO and not registry.is_installed(backend):
                raise DeviceError(f"backend={backend!r} needs Evo's extra `{backend}`; install it.")
            return Choice(device, backend, None)
        why = "simulate='always' asks for that"
        if simulate != "always" or kind == "NPU":
            if number < len(found := hardware.list_hardware(kind)):
                return Choice(device, found[number].backend, found[number].streams, found[number])
            why = self.why_missing(kind, len(found))
        if kind == "NPU":
            raise DeviceError(f"{device} is missing: {why}. Take it out of the list.")
        if simulate == "never":
            raise DeviceError(
                f"{device} is missing: {why}. Take it out of the list, or allow simulation with "
                "simulate='missing'."
            )
        return Choice(device, "simulation", self._profiles[kind].streams, why=why)

    def backend(self, choice: Choice) -> Backend:
        if choice.hardware:
            from evo.backends.accelerator import Accelerator

            formats = DEVICE_FORMATS[split_unit(choice.name)[0]]
            return Accelerator(
                f"{choice.name} ({choice.hardware})", choice.hardware.open(), formats
            )
        if choice.simulated:
            from evo.backends.simulated.backend import SimulatedBackend

            return SimulatedBackend(self.profile(choice.name), self.profile("CPU"))
        backend: Backend = registry.module_of(choice.backend).cpu_backend()
        return backend

    def arithmetic(self, device: str, format: str) -> Arithmetic:
        """How to imitate the device's rounding on the host."""
        if device == "CPU":
            return arithmetic_of(format)
        return arithmetic_of(format, self._profiles.get(split_unit(device)[0], self.profile("GPU")))

    def why_missing(self, kind: str, found: int) -> str:
        if found:
            return f"this machine has only {counted(found, kind)}, numbered from 0"
        if kind == "GPU" and hardware.VISIBLE in os.environ:
            return f"{hardware.VISIBLE} shows none"
        if kind in INSTALL_HINTS:
            return f"no installed backend lists one. {INSTALL_HINTS[kind]}"
        return _NO_DRIVER.get(kind) or f"it exists only as the profile {self._files[kind]}"
