"""The devices that a runtime knows, and which backend serves each."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from evo.descriptors import DEVICE_FORMATS, FormatTable, split_unit
from evo.devices.arithmetic import Arithmetic, arithmetic_of
from evo.devices.backend import Backend
from evo.devices.profile import built_in_profiles, check_operators, load_profile
from evo.documents import within
from evo.errors import ConfigError, DeviceError

SIMULATE = ("missing", "never", "always")

_WHY_MISSING = {
    "GPU": "this version of Evo has no backend for a real GPU, so there is nothing to install",
    "NPU": "it runs only on real hardware, through OpenVINO, which this version cannot use",
    "MYRIAD": "its last driver is OpenVINO 2022.3, which Evo cannot use",
    "EVE": "no driver exists for a host computer",
}


@dataclass(frozen=True)
class Availability:
    status: str  # real, simulated or unavailable
    reason: str


class Catalogue:
    def __init__(self, profiles: Iterable[str | os.PathLike[str]] = ()) -> None:
        """A profile named like a built-in device replaces that device's simulation."""
        self._profiles = dict(built_in_profiles())
        self._files: dict[str, Path] = {}
        formats = dict(DEVICE_FORMATS)
        for path in map(Path, profiles):
            profile = load_profile(path)
            with within(path):
                check_operators(profile)
                if profile.name in self._files:
                    raise ConfigError(f"{self._files[profile.name]} already names {profile.name}")
                if profile.name in DEVICE_FORMATS.keys() - built_in_profiles().keys():
                    raise ConfigError(f"{profile.name} is never simulated; choose another name")
            self._profiles[profile.name], self._files[profile.name] = profile, path
            formats[profile.name] = profile.formats
        self.formats: FormatTable = formats

    def availability(self, device: str) -> Availability:
        kind, _ = split_unit(device)
        if kind == "CPU":
            return Availability("real", "runs on onnxruntime")
        reason = _WHY_MISSING.get(kind) or f"it exists only as the profile {self._files[kind]}"
        return Availability("simulated" if kind in self._profiles else "unavailable", reason)

    def require(self, device: str, simulate: str) -> Availability:
        found = self.availability(device)
        if found.status == "unavailable":
            raise DeviceError(f"{device} is missing: {found.reason}. Take it out of the list.")
        if found.status == "simulated" and simulate == "never":
            raise DeviceError(
                f"{device} is missing: {found.reason}. Take it out of the list, or allow "
                "simulation with simulate='missing'."
            )
        return found

    def backend(self, device: str) -> Backend:
        kind, _ = split_unit(device)
        if kind == "CPU":
            from evo.devices.cpu import CpuBackend

            return CpuBackend()
        from evo.devices.simulated import SimulatedBackend

        return SimulatedBackend(self._profiles[kind])

    def arithmetic(self, device: str, format: str) -> Arithmetic:
        return arithmetic_of(format, self._profiles.get(split_unit(device)[0]))

    def units(self, device: str) -> int | None:
        """A device's execution units, found without loading its backend. None for the CPU."""
        profile = self._profiles.get(split_unit(device)[0])
        return profile.streams if profile else None
