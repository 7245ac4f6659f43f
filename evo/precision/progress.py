"""Shows how a conversion is getting on: with bars on a terminal, and with plain lines in a log."""

import contextlib
import time
from collections.abc import Iterable, Iterator, Sized
from contextvars import ContextVar
from typing import TypeVar

from evo._util import progress

T = TypeVar("T")

SECONDS_BETWEEN_LINES = 5.0
"""A conversion that takes less than this prints nothing."""


class _Log:
    def __init__(self, title: str) -> None:
        self._title = title
        self._started = self._last_line = time.monotonic()

    def write(self, state: str) -> None:
        now = time.monotonic()
        if now - self._last_line >= SECONDS_BETWEEN_LINES:
            self._last_line = now
            progress.console.print(f"{self._title}, {now - self._started:.0f} s: {state}")


_log = ContextVar[_Log | None]("conversion log", default=None)


@contextlib.contextmanager
def logging_progress(title: str) -> Iterator[None]:
    """Print a line now and then on standard error, if that is no terminal."""
    token = _log.set(None if progress.console.is_terminal else _Log(title))
    try:
        yield
    finally:
        _log.reset(token)


def announce(state: str) -> None:
    """Say what the conversion is about to do, if a line is due."""
    if log := _log.get():
        log.write(state)


def tracked(items: Iterable[T], description: str) -> Iterator[T]:
    """Yield the items, and show how many have been taken."""
    total = f" of {len(items)}" if isinstance(items, Sized) else ""
    for number, item in enumerate(progress.tracked(items, description), start=1):
        announce(f"{description}, {number}{total}")
        yield item
