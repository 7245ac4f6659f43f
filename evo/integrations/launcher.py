"""Turns this process into a program under `evo accelerate`.

The program's start waits for whatever is imported here, so that is next to nothing.
"""

import os
import shutil
import sys
from pathlib import Path
from typing import NoReturn

FORMATS = ("FP32", "BF16", "I8")


def launch(program: list[str], is_module: bool, format: str) -> NoReturn:
    """Run a script, a module or an installed command, which then has its own signals and status."""
    if is_module:
        command = [sys.executable, "-m", *program]
    elif not Path(program[0]).exists() and (installed := shutil.which(program[0])):
        command = [installed, *program[1:]]
    else:
        command = [sys.executable, "--", *program]
    startup = str(Path(__file__).with_name("dropin") / "startup")
    settings = {
        "EVO_ACCELERATE": f"{format},{os.getpid()}",
        "PYTHONPATH": os.pathsep.join(filter(None, [startup, os.environ.get("PYTHONPATH")])),
    }
    os.execve(command[0], command, os.environ | settings)


def launch_if_usual(words: list[str]) -> None:
    """Launch `[--format F] [-m] PROGRAM ...`, and leave all else to the slower, full parser."""
    format = "FP32"
    if len(words) > 1 and words[0] == "--format" and words[1] in FORMATS:
        format, words = words[1], words[2:]
    is_module = words[:1] == ["-m"]
    program = words[is_module:]
    if program and not program[0].startswith("-") and sys.platform != "win32":
        launch(program, is_module, format)
