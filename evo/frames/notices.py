"""Warnings about image and video files, limited so that a large folder does not flood the log."""

import functools
import os
import warnings
from pathlib import Path

from evo.errors import EvoWarning

_NAMED_PER_FOLDER = 3


def warn_about_file(name: str, problem: str, advice: str) -> None:
    """Warn that a file has a problem, such as "several pictures". Only a folder's first are named.

    The rest share one text, which Python shows once.
    """
    path = Path(name)
    # Encoded bytes and streams have no folder, and are counted by themselves.
    folder = str(path.absolute().parent) if os.path.isfile(path) else name  # noqa: PTH113
    named = _named_files(folder, problem)
    if len(named) < _NAMED_PER_FOLDER:
        named.add(name)
    if name in named:
        message = f"{name} has {problem}. {advice}"
    else:
        message = f"More files in {folder} have {problem}, and are not named one by one."
    warnings.warn(message, EvoWarning, stacklevel=1)


@functools.lru_cache(maxsize=256)
def _named_files(folder: str, problem: str) -> set[str]:
    """Return the set, shared between calls, of a folder's files that have been named."""
    return set()
