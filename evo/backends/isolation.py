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
from collections.abc import Callable, Iterator
from typing import IO, Any, TypeVar

from evo import cache
from evo.errors import DeviceError

T = TypeVar("T")
Progress = Callable[[float], None]
"""A callback that takes the share of the work that is done, from 0 to 1."""

_CHILD_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[1:]; import evo.backends.isolation as i; i.serve()"
)
_GREETING = b"evo is ready\n"
_START_TIMEOUT_S = 30
_WORK_TIMEOUT_S = 900


class ChildNotStartedError(DeviceError):
    """No child process could be started, as in a program that embeds Python."""


def run_isolated(title: str, function: Callable[..., T], *arguments: Any) -> T:
    """Run `function(*arguments, progress)` in a child process, and return its result.

    `title` names the work, on a terminal's progress bar and in errors. Raises DeviceError if the
    child cannot start, raises an exception, is killed or takes too long.
    """
    from evo._util.progress import progress_bar

    with progress_bar(title) as progress:
        if getattr(sys, "frozen", False):  # the executable is the user's program, and not Python
            return function(*arguments, progress)
        with tempfile.TemporaryFile() as errors, _start_child(title, errors) as child:
            try:
                # Where Python is embedded, the executable may be something else, and never answer.
                with _time_limit(child, _START_TIMEOUT_S):
                    has_started = any(line.endswith(_GREETING) for line in child.stdout or ())
                if has_started:
                    with (
                        _time_limit(child, _WORK_TIMEOUT_S) as expired,
                        contextlib.suppress(BrokenPipeError, EOFError, pickle.UnpicklingError),
                    ):
                        result: T = _request(child, (function, arguments), progress)
                        return result
                    if expired.is_set():
                        raise _failure(title, f"took over {_WORK_TIMEOUT_S} seconds.", has_started)
                status = child.wait()
            finally:
                child.kill()
            errors.seek(0)
            last_lines = errors.read().decode(errors="replace").strip().splitlines()[-1:]
    what_happened = " ".join([f"ended with status {status}.", *last_lines])
    raise _failure(title, what_happened, has_started)


def _failure(title: str, what_happened: str, has_started: bool) -> DeviceError:
    kind = DeviceError if has_started else ChildNotStartedError
    return kind(f"{title} failed: its process {what_happened}")


def _start_child(title: str, errors: IO[bytes]) -> "subprocess.Popen[bytes]":
    """Start a Python process that runs `serve`, with its stderr going to `errors`."""
    settings = {"EVO_CACHE_DIR": str(cache.writable_root()), "OPENBLAS_NUM_THREADS": "1"}
    try:
        return subprocess.Popen(
            [sys.executable, "-c", _CHILD_PROGRAM, *map(str, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
            env=os.environ | settings,
            start_new_session=True,  # Ctrl-C is for the parent, which then kills the child
        )
    except (OSError, TypeError) as error:  # an embedded Python may have no executable
        raise _failure(title, f"could not start: {error}", has_started=False) from None


@contextlib.contextmanager
def _time_limit(child: "subprocess.Popen[bytes]", seconds: float) -> Iterator[threading.Event]:
    """Kill the child if the block outlasts the limit. The event says whether it did."""
    expired = threading.Event()

    def expire() -> None:
        expired.set()
        child.kill()

    timer = threading.Timer(seconds, expire)
    timer.daemon = True
    timer.start()
    try:
        yield expired
    finally:
        timer.cancel()


def _request(child: "subprocess.Popen[bytes]", request: object, progress: Progress) -> Any:
    """Send the request, report the child's progress, and return its result.

    If the child dies, this raises BrokenPipeError, EOFError or UnpicklingError.
    """
    assert child.stdin and child.stdout
    os.write(child.stdin.fileno(), pickle.dumps(request))  # unbuffered, so closing sends nothing
    while True:
        message = pickle.load(child.stdout)
        if isinstance(message, tuple):
            return message[0]
        progress(message)


def serve() -> None:
    """Run one request in the child. Send progress as floats, and then the result in a tuple."""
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
