"""Text for the terminal. Results alone go to standard output."""

import json

from rich.text import Text

from evo._util.progress import console
from evo._util.text import plain, redacted


def printable(text: object) -> str:
    """One line, in which no character can steer the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))


def print_text(text: object) -> None:
    print(_lines(text))


def print_report(report: object, as_json: bool) -> None:
    """A dataclass, as its own table or as JSON."""
    if as_json:
        print(json.dumps(plain(report), default=str))
    else:
        print_text(report)


def remark(text: object) -> None:
    console.print(_lines(text))


def complain(kind: str, message: object) -> None:
    colour = "red" if kind == "error" else "yellow"
    console.print(Text.assemble((f"{kind}: ", colour), _lines(message)))


def _lines(text: object) -> str:
    return "\n".join(printable(redacted(line)) for line in str(text).split("\n"))
