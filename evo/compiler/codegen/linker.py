"""Joins ELF objects into one image, which runs at any page boundary.

LLVM's own linker would do, but loading LLVM takes 40 MB and a tenth of a second, which a process
that only runs cached code should not pay. A kernel refers to nothing but its own constants, so only
a few kinds of relocation occur.
"""

import struct
from collections.abc import Iterator
from typing import NamedTuple

from evo.compiler.errors import UnsupportedError, require

_PROGRAM_BITS, _SYMBOLS, _RELOCATIONS = 1, 2, 4  # section types
_LOADED, _EXECUTABLE = 2, 4  # section flags
_ALIGNMENT = 64

_X86_RELATIVE = (2, 4)  # R_X86_64_PC32 and R_X86_64_PLT32
_ARM_PAGE = 275  # R_AARCH64_ADR_PREL_PG_HI21
# R_AARCH64_ADD_ABS_LO12_NC and the loads of 8 to 128 bits, each with the shift of its offset.
_ARM_PAGE_OFFSET = {277: 0, 278: 0, 284: 1, 285: 2, 286: 3, 299: 4}


class _Section(NamedTuple):
    kind: int
    flags: int
    content: bytes
    patches: int  # for relocations, the number of the section that they apply to


class Image:
    def __init__(self) -> None:
        self.content = bytearray()

    def add_data(self, content: bytes) -> int:
        """Append bytes as they are, and return their offset."""
        self.content += bytes(-len(self.content) % _ALIGNMENT) + content
        return len(self.content) - len(content)

    def add(self, elf: bytes) -> int:
        """Append an object that holds one function, and return that function's offset."""
        sections, starts = list(_sections(elf)), {}
        for number, section in enumerate(sections):
            if section.kind == _PROGRAM_BITS and section.flags & _LOADED:
                starts[number] = self.add_data(section.content)

        [table] = (section.content for section in sections if section.kind == _SYMBOLS)
        symbols = list(struct.iter_unpack("<6xHQ8x", table))
        for section in sections:
            if section.kind == _RELOCATIONS and section.patches in starts:
                for offset, kind, symbol, addend in struct.iter_unpack("<QIIq", section.content):
                    home, value = symbols[symbol]
                    require(home in starts, "a kernel calls a library function")
                    self._patch(
                        kind, starts[section.patches] + offset, starts[home] + value + addend
                    )
        [entry] = (
            start for number, start in starts.items() if sections[number].flags & _EXECUTABLE
        )
        return entry

    def _patch(self, kind: int, place: int, target: int) -> None:
        [word] = struct.unpack_from("<I", self.content, place)
        if kind in _X86_RELATIVE:
            word = (target - place) & 0xFFFFFFFF
        elif kind == _ARM_PAGE:
            pages = (target >> 12) - (place >> 12)
            word |= (pages & 3) << 29 | (pages >> 2 & 0x7FFFF) << 5
        elif kind in _ARM_PAGE_OFFSET:
            word |= (target & 0xFFF) >> _ARM_PAGE_OFFSET[kind] << 10
        else:
            raise UnsupportedError(f"LLVM wrote a relocation of the unknown type {kind}")
        struct.pack_into("<I", self.content, place, word)


def _sections(elf: bytes) -> Iterator[_Section]:
    table, entry_size, count = struct.unpack_from("<40xQ10xHH", elf)
    for entry in range(table, table + count * entry_size, entry_size):
        kind, flags, start, size, patches = struct.unpack_from("<4xIQ8xQQ4xI", elf, entry)
        yield _Section(kind, flags, elf[start : start + size], patches)
