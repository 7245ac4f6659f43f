"""Output of cameras' events, as JSON Lines or CSV."""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from evo._util.atomic import check_writable
from evo.cameras.event_json import event_fields, event_json
from evo.cameras.tracking.events import Event
from evo.errors import ConfigError
from evo.output.lines import open_lines_file, write_line
from evo.output.spreadsheet import BYTE_ORDER_MARK, format_rows

_COLUMNS = Event._fields[: Event._fields.index("seq")]  # fixed, since files are appended to


@contextlib.contextmanager
def open_events_file(path: Path, append: bool) -> Iterator[Callable[[Event], None]]:
    """Yield a function that writes an event at once: as CSV if the path ends in .csv, or JSON."""
    if path.suffix.lower() == ".parquet":
        raise ConfigError(f"--events writes each event at once, so name a .jsonl or .csv: {path}")
    check_writable(path)
    is_csv = path.suffix.lower() == ".csv"
    with path.open("a", encoding="utf-8") if append else open_lines_file(path) as file:
        if is_csv and not os.fstat(file.fileno()).st_size:
            write_line(file, BYTE_ORDER_MARK + format_rows([_COLUMNS]))

        def write(event: Event) -> None:
            row = list(event_fields(event).values())[: len(_COLUMNS)]
            write_line(file, format_rows([row]) if is_csv else event_json(event))

        yield write
