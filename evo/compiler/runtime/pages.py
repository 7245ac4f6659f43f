"""Memory from the operating system: executable code, mapped weights, and guarded buffers."""

import ctypes
import mmap
import sys
from pathlib import Path

import numpy as np

from evo._util.tensors import Array

if sys.platform != "win32":  # where this is imported, but no code is ever compiled
    _libc = ctypes.CDLL(None, use_errno=True)
    _libc.mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int

    SCHED_YIELD = ctypes.cast(_libc.sched_yield, ctypes.c_void_p).value
    """The address of the C function that offers this thread's core to another."""


def address_of(array: Array) -> int:
    return int(array.__array_interface__["data"][0])


def guarded_bytes(size: int) -> Array:
    """Zeroed memory between two pages that fault when touched. It ends where the second begins."""
    inner = size + -size % mmap.PAGESIZE
    mapping = mmap.mmap(-1, inner + 2 * mmap.PAGESIZE, mmap.MAP_PRIVATE)
    pages = np.frombuffer(mapping, np.uint8)
    for guard in pages[: mmap.PAGESIZE], pages[-mmap.PAGESIZE :]:
        _protect(guard, 0)
    return pages[mmap.PAGESIZE + inner - size : -mmap.PAGESIZE]


def executable_copy(code: bytes) -> Array:
    """Raises OSError where a security policy forbids making memory executable."""
    pages = guarded_bytes(len(code) + -len(code) % mmap.PAGESIZE)
    pages[: len(code)] = np.frombuffer(code, np.uint8)
    _protect(pages, mmap.PROT_READ | mmap.PROT_EXEC)
    if sys.platform == "darwin":  # Linux refreshes the instruction cache in mprotect
        _libc.sys_icache_invalidate(ctypes.c_void_p(address_of(pages)), ctypes.c_size_t(len(pages)))
    return pages


def mapped_file(path: Path) -> Array:
    """A file as read-only memory, which all processes share."""
    with path.open("rb") as file:
        return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)


def _protect(pages: Array, access: int) -> None:
    if _libc.mprotect(address_of(pages), len(pages), access):
        raise OSError(ctypes.get_errno(), "the system refused to change the protection of memory")
