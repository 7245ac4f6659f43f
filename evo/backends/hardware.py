"""Finds and numbers the real accelerators that the installed backends list."""

import functools
import os
import re
from collections.abc import Callable
from dataclasses import dataclass

from evo.backends import registry
from evo.backends.protocols import Backend
from evo.errors import ConfigError, DeviceError

VISIBLE = "EVO_VISIBLE_GPUS"
NVIDIA, INTEL, APPLE = 0x10DE, 0x8086, 0x106B  # PCI vendor numbers


@dataclass(frozen=True)
class Hardware:
    """One real GPU or NPU, and how to open its backend."""

    name: str
    backend: str  # its name as users see it
    vendor: int  # PCI vendor number
    streams: int  # the frames that it can run at once
    open: Callable[[], Backend]  # called when the device is first used

    def __str__(self) -> str:
        return f"{self.name}, through {self.backend}"


def list_hardware(kind: str) -> list[Hardware]:
    """List the visible devices of a kind, such as "GPU". Entry N is the device `GPU.N`.

    Raises DeviceError if an installed backend is broken.
    """
    visible = os.environ.get(VISIBLE) if kind == "GPU" else None
    if visible is None:
        return _discover(kind)
    if not re.fullmatch(r"([0-9]{1,4}(,[0-9]{1,4})*)?", visible):
        raise ConfigError(f"{VISIBLE} must be empty or numbers, as in 0,2, not {visible!r:.60}.")
    numbers = dict.fromkeys(int(number) for number in visible.split(",") if number)
    found = _discover(kind) if numbers else []
    return [found[number] for number in numbers if number < len(found)]


@functools.cache
def _discover(kind: str) -> list[Hardware]:
    """Ask each installed backend for its devices of a kind.

    Several backends may reach one card, so a vendor's cards go to the first that lists any.
    """
    found: list[Hardware] = []
    for backend in registry.installed_for(kind):
        claimed_vendors = {device.vendor for device in found}
        try:
            listed = registry.module_of(backend).find(kind)
        except Exception as error:  # a native library that does not load raises anything
            raise DeviceError(
                f"The {backend} backend is installed, but cannot look for a {kind}: {error}. "
                "Repair or uninstall it."
            ) from error
        found += [device for device in listed if device.vendor not in claimed_vendors]
    return found
