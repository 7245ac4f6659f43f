"""Parsing the device descriptor, FORMAT:DEVICE[,DEVICE...]."""

import re
import unicodedata
from dataclasses import dataclass
from functools import partial

from evo._util import limits
from evo._util.text import closest, listing
from evo.descriptors import grammar
from evo.descriptors.formats import DEVICE_FORMATS, FORMATS, FormatTable, shared_formats
from evo.errors import DescriptorError, FormatError


@dataclass(frozen=True)
class DeviceDescriptor:
    """A data format and the devices that run it, in the order and spelling that the user gave."""

    format: str
    devices: tuple[str, ...]

    def __str__(self) -> str:
        return f"{self.format}:{','.join(self.devices)}"


def parse_devices(text: str) -> DeviceDescriptor:
    """Parse a string such as 'FP16:GPU,CPU'. The hardware present makes no difference."""
    return parse_devices_of(DEVICE_FORMATS, text)


def parse_devices_of(table: FormatTable, text: str) -> DeviceDescriptor:
    """Parse a descriptor that may name any device in `table`."""
    return grammar.parse(text, partial(_read, table=table), partial(_suggest, table=table))


def split_unit(device: str) -> tuple[str, int]:
    """Split a device's name into kind and unit: 'GPU.1' is ('GPU', 1), and 'GPU' is ('GPU', 0)."""
    kind, _, unit = device.partition(".")
    return kind, int(unit or 0)


def _read(text: str, table: FormatTable) -> DeviceDescriptor:
    """Parse a descriptor, and check that each device is known, unique and takes the format."""
    format, items = grammar.tokenize(grammar.DEVICES, text)
    if len(items) > limits.DEVICES:
        cause = f"A descriptor lists at most {limits.DEVICES} devices; this one has {len(items)}."
        raise DescriptorError(cause)
    units: dict[tuple[str, int], str] = {}
    for kind, *index in items:
        device = ".".join(token.text for token in (kind, *index))
        if kind.text not in table:
            cause = f"Unknown device '{kind.text}'; the devices are {listing(table, 'and')}."
            raise DescriptorError(cause, text, kind.position)
        if kind.text == "CPU" and index:
            raise DescriptorError("CPU takes no unit number.", text, index[0].position - 1)
        if earlier := units.get(split_unit(device)):
            spelling = "" if earlier == device else f", first as {earlier}"
            raise DescriptorError(f"{device} is listed twice{spelling}.", text, kind.position)
        units[split_unit(device)] = device

    for kind, *_ in items:
        if format.text not in table[kind.text]:
            cause = f"{kind.text} does not support {format.text}, only "
            cause += f"{listing(table[kind.text], 'and')}."
            if len(units) > 1:
                shared = shared_formats((name for name, _ in units), table)
                cause += f" The listed devices share {listing(shared or ['no format'], 'and')}."
            raise FormatError(cause, text, kind.position)
    return DeviceDescriptor(format.text, tuple(units.values()))


def _suggest(text: str, table: FormatTable) -> str:
    """Guess what was meant: correct the spelling, drop repeats, and pick a format all support."""
    format = None
    units: dict[tuple[str, int], str] = {}
    normalized = unicodedata.normalize("NFKC", text)[: limits.DESCRIPTOR_LENGTH]
    for word, index in re.findall(r"([A-Za-z]\w*)(\.[0-9]+)?", normalized):
        match = closest(word, [*table, *FORMATS])
        if match is None:
            return ""
        if match in FORMATS:
            format = format or match
        else:
            device = match if match == "CPU" else match + index
            units.setdefault(split_unit(device), device)
    shared = shared_formats((kind for kind, _ in units), table)
    if shared and format not in shared:
        format = shared[0]
    return f"{format}:{','.join(units.values())}"
