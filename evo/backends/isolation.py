"""Runs slow one-off work, such as compiling a model, in a child process.

The child takes its memory with it, so LLVM and a backend that lost a trial never enter the user's
process. And if new machine code or a library crashes, only the child dies.
"""

import contextlib
import gc
import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import IO, Any, Self, TypeVar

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
_BACKGROUND_PATIENCE = 30  # times those limits, for a child that may be paused or starved
# Beside a busy thread, these leave a quarter of a core, and a tenth. The lowest would leave none.
LOW_PRIORITY, LOWER_PRIORITY = 5, 10

_is_child = False
_current = ContextVar["Child | None"]("child", default=None)


class ChildNotStartedError(DeviceError):
    """No child process could be started, as in a program that embeds Python."""


def run_isolated(title: str, function: Callable[..., T], *arguments: Any) -> T:
    """Run `function(*arguments, progress)` in a child process, and return its result.

    `title` names the work, on a terminal's progress bar and in errors. Raises DeviceError if the
    child cannot start, raises an exception, is killed or takes too long.
    """
    with one_child() as child:
        return child.run(title, function, *arguments)


def one_child() -> contextlib.AbstractContextManager["Child"]:
    """Have all of a block's `run_isolated` calls share one child, which saves starting each."""
    current = _current.get()
    return contextlib.nullcontext(current) if current else Child()


def no_child() -> "Child":
    """Have a block's `run_isolated` calls raise DeviceError, where there is no time for them."""
    child = Child()
    child.cancel()
    return child


class Child:
    """The process for this thread's `run_isolated` calls, inside a `with` block.

    It starts when it is first needed. Any thread may call `cancel`, `pause` and `resume`.
    One with a `niceness` is in the background: nobody waits for it.
    """

    def __init__(self, niceness: int = 0) -> None:
        self._niceness, self._is_background = niceness, niceness > 0
        self._patience = _BACKGROUND_PATIENCE if self._is_background else 1
        self._process: subprocess.Popen[bytes] | None = None
        self._cleanup = contextlib.ExitStack()
        self._is_cancelled = self._is_paused = False

    def __enter__(self) -> Self:
        self._token = _current.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        _current.reset(self._token)
        self._end()

    def run(self, title: str, function: Callable[..., T], *arguments: Any) -> T:
        """Do as `run_isolated` does."""
        if self._is_cancelled:
            raise DeviceError(f"{title} was cancelled.")
        with self._progress_bar(title) as progress:
            if getattr(sys, "frozen", False):  # the executable is the user's program, not Python
                return function(*arguments, progress)
            try:
                process = self._process or self._start(title)
                limit = _WORK_TIMEOUT_S * self._patience
                with (
                    _time_limit(process, limit) as expired,
                    contextlib.suppress(BrokenPipeError, EOFError, pickle.UnpicklingError),
                ):
                    result: T = _request(process, (function, arguments), progress)
                    return result
                if expired.is_set():
                    raise DeviceError(_failure(title, f"took over {limit} seconds."))
                raise DeviceError(_failure(title, self._describe_end(process)))
            except BaseException:
                self._end()
                raise

    def cancel(self) -> None:
        """Make the work under way, and any that follows, raise DeviceError."""
        self._is_cancelled = True
        if process := self._process:
            process.kill()

    def pause(self) -> None:
        self._is_paused = True
        if process := self._process:
            process.send_signal(signal.SIGSTOP)

    def resume(self) -> None:
        self._is_paused = False
        if process := self._process:
            process.send_signal(signal.SIGCONT)

    def _progress_bar(self, title: str) -> contextlib.AbstractContextManager[Progress]:
        if self._is_background:
            return contextlib.nullcontext(lambda share: None)
        from evo._util.progress import progress_bar

        return progress_bar(title)

    def _start(self, title: str) -> "subprocess.Popen[bytes]":
        """Start a Python process that runs `serve`, and wait until it is ready."""
        self._errors: IO[bytes] = self._cleanup.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        settings = {
            "EVO_CACHE_DIR": str(cache.writable_root()),
            "EVO_ACCELERATE": "",  # the checks need onnxruntime itself
            "OPENBLAS_NUM_THREADS": "1",
        }
        try:
            process = subprocess.Popen(
                [sys.executable, "-c", _CHILD_PROGRAM, *map(str, sys.path)],
                bufsize=0,  # so that closing, here or in a forked child, sends nothing
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._errors,
                env=os.environ | settings,
                process_group=0,  # Ctrl-C is for the parent, which then kills the child
            )
        except (OSError, TypeError) as error:  # an embedded Python may have no executable
            raise ChildNotStartedError(_failure(title, f"could not start: {error}")) from None
        self._process = self._cleanup.enter_context(process)
        self._cleanup.callback(process.kill)
        # This stores the process and then reads the flags, and their setters do the reverse.
        if self._is_cancelled:
            process.kill()
        if self._is_background:
            with contextlib.suppress(OSError):  # it has ended, or has a lower priority already
                os.setpriority(os.PRIO_PROCESS, process.pid, self._niceness)
            with contextlib.suppress(OSError):  # if memory runs out, Linux is to end this first
                Path(f"/proc/{process.pid}/oom_score_adj").write_text("1000")
        if self._is_paused:
            process.send_signal(signal.SIGSTOP)
            if not self._is_paused:
                process.send_signal(signal.SIGCONT)
        # Where Python is embedded, the executable may be something else, and never answer.
        with _time_limit(process, _START_TIMEOUT_S * self._patience):
            if any(line.endswith(_GREETING) for line in process.stdout or ()):
                return process
        raise ChildNotStartedError(_failure(title, self._describe_end(process)))

    def _describe_end(self, process: "subprocess.Popen[bytes]") -> str:
        status = process.wait()
        self._errors.seek(0)
        last_lines = self._errors.read().decode(errors="replace").strip().splitlines()[-1:]
        return " ".join([f"ended with status {status}.", *last_lines])

    def _end(self) -> None:
        self._process = None
        self._cleanup.close()


def _failure(title: str, what_happened: str) -> str:
    return f"{title} failed: its process {what_happened}"


@contextlib.contextmanager
def _time_limit(process: "subprocess.Popen[bytes]", seconds: float) -> Iterator[threading.Event]:
    """Kill the child if the block outlasts the limit. The event says whether it did."""
    expired = threading.Event()

    def expire() -> None:
        expired.set()
        process.kill()

    timer = threading.Timer(seconds, expire)
    timer.daemon = True
    timer.start()
    try:
        yield expired
    finally:
        timer.cancel()


def _request(process: "subprocess.Popen[bytes]", request: object, progress: Progress) -> Any:
    """Send the request, report the child's progress, and return its result.

    If the child dies, this raises BrokenPipeError, EOFError or UnpicklingError.
    """
    assert process.stdin and process.stdout
    unsent = memoryview(pickle.dumps(pickle.dumps(request)))
    while unsent:
        unsent = unsent[process.stdin.write(unsent) :]
    # The child sends nothing after its result, so this buffer takes nothing of the next reply.
    with open(process.stdout.fileno(), "rb", closefd=False) as replies:
        while not isinstance(message := pickle.load(replies), tuple):
            progress(message)
    return message[0]


def is_foreground_child() -> bool:
    """Whether this process is a child that somebody is waiting for, and so may use every core."""
    return _is_child and os.nice(0) < LOW_PRIORITY


def serve() -> None:
    """Run requests in the child. For each, send progress as floats, and the result in a tuple."""
    global _is_child
    _is_child = True
    gc.set_threshold(100_000)  # the compiler makes millions of small objects
    replies, requests = os.fdopen(os.dup(1), "wb"), queue.SimpleQueue[bytes]()
    os.dup2(2, 1)  # whatever a library prints must not be taken for a reply
    sys.stdout = sys.stderr  # nor wait in a buffer, to come after an exception's last line

    def reply(message: object) -> None:
        pickle.dump(message, replies)
        replies.flush()

    def read_until_parent_ends() -> None:
        with (
            contextlib.suppress(EOFError, pickle.UnpicklingError),
            os.fdopen(os.dup(0), "rb") as file,
        ):
            while True:
                requests.put(pickle.load(file))
        os._exit(1)

    threading.Thread(target=read_until_parent_ends, daemon=True).start()
    replies.write(_GREETING)
    replies.flush()
    while True:
        function, arguments = pickle.loads(requests.get())
        reply((function(*arguments, reply),))
