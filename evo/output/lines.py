"""Output of one line for each record: a text table, or JSON Lines."""

import contextlib
import json
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TextIO

from evo._util import signals
from evo._util.atomic import check_writable, replacing
from evo._util.text import escape_unprintable, labelled, plain
from evo.output.records import Record
from evo.output.writer import Writer
from evo.tasks.task import Task


class TableWriter(Writer):
    """Prints a table row by row, with column widths fixed from the sources and devices."""

    def __init__(self, sources: Sequence[str], devices: Sequence[str], task: Task) -> None:
        self._task = task
        self._widths = max(map(len, ["source", *sources])), max(map(len, ["device", *devices]))
        self._file = sys.stdout
        self._print(("source", "device", "result"))

    def write(self, record: Record) -> None:
        self.write_fields(record.fields(self._task), record.task)

    def write_fields(self, row: Mapping[str, Any], task: Task | None = None) -> None:
        source = row["source"] if row["frame"] is None else f"{row['source']} #{row['frame']}"
        if row["error"] is not None:
            self._print((escape_unprintable(source), "-", "failed"))
            return
        if row["value"] is None:
            text = describe_outputs(row["outputs"])
        else:
            text = (task or self._task).describe(row["value"])
        device = labelled(row["device"], row["simulated"])
        self._print((escape_unprintable(source), device, escape_unprintable(text)))

    def _print(self, cells: tuple[str, str, str]) -> None:
        padded = map(str.ljust, cells, (*self._widths, 0))
        write_line(self._file, "  ".join(padded))


class JsonLinesWriter(Writer):
    """Writes each record as one line of JSON."""

    def __init__(self, file: TextIO, task: Task) -> None:
        self._file = file
        self._task = task

    def write(self, record: Record) -> None:
        self.write_fields(record.fields(self._task))

    def write_fields(self, row: Mapping[str, Any]) -> None:
        write_line(self._file, json.dumps(plain(row)))


def describe_outputs(outputs: Mapping[str, Any]) -> str:
    """Return the name and shape of each of a row's outputs."""
    return ", ".join(
        f"{name} {tuple(output['shape']) if output else ''}" for name, output in outputs.items()
    )


@contextlib.contextmanager
def open_lines_file(path: Path) -> Iterator[TextIO]:
    """Open a file for lines of output.

    A new file is written in place, so it can be followed as it grows. An existing one is replaced
    only when the run ends.
    """
    check_writable(path)
    with contextlib.ExitStack() as stack:
        if path.is_file() and path.stat().st_size:
            path = stack.enter_context(replacing(path, even_if_interrupted=True))
        yield stack.enter_context(path.open("w", encoding="utf-8"))


def write_line(file: TextIO, line: str) -> None:
    """Write a line whole or not at all, and unbuffered, so that nothing can block the exit."""
    if file.isatty():  # where a progress bar has to know of it
        print(line, file=file, flush=True)
        return
    data, written = f"{line}\n".encode(file.encoding, "backslashreplace"), 0
    with signals.deferred():
        try:
            while written < len(data):
                written += os.write(file.fileno(), data[written:])
        except BrokenPipeError:
            # The reader has had enough, as with `| head`. Exiting keeps the other outputs.
            raise SystemExit(signals.BROKEN_PIPE_STATUS) from None
        except OSError as error:
            with contextlib.suppress(OSError):  # a pipe cannot take it back
                if written:
                    os.ftruncate(file.fileno(), os.lseek(file.fileno(), -written, os.SEEK_CUR))
            error.filename = file.name
            raise
