"""Where `evo run` puts its records."""

import contextlib
import functools
import itertools
import json
import os
import re
import sys
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, TextIO

import numpy as np

from evo._util.atomic import check_writable, replacing
from evo._util.text import labelled, plain
from evo.cli import interrupts
from evo.cli.console import printable
from evo.errors import ConfigError
from evo.output.records import Record


class Writer(Protocol):
    def write(self, record: Record) -> None: ...


class Table:
    """Prints each row as it comes, so the columns' widths are fixed beforehand."""

    def __init__(self, sources: Sequence[str], devices: Sequence[str]) -> None:
        self._widths = max(map(len, ["source", *sources])), max(map(len, ["device", *devices]))
        self._file = sys.stdout
        self._print(("source", "device", "result"))

    def write(self, record: Record) -> None:
        self.write_fields(record.fields())

    def write_fields(self, row: Mapping[str, Any]) -> None:
        place = row["source"] + f" #{row['frame']}" * (row["frame"] is not None)
        if row["error"] is not None:
            self._print((printable(place), "-", "failed"))
            return
        if isinstance(row["value"], list):
            found = [caption(each["label"], each["score"]) for each in row["value"]]
        else:
            found = [f"{n} {tuple(x['shape']) if x else ''}" for n, x in row["outputs"].items()]
        device = labelled(row["device"], row["simulated"])
        self._print((printable(place), device, printable(", ".join(found) or "nothing")))

    def _print(self, cells: tuple[str, str, str]) -> None:
        padded = map(str.ljust, cells, (*self._widths, 0))
        _write_line(self._file, "  ".join(padded))


class JsonLines:
    def __init__(self, file: TextIO) -> None:
        self._file = file

    def write(self, record: Record) -> None:
        self.write_fields(record.fields())

    def write_fields(self, row: Mapping[str, Any]) -> None:
        _write_line(self._file, json.dumps(plain(row)))


class Names:
    """Names for output files: like their sources', inside one folder, and never the same twice."""

    def __init__(self, folder: Path, inputs: Iterable[Path] = ()) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder
        self._taken = {str(path.resolve()).casefold() for path in inputs}

    def new(self, source: str, suffix: str) -> Path:
        # Of a URL, the host and path alone: the rest is for credentials.
        url = re.fullmatch(r"\w+://(?:.*@)?([^?]*).*", source)
        stem = re.sub(r"[^\w.-]+", "_", url[1] if url else Path(source).stem)[:60].lstrip(".")
        for copy in itertools.count(1):
            path = self._folder / f"{stem or 'input'}{f'-{copy}' * (copy > 1)}{suffix}"
            if (key := str(path.resolve()).casefold()) not in self._taken:
                break
        self._taken.add(key)
        return path


class Tensors:
    def __init__(self, folder: Path) -> None:
        self._names = Names(folder)
        self._video_folder = functools.cache(lambda source: self._names.new(source, ""))

    def write(self, record: Record) -> None:
        if record.result is None:
            return
        if record.index is None:
            target = self._names.new(record.source, ".npz")
        else:
            target = self._video_folder(record.source) / f"{record.index:06}.npz"
            target.parent.mkdir(exist_ok=True)
        # np.savez takes names as keywords, and so fails on an output called "file".
        with (
            replacing(target) as path,
            zipfile.ZipFile(path, "w") as archive,
        ):
            for name, output in record.result.outputs.items():
                if not isinstance(output, np.ndarray):
                    raise ConfigError(f"--tensors cannot save {name!r}, which is not one tensor.")
                with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                    np.save(entry, output)


def caption(label: str, score: float) -> str:
    return f"{label.partition(',')[0]} {score:.0%}"


@contextlib.contextmanager
def lines_file(path: Path) -> Iterator[TextIO]:
    """A new file can be followed as it grows. An old one stays until this run has ended."""
    check_writable(path)
    with contextlib.ExitStack() as stack:
        if path.is_file() and path.stat().st_size:
            path = stack.enter_context(replacing(path, even_if_interrupted=True))
        yield stack.enter_context(path.open("w", encoding="utf-8"))


def _write_line(file: TextIO, line: str) -> None:
    """Whole or not at all, and unbuffered, so that nothing is left to block the exit."""
    if file.isatty():  # where a progress bar has to know of it
        print(line, file=file, flush=True)
        return
    data, done = f"{line}\n".encode(file.encoding, "backslashreplace"), 0
    with interrupts.deferred():
        try:
            while done < len(data):
                done += os.write(file.fileno(), data[done:])
        except OSError as error:
            with contextlib.suppress(OSError):  # a pipe cannot take it back
                if done:
                    os.ftruncate(file.fileno(), os.lseek(file.fileno(), -done, os.SEEK_CUR))
            error.filename = file.name
            raise
