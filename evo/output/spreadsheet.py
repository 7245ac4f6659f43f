"""Output of records as CSV, with one row for each object."""

import contextlib
import csv
import hashlib
import io
import json
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TextIO

from evo._util.atomic import replacing
from evo._util.text import plain
from evo.errors import warn
from evo.output.lines import describe_outputs, open_lines_file, write_line
from evo.output.records import Record
from evo.output.writer import Writer
from evo.tasks.pixel_map import PixelMap
from evo.tasks.task import Postprocess, Task, as_task, to_builtins

Cells = dict[str, Any]

_LEADING_COLUMNS = "source", "frame", "time", "object"
_TRAILING_COLUMNS = "other", "dropped", "device", "simulated", "error"
_FIXED_COLUMNS = _LEADING_COLUMNS + _TRAILING_COLUMNS
_BOX_COLUMNS = "x1", "y1", "x2", "y2"
_POINT_NAMES = {"keypoints": "keypoint", "corners": "corner"}
_POINT_COLUMNS = "x", "y", "confidence"
_DETECTION_COLUMNS = *_BOX_COLUMNS, "score", "class_id", "label"

# Excel has room for 16,384 columns, and spills a cell of about 2**15 characters into the next row.
_MAX_VECTOR_COLUMNS = 16_000
_MAX_CELL_LENGTH = 32_000
BYTE_ORDER_MARK = "\ufeff"  # without which Excel does not read UTF-8

# Where a formula could start. In many countries, spreadsheets split a line at semicolons.
_FORMULA_START = re.compile(
    r"""(?: ^ | (?<=[;\t\r\n]) ) (?= [ "]* [=+\-@\uff1d\uff0b\uff0d\uff20] ) | ^ (?= \s )""",
    re.VERBOSE,
)


class CsvWriter(Writer):
    """Writes a row for each object, and one for each frame that has none.

    The first object's fields name the columns, so the frames before it wait in `backlog`. A value
    too long for a spreadsheet's cell goes in a file in `long_values`, and the cell names that file.
    """

    def __init__(
        self,
        file: TextIO,
        backlog: TextIO,
        long_values: Path,
        postprocess: Postprocess | None,
        marks_skipped: bool = False,
    ) -> None:
        self._file = file
        self._backlog = backlog
        self._long_values = long_values
        self._task = as_task(postprocess)
        self._has_task = postprocess is not None
        self._trailing_columns = _TRAILING_COLUMNS + (("skipped",) if marks_skipped else ())
        self._object_columns: dict[str, None] | None = None  # as an ordered set

    def write(self, record: Record) -> None:
        self.write_fields(record.fields(self._task), record.task)

    def write_fields(self, row: Mapping[str, Any], task: Task | None = None) -> None:
        frame = {name: row[name] for name in (*_FIXED_COLUMNS, "skipped") if name in row}
        objects = self._objects_of(row, task or self._task)
        if self._object_columns is None:
            if not objects:
                self._backlog.write(json.dumps(frame) + "\n")
                return
            self._write_header(name for cells in objects for name in cells)
        self._write_frame(frame, objects)

    def finish(self) -> None:
        """Write the header and the waiting frames, if no object was ever found."""
        if self._object_columns is None:
            self._write_header(_DETECTION_COLUMNS)

    def _objects_of(self, row: Mapping[str, Any], task: Task) -> list[Cells]:
        if row["error"] is not None:
            return []
        if not self._has_task and (task is self._task or row["value"] is None):
            return [{"outputs": describe_outputs(row["outputs"])}]
        value = plain(to_builtins(row["value"]))
        if value is None:
            return []
        if isinstance(task, PixelMap) and isinstance(value, dict) and "png" in value:
            value = _summarise_map(value)
        if value and _is_numbers(value):
            if len(value) > _MAX_VECTOR_COLUMNS:
                return [{"value": value}]
            return [{f"value_{index}": number for index, number in enumerate(value)}]
        is_records = isinstance(value, list) and not any(isinstance(item, list) for item in value)
        return [_to_cells(record) for record in (value if is_records else [value])]

    def _write_header(self, object_columns: Iterable[str]) -> None:
        """Fix the columns, and write the frames that were waiting for them."""
        self._object_columns = dict.fromkeys(object_columns)
        header = format_rows([[*_LEADING_COLUMNS, *self._object_columns, *self._trailing_columns]])
        write_line(self._file, BYTE_ORDER_MARK + header)
        self._backlog.seek(0)
        for line in self._backlog:
            self._write_frame(json.loads(line), [])

    def _write_frame(self, frame: Cells, objects: list[Cells]) -> None:
        """Write all of a frame's rows at once, so that an interrupt keeps all or none."""
        known = self._object_columns or {}
        rows = []
        for index, cells in enumerate(objects):
            other = {name: cell for name, cell in cells.items() if name not in known}
            rows.append(frame | cells | {"object": index, "other": other or None})
        columns = *_LEADING_COLUMNS, *known, *self._trailing_columns
        table = ([self._fitted(row.get(name)) for name in columns] for row in rows or [frame])
        write_line(self._file, format_rows(table))

    def _fitted(self, cell: Any) -> Any:
        """Return a value that fits a cell as it is. Store any other, and return its file's path."""
        if isinstance(cell, int | float | None):
            return cell
        text = _format_cell(cell)
        if len(text.encode("utf-16-le", "replace")) <= 2 * _MAX_CELL_LENGTH:  # as Excel counts
            return cell
        is_json = isinstance(cell, list | dict)
        data = (text if is_json else str(cell)).encode(errors="backslashreplace")
        # Named by content, so that an earlier CSV stays whole until this one replaces it.
        name = hashlib.sha256(data).hexdigest()[:20] + (".json" if is_json else ".txt")
        self._long_values.mkdir(exist_ok=True)
        with replacing(self._long_values / name) as partial:
            partial.write_bytes(data)
        return f"{self._long_values.name}/{name}"


@contextlib.contextmanager
def open_csv_file(
    path: Path, postprocess: Postprocess | None, marks_skipped: bool = False
) -> Iterator[CsvWriter]:
    """Yield a writer of the file, and finish the file however the run ends."""
    if postprocess is None:
        warn("With no task, CSV holds only the outputs' shapes; --tensors saves their elements.")
    with open_lines_file(path) as file, tempfile.TemporaryFile("w+", encoding="utf-8") as backlog:
        writer = CsvWriter(file, backlog, path.with_suffix(".values"), postprocess, marks_skipped)
        try:
            yield writer
        finally:
            writer.finish()


def _summarise_map(record: Cells) -> list[Cells]:
    """Return a pixel map's summary, once for each of its classes. No cell could hold its pixels."""
    summary = {name: field for name, field in record.items() if field is not None}
    del summary["png"]
    return [summary | share for share in summary.pop("classes", [{}])]


def _to_cells(record: Any) -> Cells:
    """Return a record's fields by column, with a column for each number of a box or a point."""
    if not isinstance(record, dict):
        return {"value": record}
    cells: Cells = {}
    for name, field in record.items():
        if name == "box" and _is_numbers(field) and len(field) == len(_BOX_COLUMNS):
            parts = dict(zip(_BOX_COLUMNS, field, strict=True))
        elif name in _POINT_NAMES and _is_points(field):
            parts = {
                f"{_POINT_NAMES[name]}_{index}_{column}": number
                for index, point in enumerate(field)
                for column, number in zip(_POINT_COLUMNS, point, strict=False)
            }
        else:
            parts = {name: field}
        for column, cell in parts.items():
            while column in cells or column in _FIXED_COLUMNS:
                column = f"value_{column}"
            cells[column] = cell
    return cells


def _is_numbers(value: Any) -> bool:
    """Return whether this is a list of numbers, where None stands for NaN."""
    return isinstance(value, list) and all(isinstance(item, int | float | None) for item in value)


def _is_points(value: Any) -> bool:
    return isinstance(value, list) and all(_is_numbers(row) and len(row) in (2, 3) for row in value)


def format_rows(rows: Iterable[Iterable[Any]]) -> str:
    """Return rows as CSV, less the last line feed, which `write_line` adds."""
    text = io.StringIO()
    csv.writer(text).writerows(map(_format_cell, row) for row in rows)
    return text.getvalue().removesuffix("\n")


def _format_cell(cell: Any) -> Any:
    """Return numbers as they are, and all else as text that no spreadsheet takes for a formula."""
    if isinstance(cell, bool):
        return "true" if cell else "false"
    if isinstance(cell, int | float | None):
        return cell
    if isinstance(cell, list | dict):
        text = json.dumps(cell, ensure_ascii=False, separators=(",", ":"), default=str)
        return text.replace(";", r"\u003b")  # which JSON reads as the same character
    return _FORMULA_START.sub("'", str(cell).replace("\0", r"\x00"))
