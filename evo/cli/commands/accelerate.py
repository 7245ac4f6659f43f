"""The `evo accelerate` command."""

import os
import sys
from typing import Annotated

from typer import Argument, Option

from evo._util.text import unknown
from evo.errors import ConfigError
from evo.integrations.launcher import FORMATS, launch

SETTINGS = {"allow_interspersed_args": False}
"""For typer: every word after the program's name is the program's own."""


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
    if format.upper() not in FORMATS:
        raise ConfigError(f"--format has an {unknown('format', format, FORMATS)}")
    if sys.platform == "win32":
        raise ConfigError("Evo's compiler does not run on Windows, so nothing would be faster.")
    if sys.stdout:  # which `reserve_stdout` has moved
        os.dup2(sys.stdout.fileno(), 1)
    launch(program, is_module, format)
