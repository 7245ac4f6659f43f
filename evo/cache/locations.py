"""Where the cache is, and the folder that stands in for it.

The stand-in takes what the cache cannot: any entry if the cache is read-only or full, and machine
code if other users can write there. It lies in the system's temporary folder, and is laid out,
evicted and cleared as the cache is.
"""

import atexit
import contextlib
import functools
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import platformdirs

from evo.cache.checksums import digest
from evo.errors import ConfigError, warn

FORMAT_VERSION = 1
"""Part of every entry's path. Raising it would lose the downloads that users have stored."""

Kind = Literal[
    "batched",  # whether a model takes batches, and its graph with a free batch axis
    "facts",  # a model's inputs, outputs and metadata
    "faults",  # what is wrong with a quantised model
    "hub",  # hf:// downloads, as earlier releases stored them
    "native",  # machine code
    "optimised",  # graphs that onnxruntime has optimised for this CPU
    "pieces",  # the parts of split models
    "portable",  # graphs prepared for other backends
    "quantised",  # engines' I8 models
    "records",  # short texts that can be replaced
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


def kind_folder(cache: Path, kind: Kind) -> Path:
    """Return the folder in which a cache keeps its entries of one kind."""
    return cache / f"v{FORMAT_VERSION}" / kind


def places(kind: Kind) -> Iterator[Path]:
    """Yield the folders in which entries of one kind may be, the cache's own first."""
    yield kind_folder(root(), kind)
    with contextlib.suppress(FileNotFoundError):  # the system has no temporary folder
        if _is_ours(folder := _stand_in()):
            yield kind_folder(folder, kind)


def writable_root() -> Path:
    """Create and return the cache's folder, or its stand-in if nothing can be written there."""
    folder = root()
    check_utf8(folder)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            file.write(b"?")  # a full disk still takes an empty file
    except OSError as error:
        warn_of_stand_in(folder, error.strerror)
        return create_stand_in()
    return folder


def create_stand_in() -> Path:
    """Create and return the stand-in, which only this user can enter."""
    folder = _stand_in()
    check_utf8(folder)
    with contextlib.suppress(FileExistsError):
        folder.mkdir(mode=0o700)
    if not _is_ours(folder):
        folder = _temporary_folder(folder)
    (folder / f"v{FORMAT_VERSION}").mkdir(mode=0o700, exist_ok=True)
    return folder


@functools.cache
def warn_of_stand_in(cache: Path, reason: str | None) -> None:
    """Warn, once for each cause, that the stand-in is in use."""
    warn(
        f"Cannot write to the cache at {cache} ({reason}), so a temporary folder stands in for "
        "it. Make room there, or set EVO_CACHE_DIR to a writable folder."
    )


def check_utf8(folder: Path) -> None:
    """Raise ConfigError unless the backends, which take paths as UTF-8, can name this folder."""
    if os.fsencode(folder) != str(folder).encode(errors="replace"):
        raise ConfigError(
            f"The cache's path, {str(folder)!a}, is not UTF-8, so onnxruntime cannot open files "
            "there. Set EVO_CACHE_DIR to a folder whose whole path is UTF-8."
        )


def _stand_in() -> Path:
    user = None if sys.platform == "win32" else os.geteuid()
    return Path(tempfile.gettempdir()).resolve() / f"evo-{digest(user, str(root()))[:12]}"


def _is_ours(folder: Path) -> bool:
    if sys.platform == "win32":  # where each user has a temporary folder of their own
        return folder.is_dir()
    from evo.cache.permissions import is_safe_place

    return is_safe_place(folder)


@functools.cache
def _temporary_folder(taken: Path) -> Path:
    """Create a folder that only this user can enter, and that lasts as long as this process."""
    warn(
        f"{taken}, which stands in for the cache, is not yours alone, so models will be prepared "
        "anew in each run. Set EVO_CACHE_DIR to a folder that only you can write to."
    )
    folder, owner = Path(tempfile.mkdtemp(prefix="evo-", dir=taken.parent)), os.getpid()

    @atexit.register
    def remove() -> None:
        if os.getpid() == owner:  # not in a forked child
            shutil.rmtree(folder, ignore_errors=True)

    return folder
