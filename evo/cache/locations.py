"""Where the cache is, and which folders stand in for it when it is read-only or shared."""

import atexit
import contextlib
import functools
import os
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Literal

import platformdirs

from evo.errors import ConfigError, warn

FORMAT_VERSION = 1
"""Part of every entry's path. Raising it would lose the downloads that users have stored."""

Kind = Literal[
    "batched",  # whether a model takes batches, and its graph with a free batch axis
    "facts",  # a model's inputs, outputs and metadata
    "faults",  # what is wrong with a quantised model
    "hub",  # hf:// downloads
    "native",  # machine code
    "optimised",  # graphs that onnxruntime has optimised for this CPU
    "pieces",  # the parts of split models
    "portable",  # graphs prepared for other backends
    "quantised",  # engines' I8 models
    "scratch",  # temporary files
    "selection",  # the choices of backend="auto"
    "tiny",  # the model that tries a device
    "zoo",  # built-in models
]
"""The folders that hold entries. Nothing outside them is ever counted or removed."""


def root() -> Path:
    """Return the cache's folder, which need not exist."""
    folder = os.environ.get("EVO_CACHE_DIR") or platformdirs.user_cache_dir("evo", appauthor=False)
    return Path(folder).expanduser().absolute()


def writable_root() -> Path:
    """Create and return the cache's folder, or a temporary one if it cannot be written to."""
    folder = root()
    check_utf8(folder)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        return _fallback_for_read_only(folder, error.strerror)
    return folder


def kind_folder(cache: Path, kind: Kind) -> Path:
    """Return the folder in which a cache keeps its entries of one kind."""
    return cache / f"v{FORMAT_VERSION}" / kind


def private_folder(kind: Kind) -> Path:
    """Create and return a folder for machine code, which no other user can write to."""
    from evo.cache.permissions import is_safe_place

    # A cache that several users share still serves for the rest, so each keeps code apart.
    for folder in kind_folder(writable_root(), kind).resolve(), _per_user_folder(kind):
        with contextlib.suppress(OSError):
            folder.mkdir(mode=0o755, parents=True, exist_ok=True)
        if is_safe_place(folder) and os.access(folder, os.W_OK):
            return folder
    return _fallback_for_shared(root())


def outside_code_folder() -> Path | None:
    """Return the folder that holds this user's machine code, if the cache is too open for it."""
    if sys.platform == "win32":
        return None
    from evo.cache.permissions import is_safe_place

    inside, outside = kind_folder(root(), "native"), _per_user_folder("native")
    if inside.is_dir() and not is_safe_place(inside.resolve()) and is_safe_place(outside):
        return outside
    return None


def check_utf8(folder: Path) -> None:
    """Raise ConfigError unless the backends, which take paths as UTF-8, can name this folder."""
    if os.fsencode(folder) != str(folder).encode(errors="replace"):
        raise ConfigError(
            f"The cache's path, {str(folder)!a}, is not UTF-8, so onnxruntime cannot open files "
            "there. Set EVO_CACHE_DIR to a folder whose whole path is UTF-8."
        )


def _per_user_folder(kind: Kind) -> Path:
    return Path(tempfile.gettempdir(), f"evo-{os.geteuid()}-{kind}").resolve()


@functools.cache
def _fallback_for_read_only(cache: Path, reason: str | None) -> Path:
    warn(
        f"Cannot write to the cache at {cache} ({reason}), so models will be prepared anew in "
        "each run. Set EVO_CACHE_DIR to a writable folder."
    )
    return _temporary_folder()


@functools.cache
def _fallback_for_shared(cache: Path) -> Path:
    warn(
        f"The cache at {cache} is not yours alone, and machine code is never read from a place "
        "that another user can write to. So models will be compiled anew in each run. Set "
        "EVO_CACHE_DIR to a folder that only you can write to."
    )
    return _temporary_folder().resolve()


def _temporary_folder() -> Path:
    """Create a folder that only this user can enter, and that lasts as long as this process."""
    check_utf8(Path(tempfile.gettempdir()))
    folder, owner = Path(tempfile.mkdtemp(prefix="evo-")), os.getpid()

    @atexit.register
    def remove() -> None:
        if os.getpid() == owner:  # not in a forked child
            shutil.rmtree(folder, ignore_errors=True)

    return folder
