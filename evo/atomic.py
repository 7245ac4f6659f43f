"""Writing a file so that a failure never leaves half of it in place of a good one."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from evo.errors import ConfigError


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A temporary path, which takes the place of `path` only if it is written to the end."""
    partial = path.with_name(f".{os.getpid()}.{path.name}")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")


def check_writable(path: Path) -> None:
    """Before long work, so that none of it is lost to a mistyped name."""
    if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise ConfigError(f"Cannot write {path}; name a file in a folder that can be written to.")
