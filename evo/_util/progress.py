"""Progress bars on standard error, shown only if that is a terminal."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import TypeVar

from rich.console import Console
from rich.markup import escape
from rich.progress import MofNCompleteColumn, Progress

from evo._util.signals import BROKEN_PIPE_STATUS

T = TypeVar("T")


class _StderrConsole(Console):
    def on_broken_pipe(self) -> None:
        """Exit as on a closed standard output, where rich would exit with 1."""
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())  # for the last flush
        raise SystemExit(BROKEN_PIPE_STATUS)


# Without markup, a file called [red].jpg stays a file's name.
console = _StderrConsole(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def tracked(items: Iterable[T], description: str, total: int | None = None) -> Iterator[T]:
    """Yield the items while showing a bar that counts them."""
    if not console.is_terminal:
        yield from items
        return
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    stdout_is_terminal = sys.stdout.isatty()
    with Progress(
        *columns, console=console, transient=True, redirect_stdout=stdout_is_terminal
    ) as bar:
        task = bar.add_task(description, total=len(items) if isinstance(items, Sized) else total)
        for item in items:
            yield item
            bar.advance(task)


@contextlib.contextmanager
def progress_bar(description: str) -> Iterator[Callable[[float], None]]:
    """Show a bar, and yield a function that sets the fraction of the work that is done."""
    if not console.is_terminal:
        yield lambda fraction: None
        return
    # A console of its own, since several threads may open engines inside another bar.
    bar_console = Console(stderr=True)
    with Progress(
        console=bar_console, transient=True, redirect_stdout=False, redirect_stderr=False
    ) as bar:
        task = bar.add_task(escape(description), total=1)
        yield lambda fraction: bar.update(task, completed=fraction)
