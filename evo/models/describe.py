"""Finds what a model's own files state, whichever library wrote them."""

import os
from dataclasses import replace

from evo.errors import ModelError, warn
from evo.models import hub
from evo.models.builtin import BUILT_IN
from evo.models.description import Description
from evo.models.formats import hugging_face, stored_recipe, stored_task, ultralytics
from evo.models.lookup import is_file_reference
from evo.models.model import Model
from evo.models.spec import ModelReference

_STORED = "what evo.convert stored"


def describe_model(reference: ModelReference, model: Model) -> Description | None:
    """Return what the first of the model's sources says about it, or None if none does."""
    name = os.fspath(reference)
    if not is_file_reference(reference) and name in BUILT_IN:
        return Description("the built-in model", BUILT_IN[name].task, BUILT_IN[name].recipe)
    recipe = stored_recipe.read(model)
    try:
        found = _describe(reference, model)
    except ModelError as error:  # which matters only to a user who needs what the files hold
        problem = str(error).rstrip(".")
        found = Description("its files", None, task_problem=problem, recipe_problem=problem)
    if recipe:  # which is whole, so no other adds to it
        found = found or Description(_STORED, None)
        return replace(found, recipe=recipe, recipe_problem=None, recipe_source=_STORED)
    return found


def _describe(reference: ModelReference, model: Model) -> Description | None:
    if table := stored_task.read(model):
        return Description(_STORED, table)
    if found := ultralytics.describe(model.metadata):
        return found
    if is_file_reference(reference):
        return hugging_face.describe(model, hugging_face.folders_of(model.path))
    return _describe_from_hub(os.fspath(reference), model)


def _describe_from_hub(reference: str, model: Model) -> Description | None:
    """Read a download's JSON files. If some that matter could not be had, say so."""
    folders, failure = hub.fetch_json(reference, model.path, model.lease)
    found = hugging_face.describe(model, folders)
    if not failure or (found and (found.recipe or found.recipe_problem)):
        return found
    warn(f"{reference} lacks JSON files that may state its task, labels and recipe. {failure}.")
    if found:  # an image model's config.json, which nearly always has a processor's beside it
        return replace(found, recipe_problem=failure)
    return Description("its files", None, task_problem=failure)
