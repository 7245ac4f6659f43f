"""Lists the entries on disk, and removes one unless it is open."""

import contextlib
import os
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

import filelock

from evo.cache import locations
from evo.cache.leases import excluding_readers
from evo.cache.locations import Kind

_ENTRY_NAME = re.compile(r"([0-9a-f]{32})(?:\.partial|\.lock)?")


@dataclass(frozen=True)
class StoredEntry:
    """An entry on disk, or what an unfinished build has left of one."""

    kind: Kind
    folder: Path
    size: int  # bytes
    last_used: float | None  # seconds since the epoch; None if it is unfinished


def list_entries() -> list[StoredEntry]:
    """List the cache's entries. Whatever else is in its folder is not Evo's, and is left out."""
    places = [(kind, place) for kind in get_args(Kind) for place in locations.places(kind)]
    return [_measure(kind, place / key) for kind, place in places for key in _keys_in(place)]


def folder_size(folder: str | Path) -> int:
    """Add up the bytes of a folder's files. Links are not followed."""
    total = 0
    with contextlib.suppress(OSError), os.scandir(folder) as items:  # it may vanish meanwhile
        for item in items:
            if item.is_dir(follow_symlinks=False):
                total += folder_size(item.path)
            else:
                total += item.stat(follow_symlinks=False).st_size
    return total


def is_open(entry: StoredEntry) -> bool:
    """Whether any process is using or building an entry."""
    try:
        if entry.last_used is None:
            with _write_lock(entry.folder):
                return False
        with excluding_readers(entry.folder):
            return False
    except OSError as error:
        return isinstance(error, BlockingIOError | filelock.Timeout)


def remove(entry: StoredEntry) -> bool:
    """Remove an entry, or return False if it is open. Raises OSError if it cannot be removed."""
    folder, partial = entry.folder, Path(f"{entry.folder}.partial")
    try:
        with _write_lock(folder):
            if partial.exists():
                shutil.rmtree(partial)
            if folder.exists():
                # Renaming first means that no reader, and no crash, meets half an entry.
                with excluding_readers(folder):
                    folder.rename(partial)
                shutil.rmtree(partial)
            # filelock notices if it has locked a file that is gone, and tries again.
            with contextlib.suppress(OSError):  # Windows keeps a file that is open
                Path(f"{folder}.lock").unlink()
    except (BlockingIOError, filelock.Timeout):
        return False
    return True


def _write_lock(folder: Path) -> filelock.BaseFileLock:
    return filelock.FileLock(f"{folder}.lock", timeout=0)


def _keys_in(place: Path) -> Iterator[str]:
    """Yield each key for which there are only names that Evo makes, of the types that it makes."""
    keys, foreign = set(), set()
    with contextlib.suppress(OSError), os.scandir(place) as items:
        for item in items:
            if match := _ENTRY_NAME.fullmatch(item.name):
                keys.add(match[1])
                if item.is_symlink() or item.is_dir() == item.name.endswith(".lock"):
                    foreign.add(match[1])
    yield from sorted(keys - foreign)


def _measure(kind: Kind, folder: Path) -> StoredEntry:
    try:
        last_used = folder.stat().st_mtime
    except OSError:
        last_used = None
    size = folder_size(folder) + folder_size(f"{folder}.partial")
    return StoredEntry(kind, folder, size, last_used)
