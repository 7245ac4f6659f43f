"""Settles a model's recipe and task. Every way of opening a model comes through here.

Each field takes its value from the first of these that states it: the user, the model's own files,
the task's usual recipe, and the field's default.
"""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace

from evo._util import checks
from evo.errors import ConfigError
from evo.frames import model_inputs
from evo.frames.planes import PIXEL_FORMATS
from evo.frames.preprocessor import Preprocessor
from evo.frames.recipe import Preprocess
from evo.models.describe import describe_model
from evo.models.lookup import find_model
from evo.models.model import Model
from evo.models.resolve_recipe import resolve_recipe
from evo.models.resolve_task import own_tasks_recipe, resolve_task
from evo.models.spec import ModelSpec, TaskSpec
from evo.tasks.task import ModelInfo, Postprocess, Task


@dataclass(frozen=True)
class ResolvedModel:
    """A model with its recipe and task, and where each of their fields came from.

    postprocess: if it is a Task, it is bound to the model, and has its labels.
    why_no_recipe: the error for a picture, if there is no `preprocessor`.
    why_no_task: why a model that was to have its own task has none.
    """

    model: Model
    recipe: Preprocess | None
    preprocessor: Preprocessor | None
    postprocess: Postprocess | None
    pixel_format: str | None
    recipe_sources: Mapping[str, str]
    task_sources: Mapping[str, str]
    why_no_recipe: str
    why_no_task: str

    def require_recipe(self) -> None:
        """Raise ConfigError if the model cannot take pictures."""
        if self.preprocessor is None:
            raise ConfigError(self.why_no_recipe)


def resolve(spec: ModelSpec) -> ResolvedModel:
    """Find a model, and settle its recipe and task.

    A model may be given only tensors. So having no usable recipe is an error here only if the spec
    shows that pictures will come.
    """
    if spec.pixel_format is not None:
        checks.choice("pixel_format", spec.pixel_format, PIXEL_FORMATS)
    name, model = os.fspath(spec.model), find_model(spec.model)
    files, info = describe_model(spec.model, model), _model_info(model)
    task = resolve_task(spec.postprocess, files, info, name)
    usual = task.postprocess.recipe if isinstance(task.postprocess, Task) else None
    recipe, why_no_recipe = None, ""
    try:
        usual = usual or own_tasks_recipe(files, info)
        recipe, sources = resolve_recipe(spec.preprocess, files, usual, model, name)
        preprocessor = Preprocessor(recipe, model.inputs)
        model_inputs.check_outputs_have_rows(model.outputs, preprocessor.batch)
        model = replace(model, image_input=preprocessor.image_input)
    except ConfigError as error:
        is_auto = isinstance(spec.postprocess, TaskSpec) and spec.postprocess.task == "auto"
        is_stated = recipe or (files and files.recipe_problem)
        if spec.preprocess or spec.pixel_format or (is_auto and is_stated):
            raise
        recipe, preprocessor, sources, why_no_recipe = None, None, {}, str(error)
    return ResolvedModel(
        model,
        recipe,
        preprocessor,
        task.postprocess,
        spec.pixel_format,
        sources,
        task.sources,
        why_no_recipe,
        task.why_none,
    )


def _model_info(model: Model) -> ModelInfo:
    """Describe a model to a task, as it is for one picture."""
    batch = model_inputs.fixed_batch(model.inputs)
    return ModelInfo(
        model_inputs.one_row_specs(model.outputs, batch),
        model_inputs.one_row_specs(model.inputs, batch),
        model.metadata,
        model.output_facts,
    )
