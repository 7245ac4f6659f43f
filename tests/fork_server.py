"""Starts Python programs by forking a process that has already imported Evo and its libraries.

Importing is most of a short program's time. Unlike a child of multiprocessing's fork server, a
program ends as Python does: it waits for its threads, runs its exit handlers and flushes its files.
"""

import contextlib
import gc
import importlib
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

MODULES = [
    "evo.cli.arguments",
    "evo.cli.run_local",
    "evo.backends.onnxruntime.cpu",
    "evo.graph.layers",
    "av",
    "rich.table",
]


class ForkServer:
    """Runs one program at a time. Its process ends when this one does."""

    def __init__(self):
        self._socket, theirs = socket.socketpair()
        # Pipes, as each program's are, because sys.stdout remembers whether it can seek.
        streams = {"stdin": theirs, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        with theirs:
            self._process = subprocess.Popen([sys.executable, "-P", __file__], **streams)
        self._replies = self._socket.makefile()

    def run(self, arguments, cwd, timeout):
        """Like `subprocess.run([sys.executable, *arguments], capture_output=True, text=True)`."""
        request = {"arguments": arguments, "cwd": str(Path(cwd or "").absolute())}
        reading, writing = zip(os.pipe(), os.pipe(), strict=True)
        socket.send_fds(self._socket, [b"\n"], writing)
        self._socket.sendall(json.dumps(request | {"env": dict(os.environ)}).encode() + b"\n")
        for descriptor in writing:
            os.close(descriptor)
        pid = int(self._replies.readline())
        with ThreadPoolExecutor() as readers:
            try:
                stdout, stderr = readers.map(_read_to_end, reading, timeout=timeout)
            except BaseException:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
                raise
            finally:
                status = int(self._replies.readline())
        return subprocess.CompletedProcess(arguments, status, stdout, stderr)

    def close(self):
        self._replies.close()
        self._socket.close()
        self._process.communicate()


def _read_to_end(descriptor):
    with os.fdopen(descriptor) as pipe:
        return pipe.read()


def _serve():
    """Fork for each request, and reply with the pid and then the status. Only a child returns."""
    with socket.socket(fileno=os.dup(0)) as client, client.makefile("rb") as requests:
        while pipes := socket.recv_fds(client, 1, 2)[1]:
            request = json.loads(requests.readline())
            if not (pid := os.fork()):
                return pipes, request
            for descriptor in pipes:
                os.close(descriptor)
            client.sendall(b"%d\n" % pid)
            client.sendall(b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    sys.exit()


def _become(pipes, arguments, cwd, env):
    """Do what `python *arguments` would, for -c, -m or a script."""
    for standard, descriptor in enumerate([os.open(os.devnull, os.O_RDONLY), *pipes]):
        os.dup2(descriptor, standard)
        os.close(descriptor)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    match arguments:
        case ["-c", code, *rest]:
            sys.argv, sys.path[:0] = ["-c", *rest], [""]
            exec(code, {"__name__": "__main__"})
        case ["-m", module, *rest]:
            sys.argv, sys.path[:0] = ["-m", *rest], [cwd]
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case [script, *_]:
            sys.argv, sys.path[:0] = arguments, [str(Path(script).resolve().parent)]
            runpy.run_path(script, run_name="__main__")


if __name__ == "__main__":
    for name in MODULES:
        importlib.import_module(name)
    with contextlib.redirect_stdout(None):  # Typer imports more as it parses its first command
        importlib.import_module("evo.cli").app(["--version"], standalone_mode=False)
    gc.freeze()  # or each child's collections would visit, and so copy, all that was imported
    pipes, request = _serve()
    _become(pipes, **request)
