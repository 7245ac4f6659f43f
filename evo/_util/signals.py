"""Handling of Ctrl-C and SIGTERM, which end a command without cutting a line of output short."""

import contextlib
import signal
import threading
from collections.abc import Iterator

BROKEN_PIPE_STATUS = 141  # what a shell reports for a process that SIGPIPE ended
_GRACE_PERIOD_S = 0.5  # seconds for a reader to take the rest of the line

_deferring = False
_pending: list[int] = []


def install_handlers() -> None:
    """Make SIGINT raise KeyboardInterrupt and SIGTERM raise SystemExit, so that cleanup runs."""
    for signum in signal.SIGINT, signal.SIGTERM:
        if signal.getsignal(signum) != signal.SIG_IGN:  # as in a shell's background job
            signal.signal(signum, _handle)


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """Delay a signal until the block ends, a second signal comes, or the grace period passes."""
    global _deferring
    _deferring = True
    try:
        yield
    finally:
        _deferring = False
    if _pending:
        _raise_for(_pending.pop())


def is_interrupt(kind: type[BaseException] | None) -> bool:
    """Whether a `with` block is ending by Ctrl-C or an exit, so that closing should not wait."""
    return kind is not None and issubclass(kind, KeyboardInterrupt | SystemExit)


def _handle(signum: int, _: object) -> None:
    if _deferring and not _pending:
        _pending.append(signum)
        timer = threading.Timer(_GRACE_PERIOD_S, _resend, [signum])
        timer.daemon = True
        timer.start()
    else:
        _pending.clear()
        _raise_for(signum)


def _resend(signum: int) -> None:
    """Send a pending signal again, to interrupt a write that is still blocked."""
    if _pending and hasattr(signal, "pthread_kill"):
        signal.pthread_kill(threading.main_thread().ident or 0, signum)


def _raise_for(signum: int) -> None:
    raise KeyboardInterrupt if signum == signal.SIGINT else SystemExit(128 + signum)
