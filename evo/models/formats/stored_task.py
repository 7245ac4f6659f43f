"""The task that a converted model carries in its metadata.

Users keep these files, so every version of the entry has to stay readable. A model may come from
anyone, so the entry names only Evo's own tasks, and holds its labels itself, never their path.
"""

import json
from collections.abc import Mapping
from typing import Any

from evo.errors import ModelError
from evo.models.model import Model
from evo.tasks.registry import TASKS, registered_name
from evo.tasks.task import Postprocess, Task

KEY, VERSION = "evo.task", 1


def to_metadata(task: Postprocess | None) -> dict[str, str]:
    """Return the metadata that stores a task, which is empty if it involves a user's code."""
    name = registered_name(type(task))
    if not (name and isinstance(task, Task)) or any(map(callable, task.settings().values())):
        return {}
    entry = {"version": VERSION, "fields": {"task": name, **task.settings()}}
    return {KEY: json.dumps(entry, default=lambda number: number.item())}  # numpy's, in `classes`


def read(model: Model) -> Mapping[str, Any] | None:
    """Return the task in a model's metadata as a config's table, or None if it has none."""
    if KEY not in model.metadata:
        return None
    try:
        stored = json.loads(model.metadata[KEY])
        if stored["version"] > VERSION:
            raise ModelError(f"{model.path} was converted by a later Evo; upgrade to use its task.")
        table = dict(stored["fields"])
        if table["task"] not in TASKS:
            raise ValueError(f"{table['task']!r:.60} is not one of this Evo's own tasks")
        if not isinstance(table.get("labels", []), list):
            raise ValueError("its labels are not a list")
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise ModelError(f"The {KEY} entry in {model.path} is damaged: {error}.") from None
    return table
