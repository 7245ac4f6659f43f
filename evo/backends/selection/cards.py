"""Tells which graphics cards the machine has, whether or not a driver can reach them.

Only Linux is asked. Other systems install a card's driver by themselves.
"""

import contextlib
import os
from pathlib import Path

NVIDIA, INTEL, APPLE = 0x10DE, 0x8086, 0x106B  # PCI vendor numbers
# A virtual machine or a server's management chip has a display from another maker, which is no GPU.
MAKERS = {
    NVIDIA: "NVIDIA",
    INTEL: "Intel",
    APPLE: "Apple",
    0x1002: "AMD",
    0x17CB: "Qualcomm",
    0x4D4F4351: "Qualcomm",  # as Windows has it
}
_PCI_DEVICES, _DEVICE_FILES = Path("/sys/bus/pci/devices"), Path("/dev")
_DISPLAY_CLASS = "0x03"


def present_vendors() -> set[int]:
    """Return the makers of the GPUs on the PCI bus, except those kept from this process."""
    vendors = set()
    for device in _PCI_DEVICES.glob("*"):
        with contextlib.suppress(OSError, ValueError):
            is_display = (device / "class").read_text().startswith(_DISPLAY_CLASS)
            if is_display and not is_withheld(device.name):
                vendors.add(int((device / "vendor").read_text(), 16))
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        vendors.discard(NVIDIA)
    return vendors & MAKERS.keys()


def is_withheld(address: str) -> bool:
    """Return whether the card at a PCI address has a driver, and yet no device file here.

    A container sees all of its host's cards on the bus, even those that it was not given.
    """
    device = _PCI_DEVICES / address
    driver = device / "driver"
    if not driver.exists():
        return False
    files = [Path("dri", node.name) for node in device.glob("drm/*")]
    if driver.resolve().name == "nvidia":
        files.append(Path("nvidiactl"))
    return not any((_DEVICE_FILES / file).exists() for file in files)
