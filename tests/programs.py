"""Running Python programs and the `evo` command as users do: in a process of their own."""

import atexit
import functools
import os
import subprocess
import sys
import textwrap
from pathlib import Path

from tests.fork_server import ForkServer

TIMEOUT = 200
# The variables that Python or a library reads as it starts, which is before the fork.
READ_AT_START = (
    "COLUMNS",
    "LANG",
    "LC_",
    "LD_PRELOAD",
    "OMP_",
    "OPENBLAS_",
    "OPENCV_",
    "ORT_",
    "PYTHON",
)


def run(*arguments, cwd=None):
    """In a new interpreter, for tests of what is imported and of how a process starts or ends."""
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=TIMEOUT)


def run_forked(*arguments, cwd=None):
    """Like `run`, but several times as quick, since Evo and its libraries are already imported."""
    # Elsewhere, system libraries do not survive a fork. And a folder may have its own copy of Evo.
    if sys.platform != "linux" or (cwd and Path(cwd, "evo").is_dir()):
        return run(*arguments, cwd=cwd)
    variables = frozenset(item for item in os.environ.items() if item[0].startswith(READ_AT_START))
    return _server_for(variables).run(list(map(str, arguments)), cwd, TIMEOUT)


@functools.cache
def _server_for(variables):
    server = ForkServer()
    atexit.register(server.close)
    return server


def output_of(*arguments, cwd=None, run=run):
    done = run(*arguments, cwd=cwd)
    assert done.returncode == 0, done.stderr
    return done.stdout


def python(code, cwd=None, run=run):
    return output_of("-c", textwrap.dedent(code), cwd=cwd, run=run)


def evo_command(*arguments, cwd=None, run=run_forked):
    done = run("-m", "evo", *arguments, cwd=cwd)
    assert "Traceback" not in done.stderr, done.stderr
    return done
