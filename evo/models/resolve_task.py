"""Settles a model's task and each of its arguments, by the rule in resolve.py."""

import contextlib
import inspect
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from evo._util.documents import error_context
from evo._util.options import advice, as_given
from evo._util.text import listing
from evo.errors import ConfigError, EvoWarning, warn
from evo.frames.recipe import Preprocess
from evo.models.description import USER, Description
from evo.models.spec import TaskSpec
from evo.tasks.classify import Classify
from evo.tasks.decoders.fitting import suggest_task
from evo.tasks.registry import registered_name, task_class
from evo.tasks.task import ModelInfo, Postprocess, Task, given_arguments


@dataclass(frozen=True)
class ResolvedTask:
    """A postprocess that is ready for its model, with the source of each of its arguments."""

    postprocess: Postprocess | None
    sources: Mapping[str, str] = field(default_factory=dict)
    why_none: str = ""


def resolve_task(
    stated: Postprocess | TaskSpec | None, files: Description | None, model: ModelInfo, name: str
) -> ResolvedTask:
    """Return the user's task, or else the model's own, with the arguments that its files add."""
    if isinstance(stated, Task):
        return _from_instance(stated, files, model)
    if not isinstance(stated, TaskSpec):
        return ResolvedTask(stated)
    if stated != TaskSpec():
        return _from_spec(stated, files, model, name)
    try:  # nothing was asked of a task, so the model can do without
        return _from_spec(TaskSpec("auto"), files, model, name)
    except ConfigError as error:
        if files and (files.task or files.task_problem):
            warn(f"The model runs without a task. {error}")
        return ResolvedTask(None, why_none=str(error))


def own_tasks_recipe(files: Description | None, model: ModelInfo) -> Preprocess | None:
    """Return the usual recipe of the task that a model's files name, if that fits the model."""
    if not (files and files.task):
        return None
    with (
        contextlib.suppress(ConfigError),
        warnings.catch_warnings(action="ignore", category=EvoWarning),
    ):
        kind = task_class(files.task["task"])
        return _construct(kind, _own_arguments(kind, files)).bind(model).recipe
    return None


def _from_instance(task: Task, files: Description | None, model: ModelInfo) -> ResolvedTask:
    kind, given = type(task), given_arguments(task)
    own = _own_arguments(kind, files)
    if own.keys() - given:
        settings = task.settings()
        stated = {name: settings[name] for name in given if name in settings}
        recipe, task = task.recipe, _construct(kind, settings | own | stated)
        task.recipe = recipe
    return ResolvedTask(task.bind(model), _sources(own, files, {"task", *given}))


def _from_spec(
    stated: TaskSpec, files: Description | None, model: ModelInfo, name: str
) -> ResolvedTask:
    if stated.task == "none":
        if stated.settings:
            raise ConfigError(f"{as_given(min(stated.settings))} does not go with the task none.")
        return ResolvedTask(None)
    given = set(stated.settings)
    if isinstance(stated.task, type):
        kind = stated.task
        given.add("task")
    elif files and files.task:
        kind = task_class(files.task["task"])
    elif stated.task is None and given <= {"top", "labels"}:
        kind = Classify
        given.add("task")
    else:
        raise ConfigError(_no_task_message(files, model, name))
    own = _own_arguments(kind, files)
    is_from_config = stated.settings and all(as_given(key) == key for key in stated.settings)
    with error_context("postprocess") if is_from_config else contextlib.nullcontext():
        task = _construct(kind, own | dict(stated.settings))
    return ResolvedTask(task.bind(model), _sources(own, files, given))


def _own_arguments(kind: type[Task], files: Description | None) -> dict[str, Any]:
    """Return the arguments that a model's files state, if they are for this task."""
    if not (files and files.task and files.task["task"] == registered_name(kind)):
        return {}
    return {name: value for name, value in files.task.items() if name != "task"}


def _sources(own: Mapping[str, Any], files: Description | None, given: set[str]) -> dict[str, str]:
    from_files = dict.fromkeys(("task", *own), files.source) if files else {}
    return from_files | dict.fromkeys(given, USER)


def _construct(kind: type[Task], arguments: Mapping[str, Any]) -> Task:
    """Build a task, or say which argument it lacks or does not take."""
    parameters = inspect.signature(kind).parameters
    if unexpected := arguments.keys() - parameters.keys():
        taken = listing(parameters, "and") if parameters else "no arguments"
        raise ConfigError(
            f"{as_given(min(unexpected))} does not apply to {kind.__name__}, which takes {taken}."
        )
    for name, parameter in parameters.items():
        is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if parameter.default is parameter.empty and not is_variadic and name not in arguments:
            how = advice("", "--detect DECODER", "") if name == "decoder" else ""
            raise ConfigError(
                f"{kind.__name__} needs its {name}; give {how or 'it in the postprocess table'}."
            )
    return kind(**arguments)


def _no_task_message(files: Description | None, model: ModelInfo, name: str) -> str:
    how = suggest_task(model) or advice(
        " Name the task, as in postprocess=evo.Classify().",
        " Name the task with --task NAME or --detect DECODER.",
        ' Name the task, as in postprocess = "classify".',
    )
    if files and files.task_problem:
        return f"The task of {name} cannot be taken from {files.source}: {files.task_problem}.{how}"
    return (
        f"{name} does not say what its task is: it has no metadata from Ultralytics or "
        f"evo.convert, and no config.json from Hugging Face beside it.{how}"
    )
