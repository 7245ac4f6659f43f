"""Class labels, as the user gives them or as a model's metadata holds them."""

import ast
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from evo._util import checks
from evo._util.options import as_given, to_give
from evo._util.text import counted, unknown
from evo.errors import ConfigError, EvoError, warn
from evo.tasks.label_files import AmbiguousLabels, is_label, read_label_file

Labels = Iterable[str] | str | os.PathLike[str]

_MAX_CLASS_ID = 2**31


def read_labels(labels: Labels | None) -> tuple[str, ...] | None:
    """Return the labels in a list or a file, in class order."""
    if labels is None or isinstance(labels, AmbiguousLabels):
        return labels
    if isinstance(labels, str | os.PathLike):
        return read_label_file(Path(labels))
    names = tuple(labels) if isinstance(labels, Iterable) else (labels,)
    if isinstance(labels, Mapping | set | bytes | int) or not all(map(is_label, names)):
        raise ConfigError("labels must be a list of strings in class order, or a text file")
    return tuple(map(str, names))


def fit_labels(labels: tuple[str, ...] | None, class_count: int | None) -> tuple[str, ...] | None:
    """Return the reading of a label file that has one label for each of a model's classes.

    Only some files, such as one whose lines all start with a number, have two readings.
    """
    if not isinstance(labels, AmbiguousLabels):
        return labels
    for reading in labels, labels.other_reading:
        if len(reading) == class_count:
            return tuple(reading)
    if class_count is None and labels.doubt:
        warn(labels.doubt)
    return tuple(labels)


def embedded_labels(metadata: Mapping[str, str]) -> tuple[str, ...] | None:
    """Return the labels in the `names` entry of Ultralytics exports and built-in models."""
    try:
        names = ast.literal_eval(metadata["names"])
        if isinstance(names, dict | list):
            return tuple(str(names[index]) for index in range(len(names)))
    except (KeyError, ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        pass  # absent, or some other tool's entry of that name
    return None


def check_label_count(
    labels: tuple[str, ...] | None, class_count: int, error: type[EvoError], hint: str = ""
) -> None:
    """Raise `error` if there are labels, but not one for each class."""
    if labels is not None and len(labels) != class_count:
        raise error(
            f"Found {counted(len(labels), 'label')} for the model's {class_count:,} classes; "
            f"give {to_give('labels')} one for each, in class order.{hint}"
        )


def label_of(class_id: int, labels: tuple[str, ...] | None) -> str:
    """Return a class's label, or its number as text if it has none."""
    return labels[class_id] if labels and class_id < len(labels) else str(class_id)


def find_class_ids(
    classes: Sequence[object], labels: tuple[str, ...] | None, class_count: int | None
) -> frozenset[int]:
    """Return the class numbers that `classes=` stands for.

    An integer is a class number. A string is a label, which several classes may share. A string
    of digits that is not a label is a class number, because flags can give only strings.
    """
    by_label: dict[str, list[int]] = {}
    for class_id, label in enumerate(labels or ()):
        by_label.setdefault(label, []).append(class_id)
    count = len(labels) if labels else class_count
    found: set[int] = set()
    for wanted in dict.fromkeys(item for item in classes if isinstance(item, str)):
        if wanted in by_label:
            found.update(by_label[wanted])
        elif wanted.isdecimal() and len(wanted) <= len(str(_MAX_CLASS_ID)):
            found.add(_check_class_id(int(wanted), count))
        elif labels is None:
            raise ConfigError(
                f"{as_given('classes')} names {wanted!r}, but the model has no labels; "
                f"give {to_give('labels')}."
            )
        else:
            raise ConfigError(unknown("class", wanted, labels))
    found.update(_check_class_id(item, count) for item in classes if not isinstance(item, str))
    return frozenset(found)


def _check_class_id(number: object, count: int | None) -> int:
    return checks.whole_number("a class number", number, 0, count - 1 if count else _MAX_CLASS_ID)
