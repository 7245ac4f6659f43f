"""Progress bars on standard error, shown only if that is a terminal."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import TypeVar

from rich.console import Console
from rich.markup import escape
from rich.progress import MofNCompleteColumn, Progress

T = TypeVar("T")

# Without markup, a file called [red].jpg stays a file's name.
console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def tracked(items: Iterable[T], doing: str, total: int | None = None) -> Iterator[T]:
    if not console.is_terminal:
        yield from items
        return
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    same_screen = sys.stdout.isatty()
    with Progress(*columns, console=console, transient=True, redirect_stdout=same_screen) as bar:
        task = bar.add_task(doing, total=len(items) if isinstance(items, Sized) else total)
        for item in items:
            yield item
            bar.advance(task)


@contextlib.contextmanager
def progress_bar(doing: str) -> Iterator[Callable[[float], None]]:
    """Give a function that takes the share of the work that is done."""
    if not console.is_terminal:
        yield lambda share: None
        return
    # A console of its own, since several threads may open engines inside another bar.
    own = Console(stderr=True)
    with Progress(console=own, transient=True, redirect_stdout=False, redirect_stderr=False) as bar:
        task = bar.add_task(escape(doing), total=1)
        yield lambda share: bar.update(task, completed=share)
