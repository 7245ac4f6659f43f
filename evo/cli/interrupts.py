"""Ctrl-C and SIGTERM end a command, but wait a moment for a line that is being written."""

import contextlib
import signal
import threading
from collections.abc import Iterator

_PATIENCE = 0.5  # seconds for a reader to take the rest of the line

_deferring = False
_deferred: list[int] = []


def install() -> None:
    for number in signal.SIGINT, signal.SIGTERM:
        if signal.getsignal(number) != signal.SIG_IGN:  # as in a shell's background job
            signal.signal(number, _handle)


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    global _deferring
    _deferring = True
    try:
        yield
    finally:
        _deferring = False
    if _deferred:
        _end(_deferred.pop())


def _handle(number: int, _: object) -> None:
    if _deferring and not _deferred:
        _deferred.append(number)
        timer = threading.Timer(_PATIENCE, _insist, [number])
        timer.daemon = True
        timer.start()
    else:
        _deferred.clear()
        _end(number)


def _insist(number: int) -> None:
    if _deferred and hasattr(signal, "pthread_kill"):
        signal.pthread_kill(threading.main_thread().ident or 0, number)


def _end(number: int) -> None:
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)
