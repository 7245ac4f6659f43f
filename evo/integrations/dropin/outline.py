"""Reads the names in an ONNX file, and skips its weights.

Importing onnx to do so would cost a program more time and memory than all the rest of Evo.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import BinaryIO

# For each message of onnx.proto, by field number: the message that a field holds, or what its
# text is. All other fields are skipped.
_SCHEMA = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node", 10: "own domain", 11: "attribute"},
    "graph": {1: "node", 5: "tensor", 15: "sparse tensor"},
    "node": {2: "output", 4: "operator", 5: "attribute", 7: "domain"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph", 22: "sparse tensor"},
    "sparse tensor": {1: "tensor", 2: "tensor"},
    "tensor": {8: "name", 13: "storage"},
    "storage": {1: "key", 2: "value"},
}
_VARINT, _LENGTH_PREFIXED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}  # by wire type


@dataclass
class Outline:
    """What a model's graphs and functions hold."""

    operators: set[str] = field(default_factory=set)
    domains: set[str] = field(default_factory=set)  # of the operators that it does not define
    constants: set[str] = field(default_factory=set)  # the names of its weights
    external_files: set[str] = field(default_factory=set)


def read_outline(file: BinaryIO, size: int) -> Outline:
    """Read a file of `size` bytes. Raises ValueError if it is not ONNX."""
    outline, own_domains = Outline(), set[str]()

    def visit(message: str, end: int) -> None:
        texts, wanted = dict[str, str](), _SCHEMA[message]
        for number, field_end in _fields(file, end):
            kind = wanted.get(number)
            if kind in _SCHEMA:
                visit(kind, field_end)
            elif kind:
                texts[kind] = file.read(field_end - file.tell()).decode()
        if "operator" in texts:
            outline.operators.add(texts["operator"])
            outline.domains.add(texts.get("domain", ""))
        if texts.get("operator") == "Constant":
            outline.constants.add(texts.get("output", ""))
        if "name" in texts:
            outline.constants.add(texts["name"])
        if texts.get("key") == "location":
            outline.external_files.add(texts.get("value", ""))
        if "own domain" in texts:
            own_domains.add(texts["own domain"])

    file.seek(0)
    visit("model", size)
    outline.domains -= own_domains
    return outline


def _fields(file: BinaryIO, end: int) -> Iterator[tuple[int, int]]:
    """Yield the number and the end of each field that has a length, with the file at its start."""
    while file.tell() < end:
        number, wire_type = divmod(_varint(file), 8)
        if wire_type == _VARINT:
            _varint(file)
        elif wire_type in _FIXED_BYTES:
            file.read(_FIXED_BYTES[wire_type])
        elif wire_type == _LENGTH_PREFIXED and (field_end := _varint(file) + file.tell()) <= end:
            yield number, field_end
            file.seek(field_end)
        else:
            raise ValueError("the file is not ONNX")


def _varint(file: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        if not (byte := file.read(1)):
            break
        value |= (byte[0] & 127) << shift
        if byte[0] < 128:
            return value
    raise ValueError("the file is not ONNX")
