"""Read locks, which keep an open entry from being removed by any process.

A read lock is a shared `flock` on the entry's manifest. It needs no write access, and a forked
child inherits it. Windows has no `flock`, but refuses to rename a folder that holds an open file.
"""

import contextlib
import os
import sys
import weakref
from collections.abc import Iterator
from pathlib import Path

from evo.cache.checksums import MANIFEST

if sys.platform != "win32":
    import fcntl


class ReadLock:
    """This process's lock on one entry. It lasts until nothing refers to it."""

    def __init__(self, folder: Path) -> None:
        self._manifest = folder / MANIFEST
        self._descriptor = os.open(self._manifest, os.O_RDONLY)
        # Only close it: unlocking would also take the lock from a forked child, or its parent.
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        if sys.platform != "win32":
            # Where the file system has no locks, nothing can be removed either.
            with contextlib.suppress(OSError):
                fcntl.flock(self._descriptor, fcntl.LOCK_SH)  # waits at most for a rename

    def is_current(self) -> bool:
        """Whether the entry is still the one that was locked, and not removed or rebuilt."""
        try:
            return os.path.samestat(os.fstat(self._descriptor), self._manifest.stat())
        except OSError:
            return False


_read_locks = weakref.WeakValueDictionary[Path, ReadLock]()


class Lease:
    """Keeps entries open for as long as it exists. Each Model has one."""

    def __init__(self) -> None:
        self._locks: set[ReadLock] = set()

    def add(self, lock: ReadLock) -> None:
        """Keep the locked entry open."""
        self._locks.add(lock)

    def add_entry_of(self, file: Path) -> None:
        """Keep open the entry that holds a file, if this process has such an entry open."""
        for folder in file.parents:
            if lock := _read_locks.get(folder):
                self.add(lock)

    def __reduce__(self) -> tuple[type["Lease"], tuple[()]]:
        """Unpickle as an empty lease. The sender's keeps the entries open while a child works."""
        return Lease, ()


def lock_for_reading(folder: Path) -> ReadLock:
    """Take or share an entry's read lock. Raises OSError if the entry is absent."""
    lock = _read_locks.get(folder)
    if not (lock and lock.is_current()):
        lock = _read_locks[folder] = ReadLock(folder)
    return lock


@contextlib.contextmanager
def excluding_readers(folder: Path) -> Iterator[None]:
    """Keep an entry from being opened. Raises BlockingIOError if it is open already."""
    if sys.platform == "win32" or not (folder / MANIFEST).is_file():
        yield
        return
    # Over NFS, only a file that is open for writing can be locked exclusively.
    mode = "r+b" if os.access(folder / MANIFEST, os.W_OK) else "rb"
    with (folder / MANIFEST).open(mode) as manifest:
        fcntl.flock(manifest, fcntl.LOCK_EX | fcntl.LOCK_NB)
        try:
            yield
        finally:
            fcntl.flock(manifest, fcntl.LOCK_UN)  # a child forked meanwhile must not keep it
