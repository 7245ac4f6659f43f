"""Class names: from the user, or from the model's metadata."""

import ast
import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from evo._util.documents import read_text
from evo.errors import ConfigError

Labels = Iterable[str] | str | os.PathLike[str]


def read_labels(labels: Labels | None) -> tuple[str, ...] | None:
    """Labels from a list, or from a text file with one a line."""
    if labels is None:
        return None
    if isinstance(labels, str | os.PathLike):
        return tuple(line.strip() for line in read_text(Path(labels)).rstrip().splitlines())
    names = tuple(labels) if isinstance(labels, Iterable) else (labels,)
    if isinstance(labels, Mapping | set) or not all(isinstance(name, str) for name in names):
        raise ConfigError("labels must be a list of strings in class order, or a text file")
    return names


def embedded_labels(metadata: Mapping[str, str]) -> tuple[str, ...] | None:
    """The `names` entry that Ultralytics exports and the built-in models carry."""
    try:
        names = ast.literal_eval(metadata["names"])
        if isinstance(names, dict | list):
            return tuple(str(names[index]) for index in range(len(names)))
    except (KeyError, ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        pass  # absent, or some other tool's entry of that name
    return None


def count_mismatch(labels: tuple[str, ...] | None, classes: int) -> str | None:
    if labels is None or len(labels) == classes:
        return None
    return (
        f"There are {len(labels):,} labels for the model's {classes:,} classes; "
        "give labels= one for each, in class order."
    )


def label_of(class_id: int, labels: tuple[str, ...] | None) -> str:
    return labels[class_id] if labels else str(class_id)
