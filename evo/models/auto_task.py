"""postprocess="auto": finds a model's task and recipe in its own files."""

import inspect
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from evo._util.text import listing
from evo.errors import ConfigError
from evo.frames.recipe import Preprocess
from evo.models import hub, hugging_face, stored_recipe, stored_task, ultralytics
from evo.models.builtin import BUILT_IN
from evo.models.description import Description
from evo.models.lookup import ModelReference, is_file_reference
from evo.models.model import Model
from evo.tasks.registry import AUTO, NONE, task_class
from evo.tasks.task import Postprocess, Task

_NAME_A_TASK = (
    "Name the task, as in postprocess=evo.Classify() or evo.Detect('yolox') (in a command, --task "
    "NAME or --detect DECODER), and if it brings no recipe give preprocess= (--color, --scale, "
    "--mean, --std)."
)


@dataclass(frozen=True)
class AutoTask:
    """Stands for the model's own task, with `settings` overriding its constructor's arguments."""

    settings: Mapping[str, Any] = field(default_factory=dict)


def describe_model(reference: ModelReference, model: Model) -> Description | None:
    """Return what the first of the model's sources says about it, or None if none does."""
    name = os.fspath(reference)
    if not is_file_reference(reference) and name in BUILT_IN:
        return Description("the built-in model", BUILT_IN[name].task)
    if table := stored_task.read(model):
        return Description("what evo.convert stored", table)
    found = ultralytics.describe(model.metadata)
    if not found:
        path = model.path if is_file_reference(reference) else hub.fetch_configs(name, model.lease)
        found = hugging_face.describe(model, hugging_face.folders_of(path))
    if found and stored_recipe.KEY in model.metadata:  # which is whole, so no other adds to it
        return Description(found.source, found.task, task_problem=found.task_problem)
    return found


def resolve_auto(
    reference: ModelReference,
    model: Model,
    recipe: Preprocess | None,
    preprocess: Preprocess | None,
    postprocess: Postprocess | AutoTask | str | None,
) -> tuple[Preprocess | None, Postprocess | None]:
    """Return the model's recipe and its postprocess, taking both from its files if that is "auto".

    `recipe` is the one that came with the model, and `preprocess` is the user's.
    """
    if isinstance(postprocess, str):
        if postprocess not in (AUTO, NONE):
            raise ConfigError(
                'postprocess must be "auto", a function of (outputs, context), or an instance '
                f"such as evo.Classify(), not {postprocess!r:.60}"
            )
        postprocess = AutoTask() if postprocess == AUTO else None
    if not isinstance(postprocess, AutoTask):
        return recipe, postprocess
    name = os.fspath(reference)
    found = describe_model(reference, model)
    if found is None:
        raise ConfigError(
            f"{name} does not say what its task is: it has no metadata from Ultralytics or "
            f"evo.convert, and no config.json from Hugging Face beside it. {_NAME_A_TASK}"
        )
    if found.task is None:
        raise ConfigError(
            f"The task of {name} cannot be taken from {found.source}: {found.task_problem}. "
            f"{_NAME_A_TASK}"
        )
    if found.recipe_problem and preprocess is None:
        raise ConfigError(
            f"The recipe of {name} cannot be taken from {found.source}: {found.recipe_problem}. "
            "Give preprocess= (in a command, --fit, --color, --scale, --mean and --std)."
        )
    return recipe or found.recipe, build_task({**found.task, **postprocess.settings})


def build_task(table: Mapping[str, Any]) -> Task:
    """Build one of Evo's own tasks from a table of its name and its arguments."""
    settings = dict(table)
    kind = task_class(settings.pop("task"))
    signature = inspect.signature(kind)
    try:
        signature.bind(**settings)
    except TypeError as error:
        raise ConfigError(
            f"This model's task is {kind.__name__}, which takes "
            f"{listing(signature.parameters, 'and')}: {error}."
        ) from None
    return kind(**settings)
