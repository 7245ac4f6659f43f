"""Short texts that, unlike entries, can be replaced. Any of them may be lost at any time."""

import contextlib
import os

from evo._util import atomic
from evo.cache import locations

_FILE = "record.txt"


def read_record(key: str) -> str | None:
    """Return the text that was last written under a key, or None."""
    with contextlib.suppress(OSError, ValueError):
        files = (place / key / _FILE for place in locations.places("records"))
        if file := max(filter(os.path.isfile, files), key=os.path.getmtime, default=None):
            with contextlib.suppress(OSError):  # a read-only cache
                os.utime(file.parent)
            return file.read_text(encoding="utf-8")
    return None


def write_record(key: str, text: str) -> None:
    """Replace a record atomically, if any folder can take it."""
    for cache in locations.root, locations.create_stand_in:
        with contextlib.suppress(OSError):
            folder = locations.kind_folder(cache(), "records") / key
            folder.mkdir(parents=True, exist_ok=True)
            atomic.write_text(folder / _FILE, text)
            return
