"""Wording that messages and reports have in common."""

import difflib
from collections.abc import Collection, Iterable, Sequence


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
    return f"unknown {kind} {word!r}; use {listing(map(repr, options))}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Left-aligned columns of plain text."""
    cells = [[str(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
