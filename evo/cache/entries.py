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
from evo.cache.checksums import MANIFEST, is_intact, write_manifest
from evo.cache.leases import Lease, lock_for_reading
from evo.cache.locations import Kind
from evo.errors import ModelError

Build = Callable[[Path], None]
"""Fills an empty folder with an entry's files."""

_PROCESS_LEASE = Lease()


def entry(kind: Kind, key: str, build: Build, lease: Lease = _PROCESS_LEASE) -> Path:
    """Open an entry and return its folder. If it is absent or damaged, `build` makes it first.

    `key` comes from `key_of`, or for a download from `digest`. The entry is not evicted while
    `lease` exists, which by default is until the process ends. If `build` raises, nothing is kept:
    so it must raise, and not record, a failure that may pass.
    """

    def build_in(cache: Path) -> Path:
        folder = locations.kind_folder(cache, kind) / key
        return _build_and_open(folder, build, is_intact, lease, is_private=False)

    return find(kind, key, lease) or _in_cache_or_stand_in(build_in)


def find(kind: Kind, key: str, lease: Lease = _PROCESS_LEASE) -> Path | None:
    """Open an entry and return its folder, or None if it is absent or damaged."""
    folders = (place / key for place in locations.places(kind))
    return next((folder for folder in folders if _try_open(folder, is_intact, lease)), None)


def has(kind: Kind, key: str) -> bool:
    """Whether an entry is there, without locking or checking it."""
    return any(os.access(place / key / MANIFEST, os.R_OK) for place in locations.places(kind))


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

    # Links are followed once, so that the place that is checked is the place that is read.
    def build_in(cache: Path) -> Path:
        place = locations.kind_folder(cache, kind).resolve()
        place.mkdir(mode=0o755, parents=True, exist_ok=True)
        if not (is_safe_place(place) and os.access(place, os.W_OK)):  # a cache that users share
            place = locations.kind_folder(locations.create_stand_in(), kind)
            place.mkdir(mode=0o755, exist_ok=True)
        return _build_and_open(place / key, build_with_key, is_trusted, lease, is_private=True)

    for place in locations.places(kind):
        if _try_open(folder := place.resolve() / key, is_trusted, lease):
            return folder
    return _in_cache_or_stand_in(build_in)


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


def _in_cache_or_stand_in(build_in: Callable[[Path], Path]) -> Path:
    """Build an entry in the cache or, if that is read-only or full, in its stand-in."""
    cache = locations.root()
    try:
        return build_in(cache)
    except OSError as error:
        try:
            folder = build_in(locations.create_stand_in())
        except OSError:
            raise ModelError(
                f"Cannot write to the cache at {cache}: {error.strerror or error}. "
                "Make room there, or set EVO_CACHE_DIR to another folder."
            ) from error
        locations.warn_of_stand_in(cache, error.strerror)
        return folder


def _build_and_open(
    folder: Path, build: Build, is_usable: Callable[[Path], bool], lease: Lease, is_private: bool
) -> Path:
    """Build an entry unless another process has just done so, and then enforce the size limit."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(f"{folder}.lock"):
        if _try_open(folder, is_usable, lease):
            return folder
        _build(folder, build, is_private)
        lease.add(lock_for_reading(folder))  # before the write lock goes, or it may be evicted
    eviction.make_room_for(folder)
    return folder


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
