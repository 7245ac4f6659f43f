"""Checksums of files and of values, and the manifest that shows an entry to be intact."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import xxhash

MANIFEST = "manifest.json"
_BLOCK_BYTES = 2**18
_PART_BYTES = 2**24
_READER_THREADS = 4


def checksum(path: Path) -> str:
    """Hash a file. A large one is hashed in parallel parts, as one core is slower than memory."""

    def hash_part(start: int) -> bytes:
        state = xxhash.xxh3_128()
        with path.open("rb") as file:
            file.seek(start)
            for _ in range(_PART_BYTES // _BLOCK_BYTES):
                block = file.read(_BLOCK_BYTES)
                if not block:
                    break
                state.update(block)
        return state.digest()

    starts = range(0, path.stat().st_size, _PART_BYTES)
    if len(starts) < 2:
        return hash_part(0).hex()
    try:
        with ThreadPoolExecutor(_READER_THREADS, "evo-checksum") as readers:
            parts = list(readers.map(hash_part, starts))
    except RuntimeError:  # no more threads, or no pool once the main thread has returned
        parts = list(map(hash_part, starts))
    return xxhash.xxh3_128_hexdigest(b"".join(parts))


def recorded_checksum(file: Path) -> str:
    """Look up a file's checksum in the manifest beside it. The entry must have just been opened."""
    return str(json.loads((file.parent / MANIFEST).read_bytes())[file.name])


def digest(*parts: object) -> str:
    """Hash values that JSON can hold into 32 hexadecimal digits.

    Downloads are stored under it, so it must never change. All else is stored under `key_of`.
    """
    return xxhash.xxh3_128_hexdigest(json.dumps(parts).encode())


def write_manifest(folder: Path) -> None:
    """Record the checksum of every file in a folder."""
    (folder / MANIFEST).write_text(json.dumps(_checksums(folder)))


def is_intact(folder: Path) -> bool:
    """Whether a folder holds exactly the files that its manifest records."""
    try:
        expected = json.loads((folder / MANIFEST).read_bytes())
        found = _checksums(folder)
    except (OSError, ValueError, RecursionError):
        return False
    return bool(found) and found == expected


def _checksums(folder: Path) -> dict[str, str]:
    files = (path for path in folder.rglob("*") if path.is_file() and path != folder / MANIFEST)
    return {file.relative_to(folder).as_posix(): checksum(file) for file in files}
