"""Text formatting shared by error messages and reports."""

import dataclasses
import difflib
import math
import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

_SECRET_PARAMETER = re.compile(
    r"(?i)((?:pass\w*|pas|pwd|token|secret|key|auth|sig\w*)="
    r"|streamid=(?=[^&\s]*(?::[^&\s]*:|[,:]s=)))"  # SRT's stream id may hold a password
    r"[^&\s]+(?:&[^&=\s]*(?![^&\s]))*"  # what follows an & is a parameter only if it has an =
)


def closest(word: str, options: Collection[str]) -> str | None:
    """Return the option that `word` most likely misspells, ignoring case, or None."""
    folded = {option.lower(): option for option in options}
    matches = difflib.get_close_matches(word[:100].lower(), folded, n=1)
    return folded[matches[0]] if matches else None


def listing(words: Iterable[object], conjunction: str = "or") -> str:
    """Join words into a phrase: 'a', 'a or b', 'a, b or c'."""
    *others, last = [str(word) for word in words] or ["nothing"]
    return f"{', '.join(others)} {conjunction} {last}" if others else last


def unknown(kind: str, word: object, options: Collection[str]) -> str:
    """Return a message that `word` is not among `options`, with what to use instead."""
    if match := closest(str(word), options):
        return f"unknown {kind} {word!r}; did you mean {match!r}?"
    shown = [*map(repr, options)]
    if len(shown) > 20:
        shown[10:] = [f"one of {len(shown) - 10} more"]
    return f"unknown {kind} {word!r}; use {listing(shown)}"


def counted(number: int, noun: str) -> str:
    """Format a count with its noun: '1 frame', '1,200 frames'."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def duration(seconds: float) -> str:
    """Format a duration to three significant figures, in s, ms or us."""
    if seconds >= 1:
        amount, unit = seconds, "s"
    elif seconds >= 1e-3:
        amount, unit = seconds / 1e-3, "ms"
    else:
        amount, unit = seconds / 1e-6, "us"
    return f"{amount:,.0f} {unit}" if amount >= 100 else f"{amount:.3g} {unit}"


def dimensions(shape: Sequence[int] | None) -> str:
    """Format a tensor's shape, as in '1x3x224x224'."""
    return "?" if shape is None else "x".join(map(str, shape)) or "scalar"


def labelled(device: str | None, simulated: bool) -> str:
    """Return a device's name, marked if the device is simulated."""
    return f"{device} (simulated)" if simulated else str(device)


def with_simulation(simulated: bool) -> str:
    """Return the caveat that follows a speed measured with simulated devices, or ''."""
    return ", with devices simulated on this host" if simulated else ""


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Format rows as left-aligned columns of plain text."""
    cells = [[str(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def plain(value: Any) -> Any:
    """Convert a value for JSON: dataclasses become dicts, and infinity and NaN become None."""
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {name: plain(item) for name, item in value.items()}
    if isinstance(value, tuple | list):
        return [plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def escape_unprintable(text: object) -> str:
    """Escape line breaks and control characters, so that the text cannot steer a terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))


def redact_urls(text: str) -> str:
    """Replace the passwords and tokens in `scheme://` URLs with `***`.

    People rarely escape their passwords, so this errs towards hiding more.
    """
    if "://" not in text:
        return text
    # First, because a password that holds `key=` would otherwise be taken for a parameter.
    text = re.sub(r"(://[^:/\[]*:)(?!\d+[/?])[^@\s]*@", r"\1***@", text)
    return re.sub(r"(://[^:/]*:).*@", r"\1***@", _SECRET_PARAMETER.sub(r"\1***", text))


def redacted(text: str) -> str:
    """Hide the passwords in an address or message, even if a URL's scheme is missing or mistyped.

    `12:30:01@door.png` looks like `user:password@host`, so the name of a file that exists is kept.
    """
    if "://" in text:
        return redact_urls(text)
    if ":" not in text or os.path.lexists(text):
        return text
    if re.search(r"\w\w:/", text):  # a URL loses a slash on its way through Path
        text = _SECRET_PARAMETER.sub(r"\1***", text)
    return re.sub(r"\S+", _redact_word, text)


def _redact_word(match: re.Match[str]) -> str:
    word = match[0]
    if "@" not in word or os.path.lexists(word.lstrip("'").rstrip("'.,:;")):
        return word
    return re.sub(r"((?:^|[/'])[^:/]+:)(?![/\\]).+@", r"\1***@", word)
