"""Atomic file writes: a failure never leaves half a file in place of a good one."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

from evo.errors import ConfigError


@contextlib.contextmanager
def replacing(path: Path, even_if_interrupted: bool = False) -> Iterator[Path]:
    """Yield a temporary path to write to, and rename it to `path` if the block succeeds.

    With `even_if_interrupted`, KeyboardInterrupt and SystemExit count as success too, because
    Ctrl-C is the usual end of a camera's run.
    """
    if path.exists() and not path.is_file():  # a pipe or a device, which must stay what it is
        yield path
        return
    path = path.resolve()
    partial = path.with_name(f"{path.stem[:40]}.partial-{secrets.token_hex(4)}{path.suffix[:20]}")
    try:
        yield partial
        _commit(partial, path)
    except (KeyboardInterrupt, SystemExit):
        if even_if_interrupted and partial.exists():
            _commit(partial, path)
        raise
    except OSError as error:
        if error.errno and (error.filename is None or str(partial) in str(error.filename)):
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Write a UTF-8 text file atomically."""
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")


def check_writable(path: Path, suffix: str | None = None) -> None:
    """Raise ConfigError if `path` cannot be written or lacks `suffix`. Call it before long work."""
    if suffix and path.suffix.lower() != suffix:
        raise ConfigError(f"The name of {path} must end in {suffix}.")
    if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise ConfigError(f"Cannot write {path}; name a file in a folder that can be written to.")


def _commit(partial: Path, path: Path) -> None:
    """Flush the temporary file to disk and rename it, keeping the old file's permissions."""
    with partial.open("r+b") as file:  # or a power cut could keep the name and lose the content
        os.fsync(file.fileno())
    with contextlib.suppress(OSError):
        shutil.copymode(path, partial)
    partial.replace(path)
