"""Checks that no command writes over a file that it reads."""

import contextlib
import functools
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from evo.errors import ConfigError, FrameError
from evo.frames.files import list_files


def input_files(arguments: Iterable[str], flags: Mapping[str, Any]) -> Iterator[Path]:
    """Yield the files that a command's arguments and flags name, or match as folders and globs."""
    values = *flags.values(), *flags.get("profile", ())
    yield from (value for value in values if isinstance(value, Path))
    for pattern in filter(None, (*arguments, flags.get("calibration"))):
        with contextlib.suppress(FrameError):  # which is reported when it comes to be read
            yield from list_files(pattern)[0]


def check_no_overwrite(outputs: Mapping[str, Path | None], inputs: Iterable[Path]) -> None:
    """Raise ConfigError if an output, keyed by its flag, is an input or another output."""
    given = {flag: path for flag, path in outputs.items() if path}
    if not given:
        return
    taken = set(real_paths(inputs))
    for flag, path in given.items():
        real_path = os.path.realpath(path)
        if real_path in taken:
            raise ConfigError(f"{flag} {path} would overwrite an input or another output.")
        taken.add(real_path)


def check_plot_path(path: Path, inputs: Iterable[Path]) -> None:
    """Raise ConfigError if a chart cannot be written to `path`, or would overwrite an input."""
    from evo.analysis.plot import check_chart

    check_chart(path)
    check_no_overwrite({"--plot": path}, inputs)


def real_paths(files: Iterable[Path]) -> Iterator[str]:
    """Yield each file's absolute path without symbolic links, resolving each folder only once."""
    resolve_folder = functools.cache(os.path.realpath)
    for file in files:
        if os.path.islink(file):  # noqa: PTH114  (Path's raises on some names)
            yield os.path.realpath(file)
        else:
            folder, name = os.path.split(file)
            yield os.path.join(resolve_folder(folder), name)  # noqa: PTH118  (Path is slower)
