"""Runs slow one-off work, such as compiling a model, in a child process.

The child takes its memory with it, so LLVM and a backend that lost a trial never enter the user's
process. And if new machine code or a library crashes, only the child dies.
"""

import contextlib
import os
import pickle
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from typing import IO, Any, TypeVar

from evo.models import cache

T = TypeVar("T")
Progress = Callable[[float], None]
"""Is told what share of the work is done."""

_START = "import sys; sys.path[:] = sys.argv[1:]; import evo.backends.isolation as i; i.serve()"
_GREETING = b"evo is ready\n"
_START_SECONDS = 30


class ChildFailedError(Exception):
    """The child could not start, raised an error, or was killed."""


def run_isolated(title: str, function: Callable[..., T], *arguments: Any) -> T:
    """Return `function(*arguments, progress)`, showing a bar with this title on a terminal."""
    from evo._util.progress import progress_bar

    with progress_bar(title) as progress:
        if getattr(sys, "frozen", False):  # the executable is the user's program, and not Python
            return function(*arguments, progress)
        with tempfile.TemporaryFile() as errors, _start(errors) as child:
            try:
                if replies := _await_greeting(child, pickle.dumps((function, arguments))):
                    with contextlib.suppress(EOFError, pickle.UnpicklingError):  # it has died
                        while not isinstance(message := pickle.load(replies), tuple):
                            progress(message)
                        result: T = message[0]
                        return result
                status = child.wait()
            finally:
                child.kill()
            errors.seek(0)
            last_lines = errors.read().decode(errors="replace").strip().splitlines()[-1:]
    raise ChildFailedError(" ".join([f"its process ended with status {status}.", *last_lines]))


def _start(errors: IO[bytes]) -> "subprocess.Popen[bytes]":
    settings = {"EVO_CACHE_DIR": str(cache.writable_root()), "OPENBLAS_NUM_THREADS": "1"}
    try:
        return subprocess.Popen(
            [sys.executable, "-c", _START, *map(str, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
            env=os.environ | settings,
            start_new_session=True,  # Ctrl-C is for the parent, which then kills the child
        )
    except (OSError, TypeError) as error:  # an embedded Python may have no executable
        raise ChildFailedError(f"its process could not start: {error}") from None


def _await_greeting(child: "subprocess.Popen[bytes]", request: bytes) -> IO[bytes] | None:
    """Skip whatever the child prints as it starts, and send the request. Returns its replies."""
    assert child.stdin and child.stdout
    # In a program that embeds Python, the executable may be something else, and never answer.
    timer = threading.Timer(_START_SECONDS, child.kill)
    timer.start()
    try:
        if not any(line.endswith(_GREETING) for line in child.stdout):
            return None
    finally:
        timer.cancel()
    with contextlib.suppress(BrokenPipeError):  # unbuffered, so closing has nothing left to send
        os.write(child.stdin.fileno(), request)
    return child.stdout


def serve() -> None:
    """The child's side. It sends shares of the work as floats, and then the result in a tuple."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a library prints must not be taken for a reply

    def reply(message: object) -> None:
        pickle.dump(message, replies)
        replies.flush()

    def exit_with_parent() -> None:
        os.read(0, 1)
        os._exit(1)

    replies.write(_GREETING)
    replies.flush()
    function, arguments = pickle.load(sys.stdin.buffer)
    threading.Thread(target=exit_with_parent, daemon=True).start()
    reply((function(*arguments, reply),))
