"""Shows a resolved model's task and recipe, with the source of each field."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from evo.frames.recipe import given_fields
from evo.models.resolve import ResolvedModel
from evo.tasks.registry import task_name
from evo.tasks.task import Task

_LABELS_SHOWN = 3
_DEFAULT = "the task's defaults"


@dataclass(frozen=True)
class Usage:
    """The task and the recipe that an engine would use."""

    source: str | None  # of the task
    postprocess: dict[str, Any] | None  # as a config's table, without the labels
    labels: tuple[str, ...] | None
    preprocess: dict[str, Any] | None  # as a config's table
    reason: str | None  # why there is no task
    sources: dict[str, dict[str, str]]  # of each field, under "postprocess" and "preprocess"
    recipe_reason: str | None  # why there is no recipe

    def lines(self) -> list[str]:
        """Return lines for the task, the labels and the recipe: one for each of their sources."""
        task_sources = self.sources["postprocess"]
        if self.postprocess:
            lines = _by_source("task", self.postprocess, task_sources)
        else:
            lines = [f"task    none. {self.reason or ''}".rstrip()]
        if self.labels:
            shown = ", ".join(map(repr, self.labels[:_LABELS_SHOWN]))
            more = ", ..." if len(self.labels) > _LABELS_SHOWN else ""
            lines.append(
                f"labels  {len(self.labels):,}: {shown}{more}  (from {task_sources['labels']})"
            )
        if self.preprocess is None:
            return [*lines, f"recipe  none. {self.recipe_reason}"]
        recipe = _by_source("recipe", self.preprocess, self.sources["preprocess"])
        return lines + (recipe or ["recipe  the defaults"])


def describe_usage(model: ResolvedModel) -> Usage:
    """Return a model's task and recipe as a config's tables."""
    task, table, sources = model.postprocess, None, {}
    if isinstance(task, Task):
        table = {"task": task_name(type(task)), **task.settings()}
        defaults = {"labels": "the model's metadata or its decoder"}
        sources = {key: model.task_sources.get(key, defaults.get(key, _DEFAULT)) for key in table}
    labels = table.pop("labels", None) if table else None
    return Usage(
        sources.get("task"),
        table,
        labels,
        given_fields(model.recipe) if model.recipe else None,
        model.why_no_task or None,
        {"postprocess": sources, "preprocess": dict(model.recipe_sources)},
        model.why_no_recipe or None,
    )


def _by_source(title: str, fields: Mapping[str, Any], sources: Mapping[str, str]) -> list[str]:
    """Format fields as name=value pairs, on one line for each source."""
    pairs = defaultdict[str, list[str]](list)
    for name, value in fields.items():
        pairs[sources[name]].append(value if name == "task" else f"{name}={_text(value)}")
    return [
        f"{'' if number else title:8}{' '.join(texts)}  (from {source})"
        for number, (source, texts) in enumerate(pairs.items())
    ]


def _text(value: Any) -> str:
    """Format a value with lists and numbers as flags take them."""
    if isinstance(value, list | tuple):
        return ",".join(map(_text, value))
    return f"{value:.6g}" if isinstance(value, float) else str(value)
