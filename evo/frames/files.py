"""Finding the images in folders and globs."""

import glob
import re
from pathlib import Path

from evo._util.text import redacted
from evo.errors import FrameError
from evo.frames.images import SUFFIXES

VIDEO_SUFFIXES = {
    *(".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".ts", ".mts", ".mpg", ".mpeg", ".flv"),
    *(".wmv", ".3gp", ".gif", ".h264", ".h265", ".264", ".265", ".hevc", ".mjpeg", ".y4m"),
    *(".nv12", ".i420", ".yuv"),
}


def natural_key(path: Path) -> list[list[int | str]]:
    """Sorts frame2 before frame10."""
    parts = (re.split(r"([0-9]+)", part.casefold()) for part in path.parts)
    return [[int(run) if n % 2 else run for n, run in enumerate(runs)] for runs in parts]


def _inside(folder: Path, suffixes: set[str]) -> list[Path]:
    """Such files in a folder and its subfolders, in natural order, leaving out hidden ones."""
    found = [
        path
        for path in folder.rglob("*")
        if path.suffix.lower() in suffixes
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
        and not path.is_dir()
    ]
    return sorted(sorted(found), key=natural_key)


def expand(pattern: str) -> list[Path]:
    """The files that a path, a folder or a glob stands for."""
    path = Path(pattern)
    if path.is_dir():
        if found := _inside(path, SUFFIXES) or _inside(path, VIDEO_SUFFIXES):
            return found
        raise FrameError(f"The folder {path} holds no JPEG, PNG, WebP, BMP, TIFF or video file.")
    if path.exists() or not re.search(r"[*?[]", pattern):
        return [path]
    matches = [Path(match) for match in sorted(glob.glob(pattern, recursive=True))]  # noqa: PTH207
    if files := [match for match in matches if not match.is_dir()]:
        return sorted(files, key=natural_key)
    raise FrameError(f"No file matches {redacted(pattern)}.")
