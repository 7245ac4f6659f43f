"""The cache on disk. Everything in it can be rebuilt, so it is always safe to delete.

An entry is a folder with a manifest of checksums. It is built under another name and renamed into
place, by one process at a time, and it is checked each time it is opened: a reader sees a whole,
undamaged entry or none.
"""

import atexit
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
    folder = writable_root() / relative
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(f"{folder}.lock"):
            if not _whole(folder):
                _build(folder, build)
    except OSError as error:
        raise ModelError(
            f"Cannot write to the cache at {folder.parent}: {error.strerror or error}. "
            "Make room there, or set EVO_CACHE_DIR to another folder."
        ) from error
    return folder


def _build(folder: Path, build: Callable[[Path], None]) -> None:
    partial = Path(f"{folder}.partial")
    shutil.rmtree(partial, ignore_errors=True)  # left by a process that was killed
    partial.mkdir()
    try:
        build(partial)
        (partial / _MANIFEST).write_text(json.dumps(_checksums(partial)))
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
    folder, owner = Path(tempfile.mkdtemp(prefix="evo-")), os.getpid()

    @atexit.register
    def remove() -> None:
        if os.getpid() == owner:  # not in a forked child
            shutil.rmtree(folder, ignore_errors=True)

    return folder
