"""Calls `evo.accelerate` when the program imports onnxruntime, and reports at the exit.

`evo accelerate` puts this folder on PYTHONPATH, so Python runs this file before the program, and
before each Python that the program starts. Such a Python may be any version, and may lack Evo.
Nothing large is imported here: a program may set numpy's threads in its first lines.
"""

from __future__ import annotations

import atexit
import contextlib
import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

_FORMAT, _, _FIRST_PID = os.environ.get("EVO_ACCELERATE", "").partition(",")
_USAGE = "evo.integrations.dropin.usage"
_NO_MODEL = "This process opened no onnxruntime model. Those of its children are not counted."


class _Finder:
    """Finds onnxruntime as Python would, and adds a step to the end of its import."""

    is_finding = False
    failure = ""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name != "onnxruntime" or self.is_finding:
            return None
        self.is_finding = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.is_finding = False
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_accelerate(module: ModuleType) -> None:
                execute(module)
                self.accelerate()

            spec.loader.exec_module = execute_and_accelerate  # type: ignore[method-assign]
        return spec

    def accelerate(self) -> None:
        try:
            from evo.integrations.dropin import replacing, usage

            replacing.accelerate(_FORMAT)
            if _is_first_process():
                usage.start_counting()
        except Exception as error:  # the program runs without it
            self.failure = f"Nothing was accelerated: {error}."

    def report(self) -> None:
        """Only the first process reports, since its children's output may be its input."""
        if _is_first_process() and sys.__stderr__:
            lines = sys.modules[_USAGE].summary() if _USAGE in sys.modules else []
            with contextlib.suppress(OSError, ValueError):  # it is closed
                for line in lines or [self.failure or _NO_MODEL]:
                    print(f"evo: {line}", file=sys.__stderr__)


def _is_first_process() -> bool:
    return str(os.getpid()) == _FIRST_PID


def _run_hidden_sitecustomize() -> None:
    """Take this folder off the path, and run the file of the same name that it stood before."""
    folder = os.path.dirname(__file__)  # noqa: PTH120
    sys.path[:] = [entry for entry in sys.path if entry != folder]
    this = sys.modules.pop(__name__)
    try:
        if importlib.util.find_spec(__name__):
            importlib.import_module(__name__)
    finally:
        sys.modules.setdefault(__name__, this)


if _FORMAT:
    _finder = _Finder()
    sys.meta_path.insert(0, _finder)
    atexit.register(_finder.report)
_run_hidden_sitecustomize()
