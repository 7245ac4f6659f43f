"""The `evo accelerate` command."""

import os
import shutil
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from evo import integrations
from evo._util.text import unknown
from evo.errors import ConfigError

SETTINGS = {"allow_interspersed_args": False}
"""For typer: every word after the program's name is the program's own."""

_FORMATS = ("FP32", "BF16", "I8")


def accelerate(
    program: Annotated[
        list[str],
        Argument(metavar="PROGRAM [ARGS]...", help="A script, or a command written in Python."),
    ],
    is_module: Annotated[
        bool, Option("-m", help="PROGRAM is a module's name, as for `python -m`.")
    ] = False,
    format: Annotated[
        str,
        Option(
            metavar="FP32|BF16|I8",
            help="BF16 and I8 are faster where they apply, and change answers slightly.",
        ),
    ] = "FP32",
) -> None:
    """Run a Python program that uses onnxruntime, unchanged, on Evo's compiled code.

    Its models are compiled in the background and cached. At the exit, a line for each model says
    how many of its calls ran compiled.
    """
    if format.upper() not in _FORMATS:
        raise ConfigError(f"--format has an {unknown('format', format, _FORMATS)}")
    if sys.platform == "win32":
        raise ConfigError("Evo's compiler does not run on Windows, so nothing would be faster.")
    if is_module:
        command = [sys.executable, "-m", *program]
    elif not Path(program[0]).exists() and (installed := shutil.which(program[0])):
        command = [installed, *program[1:]]
    else:
        command = [sys.executable, "--", *program]
    startup = str(Path(integrations.__file__).with_name("dropin") / "startup")
    settings = {
        "EVO_ACCELERATE": f"{format},{os.getpid()}",
        "PYTHONPATH": os.pathsep.join(filter(None, [startup, os.environ.get("PYTHONPATH")])),
    }
    if sys.stdout:  # which `reserve_stdout` has moved
        os.dup2(sys.stdout.fileno(), 1)
    # The program takes over this process, and so has its own signals and exit status.
    os.execve(command[0], command, os.environ | settings)
