"""No command writes over a file that it reads."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from evo.errors import ConfigError, FrameError
from evo.frames.files import expand


def files_read(words: Iterable[str], flags: Mapping[str, Any]) -> Iterator[Path]:
    """Those that a command's arguments and flags name, or match as folders and globs."""
    given = *flags.values(), *flags.get("profiles", ())
    yield from (each for each in given if isinstance(each, Path))
    for word in filter(None, (*words, flags.get("calibration"))):
        with contextlib.suppress(FrameError):  # which is reported when it comes to be read
            yield from expand(word)


def spare(outputs: Mapping[str, Path | None], files: Iterable[Path]) -> None:
    """`outputs` are by flag."""
    taken = set(map(Path.resolve, files))
    for flag, path in outputs.items():
        if path:
            if path.resolve() in taken:
                raise ConfigError(f"{flag} {path} would overwrite an input or another output.")
            taken.add(path.resolve())


def check_plot(path: Path, files: Iterable[Path]) -> None:
    """Before the work that it is to show."""
    from evo.analysis.plot import check_chart

    check_chart(path)
    spare({"--plot": path}, files)
