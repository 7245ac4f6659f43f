"""The tasks that a config can name. A new task adds one line to TASKS."""

import pkgutil

from evo._util import checks
from evo.errors import ConfigError
from evo.tasks.task import Task

TASKS = {
    "classify": "evo.tasks.classify:Classify",
    "detect": "evo.tasks.detect:Detect",
    "embed": "evo.tasks.embed:Embed",
    "pixel-map": "evo.tasks.pixel_map:PixelMap",
    "segment": "evo.tasks.segment:Segment",
    "pose": "evo.tasks.pose:Pose",
}


def task_class(name: object) -> type[Task]:
    """Import and return the class that is registered under `name`."""
    found: type[Task] = pkgutil.resolve_name(TASKS[checks.choice("task", name, TASKS)])
    return found


def task_name(task: Task) -> str:
    """Return the name under which a task's own class, and not a parent, is registered."""
    for name in TASKS:
        if task_class(name) is type(task):
            return name
    raise ConfigError(
        f"A config cannot name {type(task).__name__}, which is not a registered task; "
        "pass it as postprocess= in code."
    )
