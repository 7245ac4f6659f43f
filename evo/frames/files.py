"""Finding the images in folders and globs."""

import glob
import re
from pathlib import Path

from evo.errors import FrameError
from evo.frames.images import SUFFIXES


def natural_key(path: Path) -> list[list[int | str]]:
    """Sorts frame2 before frame10."""
    parts = (re.split(r"([0-9]+)", part.casefold()) for part in path.parts)
    return [[int(run) if n % 2 else run for n, run in enumerate(runs)] for runs in parts]


def images_in(folder: Path) -> list[Path]:
    """The images in a folder and its subfolders, in natural order, leaving out hidden ones."""
    found = [
        path
        for path in folder.rglob("*")
        if path.suffix.lower() in SUFFIXES
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
        and not path.is_dir()
    ]
    if not found:
        raise FrameError(f"The folder {folder} holds no JPEG, PNG, WebP, BMP or TIFF file.")
    return sorted(sorted(found), key=natural_key)


def expand(pattern: str) -> list[Path]:
    """The files that a path, a folder or a glob stands for."""
    path = Path(pattern)
    if path.is_dir():
        return images_in(path)
    if path.exists() or not re.search(r"[*?[]", pattern):
        return [path]
    matches = [Path(match) for match in sorted(glob.glob(pattern, recursive=True))]  # noqa: PTH207
    if files := [match for match in matches if not match.is_dir()]:
        return sorted(files, key=natural_key)
    raise FrameError(f"No file matches {pattern}.")
