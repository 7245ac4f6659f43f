"""Keeps hold of the model that a session opened, though its files may later change or vanish."""

import io
import os
import stat
import weakref
from pathlib import Path

import xxhash

from evo import cache
from evo.errors import ModelError
from evo.integrations.dropin.outline import read_outline

_BLOCK_BYTES = 2**20
_MAX_BYTES = 2 * 10**9  # hashing more would hold up the opening
_MAX_HELD_FILES = 8  # some exports have a file for each tensor, and descriptors are few
_CHANGED = "The model's file has changed since it was opened."


class ModelFiles:
    """A model's bytes, or its file and external data, as they were when onnxruntime read them.

    `opened` is the file's status from just before that. Raises ModelError if it is out of date.
    """

    def __init__(self, model: Path | bytes, opened: os.stat_result | None) -> None:
        self._lease = cache.Lease()
        if isinstance(model, bytes):
            self.path, self.size = Path("model.onnx"), len(model)
            self.outline = read_outline(io.BytesIO(model), self.size)
            if self.outline.external_files:
                raise ModelError("The model was given as bytes, without its external data.")
            self._bytes, self._files = model, {}
            self.fingerprint = cache.digest(xxhash.xxh3_128_hexdigest(model))
            return
        self.path, self._bytes = model.absolute(), b""
        if not (opened and stat.S_ISREG(opened.st_mode)):
            raise ModelError("The model is not in an ordinary file.")
        main = _File(self.path, is_held=True)
        with self.path.open("rb") as file:
            self.outline = read_outline(file, main.size)
        if main.version != _version(opened):
            raise ModelError(_CHANGED)
        names = sorted(self.outline.external_files)
        external = {x: _File(self.path.parent / x, len(names) <= _MAX_HELD_FILES) for x in names}
        self._files = {self.path.name: main} | external
        self.size = sum(file.size for file in self._files.values())
        if self.size > _MAX_BYTES:
            raise ModelError(f"The model has over {_MAX_BYTES:,} bytes.")
        self.fingerprint = cache.digest(*(cache.checksum(x.path) for x in self._files.values()))
        if not self._is_in_place():
            raise ModelError(_CHANGED)

    def on_disk(self) -> Path:
        """Return the model's own path if it is still there, or else that of a copy in the cache."""
        if self._is_in_place():
            return self.path
        key = cache.key_of(self.fingerprint, self.path.name)
        return cache.entry("portable", key, self._copy_to, self._lease) / self.path.name

    def _is_in_place(self) -> bool:
        return bool(self._files) and all(file.is_in_place() for file in self._files.values())

    def _copy_to(self, folder: Path) -> None:
        if not self._files:
            (folder / self.path).write_bytes(self._bytes)
            return
        copies = [folder / name for name in self._files]
        if not all(copy.resolve().is_relative_to(folder.resolve()) for copy in copies):
            raise ModelError("The model keeps weights outside its own folder.")
        for file, copy in zip(self._files.values(), copies, strict=True):
            file.copy_to(copy)
        if cache.digest(*map(cache.checksum, copies)) != self.fingerprint:
            raise ModelError(_CHANGED)


class _File:
    """A file that, if it is held, can still be read after it has been deleted or replaced."""

    def __init__(self, path: Path, is_held: bool) -> None:
        self.path, self._descriptor = path, os.open(path, os.O_RDONLY) if is_held else None
        if self._descriptor is not None:
            weakref.finalize(self, os.close, self._descriptor).atexit = False
        status = path.stat() if self._descriptor is None else os.fstat(self._descriptor)
        self.size, self.version = status.st_size, _version(status)

    def is_in_place(self) -> bool:
        try:
            return _version(self.path.stat()) == self.version
        except OSError:
            return False

    def copy_to(self, path: Path) -> None:
        if self._descriptor is None:
            raise ModelError(_CHANGED)
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as copy:  # forked children share the position, so this uses none
            for start in range(0, self.size, _BLOCK_BYTES):
                copy.write(os.pread(self._descriptor, _BLOCK_BYTES, start))


def _version(status: os.stat_result) -> tuple[int, ...]:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
