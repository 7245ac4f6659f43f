"""Reading labels from a table, as a spreadsheet or pandas saves it."""

import csv
import io
import itertools
import re
from typing import NamedTuple

from evo.errors import ConfigError

_DELIMITERS = ",;\t|"
_NUMBER = re.compile(r"(\d{1,9})(\.0+)?")
# Headings without their spaces and punctuation, the likeliest first.
_LABEL_HEADINGS = (
    *("label", "labels", "labelname", "classname", "displayname", "name", "names"),
    *("class", "classes", "category"),
)
_NUMBER_HEADINGS = (
    *("classid", "labelid", "categoryid", "classindex", "id", "index", "idx", "number", "no"),
    *("class", "label", ""),
)


class Row(NamedTuple):
    """The cells of one row, and the line of the file on which it ends."""

    line: int
    cells: tuple[str, ...]


class LabelTable(NamedTuple):
    """A table's labels in the order of its rows, with their class numbers if it has any."""

    labels: list[str]
    numbers: list[int] | None = None
    heading: str | None = None  # of a lone column, where it could as well be the first label


def read_rows(text: str) -> list[Row]:
    """Return a table's rows, without comments and without the rows and columns that are empty."""
    delimiters = _DELIMITERS
    if stated := re.match(r'"?sep=(.)"?[\r\n]', text):  # as Excel takes it
        delimiters, text = stated[1], text[stated.end() - 1 :]
    rows = max((_split(text, delimiter) for delimiter in delimiters), key=_likelihood)
    filled = {index for row in rows for index, cell in enumerate(row.cells) if cell}
    return [
        Row(line, tuple(cell for index, cell in enumerate(cells) if index in filled))
        for line, cells in rows
    ]


def is_numbered_pairs(rows: list[Row]) -> bool:
    """Return whether every row below any heading is a number and a label of its own."""
    body = _numbered_body(rows)
    is_pairs = all(len(row.cells) == 2 and _NUMBER.fullmatch(row.cells[0]) for row in body)
    return is_pairs and len(rows) - len(body) < 2 and len({row.cells[1] for row in body}) > 1


def read_table(rows: list[Row]) -> LabelTable:
    """Find the labels and class numbers in a table, or raise ConfigError if it is ambiguous."""
    if len(rows) == 1:
        return LabelTable(list(rows[0].cells))
    heading, body = _split_heading(rows)
    names = [re.sub(r"[\W_]", "", cell).lower() for cell in heading]
    width = max(len(row.cells) for row in body)
    if width == 1:
        return LabelTable([row.cells[0] for row in body], heading=heading[0] if heading else None)
    numeric = [index for index, cell in enumerate(body[0].cells) if _NUMBER.fullmatch(cell)]
    number_column = _named_column(names, _NUMBER_HEADINGS, numeric)
    if number_column is None and numeric and (numeric[0] == 0 or not heading):
        number_column = numeric[0]
    others = [index for index in range(width) if index != number_column]
    label_column = others[0] if len(others) == 1 else _named_column(names, _LABEL_HEADINGS, others)
    widest = max(body, key=lambda row: len(row.cells))
    if label_column is None or (heading and width > len(heading)):
        raise ConfigError(
            f"line {widest.line} has {width} cells, {widest.cells!r:.80}, and no heading says "
            "which is the label. Head its column 'label', and quote labels that hold commas."
        )
    labels = [_cell(row, label_column, "label") for row in body]
    if number_column is None:
        return LabelTable(labels)
    numbers = [_class_number(row, number_column) for row in body]
    is_known = any(name and name in _LABEL_HEADINGS + _NUMBER_HEADINGS for name in names)
    if heading and not is_known and 0 not in numbers:
        raise ConfigError(
            f"{heading!r:.80} could be a heading, or class 0 without its number. Number it, or "
            "head the labels' column 'label'."
        )
    return LabelTable(labels, numbers)


def _split(text: str, delimiter: str) -> list[Row]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    rows = []
    try:
        for raw in reader:
            cells = [cell.strip() for cell in raw]
            while cells and not cells[-1]:
                cells.pop()
            if cells and not (re.match(r"#(?!$)", cells[0]) and not any(cells[1:])):
                rows.append(Row(reader.line_num, tuple(cells)))
    except csv.Error as error:
        raise ConfigError(f"line {reader.line_num} is not valid CSV: {error}.") from None
    return rows


def _likelihood(rows: list[Row]) -> tuple[int, int]:
    """Rank a delimiter by the rows in which it sets a number apart, then by those it splits."""
    split = [row.cells for row in rows if len(row.cells) > 1]
    return sum(any(map(_NUMBER.fullmatch, cells)) for cells in split), len(split)


def _numbered_body(rows: list[Row]) -> list[Row]:
    """Return the rows from the first that has a number beside another cell."""

    def is_above(row: Row) -> bool:
        return sum(map(bool, row.cells)) < 2 or not any(map(_NUMBER.fullmatch, row.cells))

    return list(itertools.dropwhile(is_above, rows))


def _split_heading(rows: list[Row]) -> tuple[tuple[str, ...], list[Row]]:
    """Return the heading, if there is one, and the rows below it. Titles above it are dropped."""
    body = _numbered_body(rows)
    above = rows[: len(rows) - len(body)] if body else rows[:1]
    for place, row in reversed(list(enumerate(above))):
        words = {re.sub(r"[\W_]", "", cell).lower() for cell in row.cells}
        if words & set(_LABEL_HEADINGS):
            return row.cells, rows[place + 1 :]
    if not body:
        return (), rows
    return (above[-1].cells if above and len(above[-1].cells) > 1 else ()), body


def _named_column(names: list[str], wanted: tuple[str, ...], among: list[int]) -> int | None:
    columns = {names[index]: index for index in reversed(among) if index < len(names)}
    return next((columns[name] for name in wanted if name in columns), None)


def _cell(row: Row, column: int, what: str) -> str:
    cell = row.cells[column] if column < len(row.cells) else ""
    if not cell:
        raise ConfigError(f"line {row.line}, {row.cells!r:.80}, has no {what}.")
    if "\n" in cell:
        raise ConfigError(f"a quote is left open at {cell!r:.40}, above line {row.line}.")
    return cell


def _class_number(row: Row, column: int) -> int:
    cell = _cell(row, column, "class number")
    if not (found := _NUMBER.fullmatch(cell)):
        raise ConfigError(f"line {row.line} has {cell!r:.40} in place of a class number.")
    return int(found[1])
