"""The data formats that each kind of device supports."""

from collections.abc import Iterable, Mapping
from types import MappingProxyType

FORMATS = ("FP32", "FP16", "BF16", "I8")

FormatTable = Mapping[str, tuple[str, ...]]
"""Maps a device's name to the formats that it supports, the preferred one first."""

DEVICE_FORMATS: FormatTable = MappingProxyType(
    {
        "CPU": ("FP32", "FP16", "BF16", "I8"),
        "GPU": ("FP16", "FP32", "I8"),
        "MYRIAD": ("FP16",),
        "NPU": ("FP16", "I8"),
        "EVE": ("I8",),
    }
)


def shared_formats(kinds: Iterable[str], table: FormatTable) -> list[str]:
    """Return the formats that all of these devices support, the most precise first."""
    supported = [table[kind] for kind in kinds]
    return [format for format in FORMATS if all(format in formats for formats in supported)]
