"""Keeps what libraries print out of standard output, by sending it to standard error.

Python code prints to `sys.stdout`, which can tell one thread from another. C code prints to file
descriptor 1, which belongs to the whole process.
"""

import collections
import contextlib
import ctypes
import io
import os
import sys
import threading
from collections.abc import Iterator
from typing import Any, TextIO


class _Diverter:
    """Stands in for `sys.stdout`, and sends one thread's text to standard error."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream
        self.thread: int | None = threading.get_ident()

    def __getattr__(self, name: str) -> Any:
        return getattr(sys.stderr if threading.get_ident() == self.thread else self.stream, name)


# Another thread's `print` holds no reference to the stream that it is using, and would crash
# Python 3.11 if that were freed.
_recent_diverters = collections.deque[_Diverter](maxlen=64)


@contextlib.contextmanager
def diverting_stdout() -> Iterator[None]:
    """Send what this thread prints to standard error, and leave other threads' output alone.

    What C code prints is diverted only if there is no other thread, whose output would go with it.
    """
    if sys.stdout is None or sys.stderr is None:
        yield
        return
    diverter = _Diverter(sys.stdout)
    _recent_diverters.append(diverter)
    with _diverting_descriptor() if threading.active_count() == 1 else contextlib.nullcontext():
        try:
            sys.stdout = diverter
            yield
        finally:
            diverter.thread = None
            # Threads need not finish in the order in which they began.
            while isinstance(current := sys.stdout, _Diverter) and current.thread is None:
                sys.stdout = current.stream


def reserve_stdout() -> None:
    """Keep standard output for `sys.stdout` alone, until the process ends.

    Whatever C code prints from now on, on any thread, goes to standard error. Only a program's
    `main` may call this.
    """
    old = sys.__stdout__
    if not isinstance(old, io.TextIOWrapper) or old is not sys.stdout or sys.stderr is None:
        return
    if sys.platform == "win32" and old.isatty():  # a console is not a plain file, nor parsed
        return
    old.flush()
    raw = io.FileIO(os.dup(1), "w", closefd=False)
    raw.name = old.name
    sys.stdout = io.TextIOWrapper(
        raw if old.write_through else io.BufferedWriter(raw),
        old.encoding,
        old.errors,
        line_buffering=old.line_buffering,
        write_through=old.write_through,
    )
    os.dup2(2, 1)


@contextlib.contextmanager
def _diverting_descriptor() -> Iterator[None]:
    """Point file descriptor 1 at standard error for a while."""
    c_library = ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None)
    c_library.fflush(None)
    try:
        original = os.dup(1)
    except OSError:  # a daemon may have closed it
        yield
        return
    try:
        os.dup2(2, 1)
        yield
    finally:
        c_library.fflush(None)  # C buffers what it prints to a pipe or a file
        os.dup2(original, 1)
        os.close(original)
