"""Standard error: messages, progress and summaries. Results alone go to standard output."""

import sys

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.text import Text

from evo.text import redacted

# Without markup, a file called [red].jpg stays a file's name.
console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def printable(text: object) -> str:
    """One line, in which no character can steer the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))


def complain(kind: str, message: object) -> None:
    lines = "\n".join(printable(redacted(line)) for line in str(message).split("\n"))
    console.print(Text.assemble((f"{kind}: ", "red" if kind == "error" else "yellow"), lines))


def progress() -> Progress:
    return Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        console=console,
        transient=True,
        disable=not console.is_terminal,
        redirect_stdout=sys.stdout.isatty(),
    )
