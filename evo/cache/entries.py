"""Opens entries, and builds those that are absent or damaged.

An entry is built under another name and renamed into place, and it is checked each time it is
opened. So a reader sees a whole, undamaged entry or none.
"""

import contextlib
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock

from evo.cache import eviction, locations
from evo.cache.checksums import is_intact, write_manifest
from evo.cache.leases import Lease, lock_for_reading
from evo.cache.locations import Kind
from evo.errors import ModelError

Build = Callable[[Path], None]
"""Fills an empty folder with an entry's files."""

_PROCESS_LEASE = Lease()


def entry(kind: Kind, key: str, build: Build, lease: Lease = _PROCESS_LEASE) -> Path:
    """Open an entry and return its folder. If it is absent or damaged, `build` makes it first.

    `key` comes from `key_of`, or for a download from `digest`. The entry is not evicted while
    `lease` exists, which by default is until the process ends.
    """
    folder = locations.kind_folder(locations.root(), kind) / key
    if not _try_open(folder, is_intact, lease):
        folder = locations.kind_folder(locations.writable_root(), kind) / key
        _build_and_open(folder, build, is_intact, lease, is_private=False)
    return folder


def private_entry(kind: Kind, key: str, build: Build, lease: Lease = _PROCESS_LEASE) -> Path:
    """Open an entry of machine code, which no other user can have written or can replace.

    An entry that was made for another key, such as another CPU's, counts as damaged.
    """
    from evo.cache.permissions import is_private, is_safe_place

    def build_with_key(folder: Path) -> None:
        build(folder)
        (folder / f"{key}.key").touch()

    def is_trusted(folder: Path) -> bool:
        is_ours = (folder / f"{key}.key").exists() and is_safe_place(folder.parent)
        return is_ours and is_intact(folder) and is_private(folder)

    # Links are followed once, here, so that the place that is checked is the place that is read.
    folder = locations.kind_folder(locations.root(), kind).resolve() / key
    if not _try_open(folder, is_trusted, lease):
        folder = locations.private_folder(kind) / key
        _build_and_open(folder, build_with_key, is_trusted, lease, is_private=True)
    return folder


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    """Lend an empty folder on the cache's disk. If the process is killed, eviction removes it."""
    folder = locations.kind_folder(locations.writable_root(), "scratch") / uuid.uuid4().hex
    partial, lock_file = Path(f"{folder}.partial"), Path(f"{folder}.lock")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(lock_file, thread_local=False):
        try:
            partial.mkdir(mode=0o700)
            yield partial
        finally:
            shutil.rmtree(partial, ignore_errors=True)
            with contextlib.suppress(OSError):  # Windows keeps a file that is open
                lock_file.unlink()


def _try_open(folder: Path, is_usable: Callable[[Path], bool], lease: Lease) -> bool:
    """Add an entry to a lease and mark it as just used. Returns False if it needs building."""
    locations.check_utf8(folder.parent)
    eviction.size_limit()  # a mistyped limit is an error whether or not anything is built
    try:
        lock = lock_for_reading(folder)
        if not (is_usable(folder) and lock.is_current()):
            return False
    except OSError:
        return False
    lease.add(lock)
    with contextlib.suppress(OSError):  # a read-only cache
        os.utime(folder)
    return True


def _build_and_open(
    folder: Path, build: Build, is_usable: Callable[[Path], bool], lease: Lease, is_private: bool
) -> None:
    """Build an entry unless another process has just done so, and then enforce the size limit."""
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(f"{folder}.lock"):
            if _try_open(folder, is_usable, lease):
                return
            _build(folder, build, is_private)
            lease.add(lock_for_reading(folder))  # before the write lock goes, or it may be evicted
    except OSError as error:
        raise ModelError(
            f"Cannot write to the cache at {folder.parent}: {error.strerror or error}. "
            "Make room there, or set EVO_CACHE_DIR to another folder."
        ) from error
    eviction.make_room_for(folder)


def _build(folder: Path, build: Build, is_private: bool) -> None:
    partial = Path(f"{folder}.partial")
    shutil.rmtree(partial, ignore_errors=True)  # left by a process that was killed
    partial.mkdir(mode=0o700 if is_private else 0o777)
    try:
        build(partial)
        write_manifest(partial)
        if is_private:
            from evo.cache.permissions import make_private

            make_private(partial)
        shutil.rmtree(folder, ignore_errors=True)
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
