"""The tasks that a config or a command can name. A new task adds one line to TASKS."""

import importlib
import pkgutil
import re
import sys
from pathlib import Path
from types import ModuleType
from typing import Literal

from evo._util.text import unknown
from evo.errors import ConfigError
from evo.tasks.task import Task

TASKS = {
    "classify": "evo.tasks.classify:Classify",
    "detect": "evo.tasks.detect:Detect",
    "embed": "evo.tasks.embed:Embed",
    "pixel-map": "evo.tasks.pixel_map:PixelMap",
    "segment": "evo.tasks.segment:Segment",
    "pose": "evo.tasks.pose:Pose",
    "oriented": "evo.tasks.oriented:DetectOriented",
}

# The modules that were found in a user's folder, and which other machines therefore lack.
local_modules: list[ModuleType] = []


def read_task_name(name: object, folder: Path) -> type[Task] | Literal["auto", "none"]:
    """Return the task that a config or a flag names."""
    return "auto" if name == "auto" else "none" if name == "none" else task_class(name, folder)


def task_class(name: object, folder: Path | None = None) -> type[Task]:
    """Import and return a registered task, or a user's own that is named package.module:Name.

    A module that is not installed is looked for in `folder`.
    """
    if isinstance(name, str) and re.fullmatch(r"\w[\w.]*:\w[\w.]*", name):
        return _import_task(name, folder)
    if not isinstance(name, str) or name not in TASKS:
        raise ConfigError(
            f"{unknown('task', name, [*TASKS, 'auto', 'none'])} "
            "A task of your own is named as package.module:Name."
        )
    found: type[Task] = pkgutil.resolve_name(TASKS[name])
    return found


def registered_name(kind: type) -> str | None:
    """Return the name under which a class itself, and not a parent, is registered."""
    return next((name for name in TASKS if task_class(name) is kind), None)


def task_name(kind: type[Task]) -> str:
    """Return the name by which a config finds a task's class."""
    if name := registered_name(kind):
        return name
    if kind.__module__ == "__main__" or "<locals>" in kind.__qualname__:
        raise ConfigError(
            f"A config cannot name {kind.__name__}, which cannot be imported; move it to the top "
            "level of a module, or pass it as postprocess= in code."
        )
    return f"{kind.__module__}:{kind.__qualname__}"


def _import_task(name: str, folder: Path | None) -> type[Task]:
    """Import package.module:Name, and check that it is a task."""
    module_name = name.partition(":")[0]
    entry = str(folder.absolute()) if folder else None
    if entry and entry not in sys.path:
        sys.path.append(entry)  # last, so that a user's file never hides an installed module
    importlib.invalidate_caches()
    try:
        module = importlib.import_module(module_name)
        found = pkgutil.resolve_name(name)
    except Exception as error:  # a user's module may raise anything
        raise ConfigError(
            f"Cannot import the task {name}: {type(error).__name__}: {error}. Its module must be "
            f"installed, on PYTHONPATH or in {entry or 'the working folder'}."
        ) from error
    if not (isinstance(found, type) and issubclass(found, Task)):
        raise ConfigError(f"{name} is not a subclass of evo.Task.")
    if missing := sorted(found.__abstractmethods__):
        raise ConfigError(f"The task {name} must define {missing[0]}.")
    top_level = Path(entry or "", module_name.partition(".")[0])
    file = Path(module.__file__ or "")
    is_local = file.with_suffix("") == top_level or file.is_relative_to(top_level)
    if entry and is_local and module not in local_modules:
        local_modules.append(module)
    return found
