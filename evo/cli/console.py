"""Printing to the terminal: results to standard output, and all else to standard error."""

import json
from collections.abc import Callable

from rich.text import Text

from evo._util.progress import console
from evo._util.text import escape_unprintable, plain, redact_urls, redact_words


def print_text(text: object) -> None:
    """Print a result to standard output."""
    print(_sanitise(text))


def print_report(report: object, as_json: bool) -> None:
    """Print a report, which is a dataclass, as its own text or as JSON."""
    if as_json:
        print(json.dumps(plain(report), default=str))
    else:
        print_text(report)


def print_status(text: object) -> None:
    """Print a note or summary to standard error."""
    console.print(_sanitise(text))


def print_problem(kind: str, message: object) -> None:
    """Print an "error" or a "warning", which may quote anything that the user typed."""
    colour = "red" if kind == "error" else "yellow"
    console.print(Text.assemble((f"{kind}: ", colour), _sanitise(message, redact_words)))


def print_input_error(source: str, message: str) -> None:
    """Print why one input failed. Its reader has already redacted its address."""
    if source not in message:
        message = f"{source}: {message}"
    console.print(Text.assemble(("error: ", "red"), _sanitise(message)))


def _sanitise(text: object, redact: Callable[[str], str] = redact_urls) -> str:
    """Redact URLs and escape control characters, line by line."""
    return "\n".join(escape_unprintable(redact(line)) for line in str(text).split("\n"))
