"""Expansion of folders and globs into lists of image or video files."""

import functools
import glob
import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path

from evo._util.text import redacted
from evo.errors import EvoWarning, FrameError
from evo.frames.images import SUFFIXES
from evo.frames.left_out import LeftOut
from evo.frames.photo_formats import (
    HEIF_SUFFIXES,
    RAW_PHOTO_ADVICE,
    RAW_PHOTO_SUFFIXES,
    can_read_heif,
    heif_advice,
)

VIDEO_SUFFIXES = {
    *(".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".ts", ".mts", ".mpg", ".mpeg", ".flv"),
    *(".wmv", ".3gp", ".gif", ".h264", ".h265", ".264", ".265", ".hevc", ".mjpeg", ".y4m"),
    *(".nv12", ".i420", ".yuv"),
}
_DIGITS = re.compile(r"([0-9]+)")
_WILDCARD = re.compile(r"[*?[]")
_HIDDEN_ADVICE = "Hidden names are read only if they are spelt out."
_glob = functools.partial(glob.iglob, recursive=True)


def expand(pattern: str) -> list[Path]:
    """List the files that a path, a folder or a glob stands for, in natural order.

    A folder gives its images or, if it has none, its videos. One warning sums up all the rest.
    """
    found, left_out = list_files(pattern)
    if left_out:
        message = f"Left out of {redacted(pattern)}: {left_out.summary()}"
        warnings.warn(message, EvoWarning, stacklevel=1)
    return found


def list_files(pattern: str) -> tuple[list[Path], LeftOut]:
    """Return what `expand` does, and what it leaves out, without a warning."""
    path, left_out = Path(pattern), LeftOut()
    if path.is_dir():
        found = _list_folder(pattern, left_out)
        problem = f"The folder {path} holds no image or video file that Evo reads."
    elif path.exists() or not _WILDCARD.search(pattern):
        return [path], left_out
    else:
        found = _list_matches(pattern, left_out)
        problem = f"No file matches {redacted(pattern)}."
    if not found:
        raise FrameError(f"{problem} Left out: {left_out.summary()}" if left_out else problem)
    return sorted(map(Path, sorted(found)), key=_natural_key), left_out


def _list_folder(folder: str, left_out: LeftOut) -> list[str]:
    """List the images in a folder and its subfolders, or else the videos."""
    image_suffixes = {*SUFFIXES, ".avif", *(HEIF_SUFFIXES if can_read_heif() else ())}
    images, videos = [], []
    for path in _walk(folder, left_out):
        suffix = os.path.splitext(path)[1].lower()  # noqa: PTH122  (Path is slower)
        if suffix in image_suffixes:
            images.append(path)
        elif suffix in VIDEO_SUFFIXES:
            videos.append(path)
        elif suffix in HEIF_SUFFIXES:
            left_out.add(path, "HEIC photo", heif_advice())
        elif suffix in RAW_PHOTO_SUFFIXES:
            left_out.add(path, "raw photo", RAW_PHOTO_ADVICE)
        else:
            left_out.add(path, f"{suffix or 'suffixless'} file")
    if not images:
        return videos
    for path in videos:
        left_out.add(path, "video", "A folder with images gives only those; name videos directly.")
    return images


def _walk(folder: str, left_out: LeftOut) -> Iterator[str]:
    """Yield the visible files in a folder and its subfolders."""
    pending = [folder]
    while pending:
        for entry in _read_folder(pending.pop(), left_out):
            try:
                is_folder, is_file = entry.is_dir(), entry.is_file()
            except OSError:  # a link that loops, or leads somewhere forbidden
                is_folder = is_file = False
            if entry.name.startswith("."):
                kind = "hidden folder" if is_folder else "hidden file"
                left_out.add(entry.path, kind, _HIDDEN_ADVICE)
            elif is_folder and entry.is_symlink():  # it may lead back to a parent
                left_out.add(entry.path, "linked folder", "Name a linked folder to read it.")
            elif is_folder:
                pending.append(entry.path)
            elif is_file or not os.path.exists(entry.path):  # noqa: PTH110  (Path's may raise)
                yield entry.path  # a broken link gives its error when it is read
            else:
                left_out.add(entry.path, "special file")  # reading a pipe could block for ever


def _read_folder(folder: str, left_out: LeftOut) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return list(entries)
    except OSError as error:
        left_out.add(folder, "unreadable folder", f"Cannot read {folder}: {error.strerror}.")
        return []


def _list_matches(pattern: str, left_out: LeftOut) -> list[str]:
    """List the files that match a glob, and count what it only just misses."""
    matches = set(_glob(pattern))
    folders = set(filter(os.path.isdir, matches))
    found = matches - folders
    if folders:
        parents = {Path(parent) for parent in set(map(os.path.dirname, found))}
        searched = parents.union(*(parent.parents for parent in parents))
        for folder in folders:
            if Path(folder) not in searched:
                left_out.add(folder, "folder", "A glob gives only files; ** searches subfolders.")
    with_hidden = set(_glob(pattern, include_hidden=True))
    for path in with_hidden - matches:
        left_out.add(path, "hidden file", _HIDDEN_ADVICE)
    stem, dot, suffix = pattern.rpartition(".")
    if dot and suffix.isalnum():
        any_case = "".join(f"[{letter.lower()}{letter.upper()}]" for letter in suffix)
        for path in set(_glob(f"{stem}.{any_case}")) - matches:
            left_out.add(path, "differently cased file", "A glob's suffix is case-sensitive.")
    _count_unreadable_folders(pattern, left_out)
    return list(found)


def _count_unreadable_folders(pattern: str, left_out: LeftOut) -> None:
    """Count the folders on a glob's way that cannot be read, which `glob` skips in silence."""
    path = Path(pattern)
    levels = [*path.parents, path] if path.name == "**" else path.parents
    folders = {str(Path(folder)) for level in levels for folder in _glob(f"{level}{os.sep}")}
    # Folders above the first wildcard are passed through and never listed.
    fixed = [str(level) for level in path.parents if not _WILDCARD.search(str(level))]
    for folder in folders.difference(fixed[1:]):
        if not os.access(folder, os.R_OK | os.X_OK):
            _read_folder(folder, left_out)


def _natural_key(path: Path) -> tuple[tuple[int | str, ...], ...]:
    """Return a sort key that ignores case and puts frame2 before frame10."""
    return tuple(map(_split_numbers, path.parts))


@functools.lru_cache(maxsize=64)  # a folder's name recurs for each of its files
def _split_numbers(name: str) -> tuple[int | str, ...]:
    runs = _DIGITS.split(name.casefold())
    runs[1::2] = map(int, runs[1::2])
    return tuple(runs)
