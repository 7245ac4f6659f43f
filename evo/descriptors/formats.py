"""Which device takes which data format."""

from collections.abc import Iterable, Mapping
from types import MappingProxyType

FORMATS = ("FP32", "FP16", "BF16", "I8")

FormatTable = Mapping[str, tuple[str, ...]]
"""A device's name to its formats, the preferred one first."""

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
    """The formats that all of these devices take, the most precise first."""
    supported = [table[kind] for kind in kinds]
    return [format for format in FORMATS if all(format in each for each in supported)]
