"""Wording that messages and reports have in common."""

import dataclasses
import difflib
import math
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

_SECRET_KEYS = r"pass\w*|pas|pwd|token|secret|key|auth|sig\w*"


def closest(word: str, options: Collection[str]) -> str | None:
    """The option that `word` is most likely a misspelling of, whatever its case."""
    folded = {option.lower(): option for option in options}
    matches = difflib.get_close_matches(word[:100].lower(), folded, n=1)
    return folded[matches[0]] if matches else None


def listing(words: Iterable[object], conjunction: str = "or") -> str:
    """'a', 'a or b', 'a, b or c'."""
    *others, last = [str(word) for word in words] or ["nothing"]
    return f"{', '.join(others)} {conjunction} {last}" if others else last


def unknown(kind: str, word: object, options: Collection[str]) -> str:
    """Say that `word` is not among `options`, and what to use instead."""
    if match := closest(str(word), options):
        return f"unknown {kind} {word!r}; did you mean {match!r}?"
    shown = [*map(repr, options)]
    if len(shown) > 20:
        shown[10:] = [f"one of {len(shown) - 10} more"]
    return f"unknown {kind} {word!r}; use {listing(shown)}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def duration(seconds: float) -> str:
    """To three figures, in a unit that suits it."""
    size, unit = (1, "s") if seconds >= 1 else (1e-3, "ms") if seconds >= 1e-3 else (1e-6, "us")
    return (
        f"{seconds / size:,.0f} {unit}" if seconds / size >= 100 else f"{seconds / size:.3g} {unit}"
    )


def dimensions(shape: Sequence[int] | None) -> str:
    return "?" if shape is None else "x".join(map(str, shape)) or "scalar"


def labelled(device: str | None, simulated: bool) -> str:
    return f"{device} (simulated)" if simulated else str(device)


def with_simulation(simulated: bool) -> str:
    """What must follow a measured speed, lest it be taken for the hardware's."""
    return ", with devices simulated on this host" * simulated


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Left-aligned columns of plain text."""
    cells = [[str(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def plain(value: Any) -> Any:
    """Dataclasses as dicts, ready for JSON. That has no infinity or NaN, which become None."""
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {name: plain(each) for name, each in value.items()}
    if isinstance(value, tuple | list):
        return [plain(each) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def redacted(text: str) -> str:
    """Hide the passwords in any URLs. People rarely escape them, so err towards hiding more."""
    if re.search(r"\w\w:/", text):
        text = re.sub(rf"(?i)((?:{_SECRET_KEYS})=)[^&\s]+", r"\1***", text)
    if "://" in text:
        return re.sub(r"(://[^:/]*:).*@", r"\1***@", text)
    # The scheme may have been forgotten, or lost a slash on its way through Path.
    return re.sub(r"((?:^|[\s/'])[^\s:/]+:)(?![/\\])\S+@", r"\1***@", text)
