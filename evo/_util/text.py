"""Text formatting shared by error messages and reports."""

import dataclasses
import difflib
import math
import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

_SCHEME = r"[A-Za-z][A-Za-z0-9+.-]{0,31}"
_HOST = r"(?:[\w.${}-]*|\[[\w:.%]+\])(?::(?:\d{1,5}|\$\{\w+\}))?"  # a config's variables included
_ADDRESS = re.compile(rf"(?P<user>[^/?#]*@)?(?P<host>{_HOST})(?P<rest>[/?#][^@]*)?")
_URL_IN_TEXT = re.compile(
    rf"""(?<=(['"])){_SCHEME}://(?:(?!://).)*?(?=\1(?:\W|$)(?!\S*@))"""  # may hold spaces
    rf"|{_SCHEME}://(?:[^/:\s]*:[^/\s]* (?:(?!://).)*@)?"  # as may a password
    r"\S*?(?=[.,:;)'\"]{0,4}(?:\s|$))"
)
_MISTYPED_URL = re.compile(
    rf"(?P<scheme>{_SCHEME}(?<=\w\w):/|{_SCHEME}//(?=.*[@?]))"  # Path takes a slash away
    r"|(?=[^:/\\]+:(?![/\\]).+@|[^?]*\?[^=]*=|(?:[\w.-]+:\d+|\d+(?:\.\d+){3})/)"
)
_FILE_SCHEMES = ("file://", "hf://")  # which name a file, and no server
_public_urls: set[str] = set()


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


def public_url(url: str) -> str:
    """Return one of Evo's own URLs, such as an example, and let messages show it whole."""
    _public_urls.add(url)
    return url


def redacted_url(url: str) -> str:
    """Return a URL's scheme, host and port, with `***` for the rest, any of which may be secret."""
    if url.startswith(_FILE_SCHEMES) or url in _public_urls:
        return url
    scheme, _, address = url.partition("://")
    return f"{scheme}://{_redact_address(address)}"


def redact_urls(text: str) -> str:
    """Apply `redacted_url` to each `scheme://` URL in a message."""
    if "://" not in text:
        return text
    return _URL_IN_TEXT.sub(lambda match: redacted_url(match[0]), text)


def redacted(text: str) -> str:
    """Redact an address or a message, even if a URL's scheme is missing or mistyped."""
    first = _URL_IN_TEXT.match(text)
    if first and redacted_url(first[0]) != first[0]:  # an address, which may hold spaces
        return redacted_url(text)
    shown = redact_words(text)
    return text if shown == text or os.path.lexists(text) else shown


def redact_words(text: str) -> str:
    """Redact a message's URLs, and its words that look like a mistyped URL and name no file."""
    return re.sub(r"\S+", _redact_word, redact_urls(text))


def _redact_word(match: re.Match[str]) -> str:
    word = match[0].lstrip("'\"(").rstrip("'\".,:;)")
    if "://" in word:
        return match[0]
    # A config's folder may have been put in front of what was taken for a relative path.
    for start in (0, *(slash.end() for slash in re.finditer(r"/(?=[^/:]+:)", word[:4096]))):
        if (mistyped := _MISTYPED_URL.match(word, start)) and not os.path.lexists(word):
            end = mistyped.end()
            return match[0].replace(word, word[:end] + _redact_address(word[end:]))
    return match[0]


def _redact_address(address: str) -> str:
    """Redact what follows a scheme. Where a stray `@` leaves the host in doubt, hide that too."""
    parts = _ADDRESS.fullmatch(address)
    if parts is None:
        return "***"
    rest = parts["rest"] or ""
    return f"{'***@' if parts['user'] else ''}{parts['host']}{rest if rest in '/' else '/***'}"
