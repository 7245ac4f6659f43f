"""Parsing the device descriptor and the run mode into frozen values, without I/O or numpy."""

from evo.descriptors.devices import DeviceDescriptor, parse_devices, parse_devices_of, split_unit
from evo.descriptors.formats import DEVICE_FORMATS, FORMATS, FormatTable
from evo.descriptors.run_mode import RunMode, parse_run_mode

__all__ = [
    "DEVICE_FORMATS",
    "FORMATS",
    "DeviceDescriptor",
    "FormatTable",
    "RunMode",
    "parse_devices",
    "parse_devices_of",
    "parse_run_mode",
    "split_unit",
]
