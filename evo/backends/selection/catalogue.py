"""Lists the devices that a runtime knows, and chooses the backend for each."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from evo._util import options
from evo._util.documents import error_context
from evo._util.requirements import extra_advice
from evo._util.text import counted
from evo.backends import registry
from evo.backends.arithmetic import Arithmetic, arithmetic_of
from evo.backends.protocols import Backend
from evo.backends.remote.settings import Remote
from evo.backends.selection import hardware
from evo.backends.selection.hardware import Hardware
from evo.backends.simulated.profile import Profile, built_in_profiles, load_profile
from evo.descriptors import (
    DEVICE_FORMATS,
    DeviceDescriptor,
    FormatTable,
    parse_devices_of,
    split_unit,
)
from evo.errors import ConfigError, DeviceError, warn

INSTALL_HINTS = {
    "GPU": "A real one needs its driver, and a backend that `evo devices` says how to install",
    "NPU": "It runs only on real hardware, with Intel's NPU driver and `pip install openvino`",
}
_NO_DRIVER = {
    "MYRIAD": "its last driver is OpenVINO 2022.3, which Evo cannot use",
    "EVE": "no driver exists for a host computer",
}


@dataclass(frozen=True)
class Choice:
    """The backend that was chosen for one device of an engine."""

    name: str
    backend: str  # a choice of `backend=`, simulation, remote, or the hardware's backend
    units: int | None  # its streams; None for the CPU, whose units are the thread budget
    hardware: Hardware | None = None
    why: str = ""  # the reason that it is simulated
    remote: Remote | None = None

    @property
    def simulated(self) -> bool:
        return self.backend == "simulation"


class Catalogue:
    """The built-in devices and the user's profiles and remotes, with the formats of each."""

    def __init__(
        self,
        profiles: Iterable[str | os.PathLike[str]] = (),
        remotes: Mapping[str, Remote] | None = None,
    ) -> None:
        """Load the user's profiles. One named like a built-in device replaces that device's.

        A profile that is named like a remote serves estimates alone.
        """
        self._remotes = remotes or {}
        self._profiles = dict(built_in_profiles())
        self._profile_files: dict[str, Path] = {}
        formats = dict(DEVICE_FORMATS)
        for path in map(Path, profiles):
            profile = load_profile(path)
            with error_context(path):
                if profile.name in self._profile_files:
                    raise ConfigError(
                        f"{self._profile_files[profile.name]} already names {profile.name}"
                    )
                if profile.name == "CPU" and profile.unsupported:
                    raise ConfigError("the CPU runs every operator; take `unsupported` out")
            self._profiles[profile.name], self._profile_files[profile.name] = profile, path
            formats.setdefault(profile.name, profile.formats)
            if profile.name not in ("CPU", "NPU"):  # theirs serve estimates alone
                formats[profile.name] = profile.formats
        formats |= {name: remote.formats for name, remote in self._remotes.items()}
        self.formats: FormatTable = formats

    def parse_devices(self, devices: str | DeviceDescriptor) -> DeviceDescriptor:
        """Parse a device descriptor, which may name the user's own profiles and remotes."""
        text = str(devices) if isinstance(devices, DeviceDescriptor) else devices
        return parse_devices_of(self.formats, text)

    def profile(self, device: str) -> Profile:
        """Return a device's profile. Raises ConfigError if it has none."""
        kind, _ = split_unit(device)
        if kind in self._remotes and kind not in self._profiles:
            raise ConfigError(
                f"{kind} is a remote device, whose speed Evo cannot predict. Measure it with "
                f"`evo bench`, or give a profile named {kind}, which serves estimates alone."
            )
        if kind not in self._profiles:
            how = options.advice("Runtime(profiles=[...])", "--profile", "profiles in [runtime]")
            raise ConfigError(
                f"{kind} has no profile. Write one with `evo calibrate` on a machine that has the "
                f"device, and give it with {how}."
            )
        return self._profiles[kind]

    def has_own_profile(self, device: str) -> bool:
        """Return whether the user gave a profile for this device."""
        return split_unit(device)[0] in self._profile_files

    def is_remote(self, device: str) -> bool:
        """Return whether a device is a model on a server."""
        return split_unit(device)[0] in self._remotes

    def definition(self, device: str) -> object:
        """Return a value that is equal in two catalogues if a device would behave the same."""
        kind, _ = split_unit(device)
        if kind in self._remotes:
            return self._remotes[kind]
        if kind in ("CPU", "NPU"):  # their profiles serve estimates alone
            return None
        return self._profiles.get(kind), self._profiles["CPU"]

    def choose(self, device: str, simulate: str = "missing", backend: str | None = None) -> Choice:
        """Choose real hardware or a simulation for a device, such as "GPU.1".

        Raises DeviceError if the device is missing and may not be simulated, or is a GPU that is
        present and cannot run.
        """
        kind, number = split_unit(device)
        if kind == "CPU":
            backend = backend or registry.AUTO
            if backend != registry.AUTO and not registry.is_installed(backend):
                stated = options.to_give("backend", backend)
                raise DeviceError(f"{stated} is missing: {extra_advice(backend)}.")
            return Choice(device, backend, None)
        if remote := self._remotes.get(kind):
            if number:
                raise DeviceError(
                    f"{device} is missing: {kind} is one remote device. Raise its `streams`, or "
                    "give another server a name of its own."
                )
            return Choice(device, registry.REMOTE, remote.streams, remote=remote)
        always = options.to_give("simulate", "always")
        why = f"{always} asks for that"
        if simulate != "always" or kind == "NPU":
            found = hardware.list_hardware(kind)
            if number < len(found):
                return Choice(device, found[number].backend, found[number].streams, found[number])
            if faults := hardware.unusable_cards(kind, number):
                raise DeviceError(
                    f"{device} cannot run. {' '.join(faults.values())} To simulate it instead, "
                    f"use {always}."
                )
            why = self.why_missing(kind, len(found))
        if kind == "NPU":
            raise DeviceError(f"{device} is missing: {why}. Take it out of the list.")
        if simulate == "never":
            raise DeviceError(
                f"{device} is missing: {why}. Take it out of the list, or allow simulation with "
                f"{options.to_give('simulate', 'missing')}."
            )
        return Choice(device, "simulation", self._profiles[kind].streams, why=why)

    def check_splittable(self, devices: Iterable[str]) -> None:
        """Raise ConfigError if one of the devices cannot run a group of a model's layers."""
        for device in devices:
            if split_unit(device)[0] in self._remotes:
                option = options.as_given("split_at")
                raise ConfigError(
                    f"{option} cannot give layers to {device}: a remote device runs only the whole "
                    f"model that its server has. Leave out {option}, or {device}."
                )

    def backend(self, choice: Choice) -> Backend:
        """Create the backend that `choose` chose. "auto" must be resolved first."""
        if choice.hardware:
            from evo.backends.accelerator import Accelerator

            kind, _ = split_unit(choice.name)
            for failure in hardware.broken_backends(kind).values():
                warn(f"{failure} Without it, {choice.name} is {choice.hardware}.")
            name = f"{choice.name} ({choice.hardware})"
            advice = hardware.driver_advice(choice.hardware.backend)
            return Accelerator(name, choice.hardware.start(), DEVICE_FORMATS[kind], advice)
        if choice.remote:
            module = registry.module_of(registry.REMOTE)
            remote_backend: Backend = module.RemoteBackend(choice.name, choice.remote)
            return remote_backend
        if choice.simulated:
            from evo.backends.simulated.backend import SimulatedBackend

            return SimulatedBackend(self.profile(choice.name), self.profile("CPU"))
        return registry.open_cpu_backend(choice.backend)

    def arithmetic(self, device: str, format: str) -> Arithmetic:
        """Return the rounding with which the host imitates a device."""
        if device == "CPU":
            return arithmetic_of(format)
        if split_unit(device)[0] in self._remotes:
            raise ConfigError(
                f"{device} is a remote device, whose layers cannot be seen from here. Compare "
                "the outputs alone, or the layers on the server's machine."
            )
        return arithmetic_of(format, self._profiles.get(split_unit(device)[0], self.profile("GPU")))

    def why_missing(self, kind: str, found: int) -> str:
        """Explain why a device is missing, given how many of its kind were found."""
        if failures := hardware.broken_backends(kind):  # so the device may well be there
            return " ".join(["it was not found.", *failures.values()]).removesuffix(".")
        if found:
            return f"this machine has only {counted(found, kind)}, numbered from 0"
        if kind == "GPU" and hardware.VISIBLE in os.environ:
            return f"{hardware.VISIBLE} shows none"
        if kind in INSTALL_HINTS:
            return f"no installed backend lists one. {INSTALL_HINTS[kind]}"
        return _NO_DRIVER.get(kind) or f"it exists only as the profile {self._profile_files[kind]}"
