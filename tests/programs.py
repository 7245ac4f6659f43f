"""Running Python programs and the `evo` command as users do: in a process of their own."""

import subprocess
import sys
import textwrap


def run(*arguments, cwd=None):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=200)


def output_of(*arguments, cwd=None):
    done = run(*arguments, cwd=cwd)
    assert done.returncode == 0, done.stderr
    return done.stdout


def python(code, cwd=None):
    return output_of("-c", textwrap.dedent(code), cwd=cwd)


def evo_command(*arguments, cwd=None):
    done = run("-m", "evo", *arguments, cwd=cwd)
    assert "Traceback" not in done.stderr, done.stderr
    return done
