"""The cache on disk. Everything in it can be rebuilt, so it is always safe to delete.

An entry is a folder with a manifest of checksums. It is built under another name and renamed into
place, by one process at a time, and it is checked each time it is opened: a reader sees a whole,
undamaged entry or none.
"""

import atexit
import contextlib
import functools
import json
import os
import shutil
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import filelock
import platformdirs
import xxhash

from evo.errors import ModelError, warn

FORMAT_VERSION = 1
"""Part of every entry's path. Raise it when the same key would be built differently."""

_MANIFEST = "manifest.json"
_BLOCK, _PART, _READERS = 2**18, 2**24, 4


def root() -> Path:
    folder = os.environ.get("EVO_CACHE_DIR") or platformdirs.user_cache_dir("evo", appauthor=False)
    return Path(folder).expanduser().absolute()


def writable_root() -> Path:
    """The cache, or a temporary stand-in where that cannot be written to."""
    try:
        root().mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=root()).close()
    except OSError as error:
        return _stand_in(root(), error.strerror)
    return root()


def checksum(path: Path) -> str:
    """A large file is read in parts at once, since one core cannot keep up with the memory."""

    def of_part(start: int) -> bytes:
        digest = xxhash.xxh3_128()
        with path.open("rb") as file:
            file.seek(start)
            while file.tell() < start + _PART and (block := file.read(_BLOCK)):
                digest.update(block)
        return digest.digest()

    starts = range(0, path.stat().st_size, _PART)
    if len(starts) < 2:
        return of_part(0).hex()
    try:
        with ThreadPoolExecutor(_READERS, "evo-checksum") as readers:
            parts = list(readers.map(of_part, starts))
    except RuntimeError:  # no more threads, or no pool once the main thread has returned
        parts = list(map(of_part, starts))
    return xxhash.xxh3_128_hexdigest(b"".join(parts))


def noted_checksum(file: Path) -> str:
    """That of a file in an entry which has just been opened, and so checked."""
    return str(json.loads((file.parent / _MANIFEST).read_bytes())[file.name])


def key_of(*parts: object) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(parts).encode())


def entry(kind: str, key: str, build: Callable[[Path], None]) -> Path:
    """The entry's folder. If it is absent or damaged, `build` first fills an empty one."""
    relative = Path(f"v{FORMAT_VERSION}", kind, key)
    if _whole(root() / relative):
        return root() / relative
    return _rebuilt(writable_root() / relative, build, _whole)


def private_entry(kind: str, key: str, build: Callable[[Path], None]) -> Path:
    """Like `entry`, for machine code: no other user can have written it, or replace it.

    An entry that was made for another key, such as another CPU's, counts as damaged.
    """
    from evo.models.permissions import is_private, is_safe_place, make_private

    def build_private(folder: Path) -> None:
        build(folder)
        (folder / f"{key}.key").touch()

    def is_trusted(folder: Path) -> bool:
        is_ours = (folder / f"{key}.key").exists() and is_safe_place(folder.parent)
        return is_ours and _whole(folder) and is_private(folder)

    relative = Path(f"v{FORMAT_VERSION}", kind)
    # Links are followed once, here, so that the place that is checked is the place that is read.
    if is_trusted(folder := (root() / relative).resolve() / key):
        return folder
    # A cache that several users share still serves for the rest, so each keeps code apart.
    own = Path(tempfile.gettempdir(), f"evo-{os.geteuid()}-{kind}")
    for place in (writable_root() / relative).resolve(), own.resolve():
        with contextlib.suppress(OSError):
            place.mkdir(mode=0o755, parents=True, exist_ok=True)
        if is_safe_place(place) and os.access(place, os.W_OK):
            break
    else:
        place = _private_stand_in(root())
    return _rebuilt(place / key, build_private, is_trusted, finish=make_private)


def _rebuilt(
    folder: Path,
    build: Callable[[Path], None],
    is_usable: Callable[[Path], bool],
    finish: Callable[[Path], None] | None = None,
) -> Path:
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(f"{folder}.lock"):
            if not is_usable(folder):
                _build(folder, build, finish)
    except OSError as error:
        raise ModelError(
            f"Cannot write to the cache at {folder.parent}: {error.strerror or error}. "
            "Make room there, or set EVO_CACHE_DIR to another folder."
        ) from error
    return folder


def _build(
    folder: Path, build: Callable[[Path], None], finish: Callable[[Path], None] | None
) -> None:
    partial = Path(f"{folder}.partial")
    shutil.rmtree(partial, ignore_errors=True)  # left by a process that was killed
    partial.mkdir(mode=0o700 if finish else 0o777)
    try:
        build(partial)
        (partial / _MANIFEST).write_text(json.dumps(_checksums(partial)))
        if finish:
            finish(partial)
        shutil.rmtree(folder, ignore_errors=True)
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _checksums(folder: Path) -> dict[str, str]:
    files = (each for each in folder.rglob("*") if each.is_file() and each != folder / _MANIFEST)
    return {file.relative_to(folder).as_posix(): checksum(file) for file in files}


def _whole(folder: Path) -> bool:
    try:
        expected = json.loads((folder / _MANIFEST).read_bytes())
        found = _checksums(folder)
    except (OSError, ValueError, RecursionError):
        return False
    return bool(found) and found == expected


@functools.cache
def _stand_in(unusable: Path, reason: str | None) -> Path:
    warn(
        f"Cannot write to the cache at {unusable} ({reason}), so models will be prepared anew in "
        "each run. Set EVO_CACHE_DIR to a writable folder."
    )
    return _temporary_folder()


@functools.cache
def _private_stand_in(shared: Path) -> Path:
    warn(
        f"The cache at {shared} is not yours alone, and machine code is never read from a place "
        "that another user can write to. So models will be compiled anew in each run. Set "
        "EVO_CACHE_DIR to a folder that only you can write to."
    )
    return _temporary_folder().resolve()


def _temporary_folder() -> Path:
    """A folder that only this user can enter, and that lasts as long as this process."""
    folder, owner = Path(tempfile.mkdtemp(prefix="evo-")), os.getpid()

    @atexit.register
    def remove() -> None:
        if os.getpid() == owner:  # not in a forked child
            shutil.rmtree(folder, ignore_errors=True)

    return folder
