"""The real accelerators that the installed backends list, in the order that numbers them."""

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
    name: str
    backend: str
    vendor: int
    streams: int
    open: Callable[[], Backend]

    def __str__(self) -> str:
        return f"{self.name}, through {self.backend}"


def list_hardware(kind: str) -> list[Hardware]:
    """Unit N of a kind is entry N. Raises DeviceError if an installed backend is broken."""
    chosen = os.environ.get(VISIBLE) if kind == "GPU" else None
    if chosen is None:
        return _listed(kind)
    if not re.fullmatch(r"([0-9]{1,4}(,[0-9]{1,4})*)?", chosen):
        raise ConfigError(f"{VISIBLE} must be empty or numbers, as in 0,2, not {chosen!r:.60}.")
    numbers = dict.fromkeys(int(each) for each in chosen.split(",") if each)
    return [_listed(kind)[number] for number in numbers if number < len(_listed(kind))]


@functools.cache
def _listed(kind: str) -> list[Hardware]:
    """Several backends may reach one card, so a vendor's cards go to the first that lists any."""
    found: list[Hardware] = []
    for backend in registry.installed_for(kind):
        taken = {each.vendor for each in found}
        try:
            listed = registry.module_of(backend).find(kind)
        except Exception as error:  # a native library that does not load raises anything
            raise DeviceError(
                f"The {backend} backend is installed, but cannot look for a {kind}: {error}. "
                "Repair or uninstall it."
            ) from error
        found += [each for each in listed if each.vendor not in taken]
    return found
