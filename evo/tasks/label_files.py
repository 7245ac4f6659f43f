"""Reading label files: plain lines, numbered lines, tables, and JSON or YAML lists and maps."""

import ast
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from evo._util import limits
from evo._util.documents import error_context, read_document, read_text
from evo.errors import ConfigError, warn
from evo.tasks import label_tables

_DOCUMENT_SUFFIXES = ".json", ".yaml", ".yml"
_TABLE_SUFFIXES = ".csv", ".tsv"
_LABEL_KEYS = "names", "id2label", "labels", "classes"
_NUMBERED_LINE = re.compile(r"([0-9]{1,9})(?:\s*[:,;=]\s*|\.?\s+)(\S.*)")
_NUMBER_CELL = re.compile(r'^"?[0-9]{1,9}"? ?[,;\t|]', re.MULTILINE)
_MAX_CLASS_ID = limits.DOCUMENT_VALUES  # every gap below the highest number is filled


class AmbiguousLabels(tuple[str, ...]):
    """The likelier of two readings of a file. The model's number of classes settles which is right.

    Numbers that start the lines may be class numbers, or part of such labels as "3 wheeler". A
    table may count from 1, or leave class 0 out. A first row may be a heading, or a label.
    """

    other_reading: tuple[str, ...] = ()
    doubt = ""  # a warning for when the model does not settle it


def read_label_file(path: Path) -> tuple[str, ...]:
    """Return a file's labels in class order. A class that it skips is labelled by its number."""
    if path.suffix.lower() in _DOCUMENT_SUFFIXES:
        document = read_document(path)
    else:
        text = read_text(path)
        document = _parse_literal(text.strip())
        if document is None:
            with error_context(path):
                if labels := _from_table(text, path):
                    return labels
            return _from_lines([line.strip() for line in text.rstrip().splitlines()], path)
    with error_context(path):
        return _from_document(document)


def is_label(value: object) -> bool:
    """Return whether a parsed value can be a label."""
    # YAML reads the label 7 as a number, which is harmless, and `no` as False, which is not.
    return isinstance(value, str) or type(value) is int


def _parse_literal(text: str) -> object:
    """Return the list or dict that a text file holds as Python prints it, or else None."""
    if not text.startswith(("[", "{")):
        return None
    try:
        return ast.literal_eval(text)
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return None  # a label such as "[background]"


def _from_table(text: str, path: Path) -> tuple[str, ...]:
    """Return the labels in a table, or nothing if neither the name nor the text shows it is one."""
    is_named_so = path.suffix.lower() in _TABLE_SUFFIXES
    rows = label_tables.read_rows(text) if is_named_so or _NUMBER_CELL.search(text) else []
    if not (rows and (is_named_so or label_tables.is_numbered_pairs(rows))):
        return ()
    names, numbers, heading = label_tables.read_table(rows)
    if numbers is None:
        labels = AmbiguousLabels(names)
        labels.other_reading = (heading, *names) if heading else labels
        return labels
    by_number = _from_pairs(list(zip(numbers, names, strict=True)))
    if min(numbers) != 1 or max(numbers) != len(numbers):
        return by_number
    labels = AmbiguousLabels(by_number)
    labels.other_reading = by_number[1:]
    labels.doubt = (
        f"{path} numbers its classes from 1, so class 0 has no label. If the model counts them "
        "from 0, number them so."
    )
    return labels


def _from_lines(lines: Sequence[str], path: Path) -> tuple[str, ...]:
    """Return the labels on a text file's lines."""
    if not lines:
        warn(f"The label file {path} is empty.")
    if any(re.fullmatch(r"item\s*\{.*", line) for line in lines):
        raise ConfigError(
            f"{path} is a TensorFlow label map; give one class number and its label on each line."
        )
    if any(re.fullmatch(r"names:\s*(\[.*|\{.*|#.*)?", line) for line in lines):
        raise ConfigError(f"{path} looks like YAML; give its name the ending .yaml.")
    numbered = _split_numbers(lines)
    names = dict(numbered)
    # "0 kg" and "5 kg" are plain labels.
    if len(numbered) < 2 or len(set(names.values())) == 1 or max(names) > _MAX_CLASS_ID:
        return tuple(lines)
    if len(names) < len(numbered):
        if 0 in names:
            warn(f"{path} repeats a number, so its numbers are taken as part of the labels.")
        return tuple(lines)
    if 0 in names:
        labels = AmbiguousLabels(_fill_gaps(names))
        labels.other_reading = tuple(lines)
    else:
        labels = AmbiguousLabels(lines)
        labels.other_reading = _fill_gaps(names)
        labels.doubt = (
            f"Each line of {path} starts with a number, but none with 0, so the numbers are taken "
            "as part of the labels. If they are class numbers, add a line for class 0."
        )
    return labels


def _split_numbers(lines: Sequence[str]) -> list[tuple[int, str]]:
    """Return each line's number and label, or nothing unless all the lines are numbered.

    Blank lines, comments and a heading above the line for class 0 do not count.
    """
    lines = [line for line in lines if line.strip(",;") and not line.startswith("#")]
    matches = [_NUMBERED_LINE.fullmatch(line) for line in lines]
    if len(matches) > 1 and matches[0] is None and matches[1] and int(matches[1][1]) == 0:
        del matches[0]
    numbered = [(int(match[1]), _unquote(match[2])) for match in matches if match]
    return numbered if len(numbered) == len(matches) else []


def _unquote(label: str) -> str:
    """Remove the quotes that YAML puts around a label."""
    return label[1:-1] if re.fullmatch(r"""("[^"]+"|'[^']+')""", label) else label


def _from_document(document: object) -> tuple[str, ...]:
    """Return the labels in a list or a map, or in the entry of a larger document that has them."""
    if isinstance(document, dict):
        entries = (document.get(key) for key in _LABEL_KEYS)
        document = next((entry for entry in entries if isinstance(entry, dict | list)), document)
    if isinstance(document, list) and document:
        return _fill_gaps(dict(enumerate(document)))
    if isinstance(document, dict) and document:
        if all(map(_is_class_number, document)):
            return _from_pairs(list(document.items()))
        if all(type(number) is int and number >= 0 for number in document.values()):
            return _from_pairs([(number, name) for name, number in document.items()])
    raise ConfigError(
        "expected a list of labels or a map from class numbers to labels, alone or under the key "
        "'names' or 'id2label'."
    )


def _is_class_number(key: object) -> bool:
    return re.fullmatch(r"[0-9]{1,9}", str(key)) is not None


def _from_pairs(pairs: Sequence[tuple[int | str, object]]) -> tuple[str, ...]:
    """Return the labels in class order, from pairs of a class number and its label."""
    names: dict[int, object] = {}
    for key, name in pairs:
        number = int(key)
        if number in names:
            raise ConfigError(f"class {number} has two labels.")
        if number > _MAX_CLASS_ID:
            raise ConfigError(f"class {number:,} is above the limit of {_MAX_CLASS_ID:,}.")
        names[number] = name
    return _fill_gaps(names)


def _fill_gaps(names: Mapping[int, object]) -> tuple[str, ...]:
    """Return a label for each class up to the highest, with its number for one that has none."""
    for number, name in names.items():
        if not is_label(name):
            raise ConfigError(
                f"the label of class {number} is {name!r:.60}, not text; write it in quotes."
            )
    return tuple(str(names.get(number, number)) for number in range(max(names) + 1))
