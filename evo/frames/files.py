"""Expansion of folders and globs into lists of image or video files."""

import functools
import glob
import os
import re
import warnings
from pathlib import Path

from evo._util.text import redacted
from evo.errors import FrameError
from evo.frames.images import SUFFIXES

VIDEO_SUFFIXES = {
    *(".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".ts", ".mts", ".mpg", ".mpeg", ".flv"),
    *(".wmv", ".3gp", ".gif", ".h264", ".h265", ".264", ".265", ".hevc", ".mjpeg", ".y4m"),
    *(".nv12", ".i420", ".yuv"),
}
_DIGITS = re.compile(r"([0-9]+)")


def expand(pattern: str) -> list[Path]:
    """List the files that a path, a folder or a glob stands for, in natural order.

    A folder gives its images or, if it has none, its videos.
    """
    path = Path(pattern)
    if path.is_dir():
        found = _find_files(path, SUFFIXES) or _find_files(path, VIDEO_SUFFIXES)
        if not found:
            raise FrameError(
                f"The folder {path} holds no JPEG, PNG, WebP, BMP, TIFF or video file."
            )
        return found
    if path.exists() or not re.search(r"[*?[]", pattern):
        return [path]
    matches = map(Path, sorted(glob.glob(pattern, recursive=True)))  # noqa: PTH207
    found = [match for match in matches if not match.is_dir()]
    if not found:
        raise FrameError(f"No file matches {redacted(pattern)}.")
    return sorted(found, key=_natural_key)


def _find_files(folder: Path, suffixes: set[str]) -> list[Path]:
    """List the files with these suffixes in a folder and its subfolders, except hidden ones."""
    endings = tuple(suffixes)
    found = []
    for parent, subfolders, names in os.walk(folder, onerror=_warn_unreadable):
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        parent_path = Path(parent)
        for name in sorted(names):
            if name.lower().endswith(endings) and not name.startswith("."):
                found.append(parent_path / name)
    return sorted(found, key=_natural_key)


def _warn_unreadable(error: OSError) -> None:
    warnings.warn(f"Skipping the folder {error.filename}: {error.strerror}.", stacklevel=1)


def _natural_key(path: Path) -> tuple[tuple[int | str, ...], ...]:
    """Return a sort key that ignores case and puts frame2 before frame10."""
    return tuple(map(_split_numbers, path.parts))


@functools.lru_cache(maxsize=64)  # a folder's name recurs for each of its files
def _split_numbers(name: str) -> tuple[int | str, ...]:
    runs = _DIGITS.split(name.casefold())
    runs[1::2] = map(int, runs[1::2])
    return tuple(runs)
