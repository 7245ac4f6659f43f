"""Makes two models comparable, when one was converted with settings that the other lacks."""

from dataclasses import replace

from evo.engine.spec import EngineSpec
from evo.errors import warn
from evo.models.formats import stored_recipe, stored_task
from evo.models.resolve import resolve
from evo.models.spec import TaskSpec
from evo.tasks.task import Task

_THRESHOLDS = ("top", "score", "iou", "classes")


def matched(tested: EngineSpec, reference: EngineSpec) -> tuple[EngineSpec, EngineSpec]:
    """Return two engines' specs, of which each runs as the other does if that was converted."""
    tested = _run_as(tested, reference)
    return tested, _run_as(reference, tested)


def _run_as(spec: EngineSpec, other: EngineSpec) -> EngineSpec:
    """Give a model a converted one's thresholds, or its recipe and task if it has no recipe."""
    own, theirs = resolve(spec), resolve(other)
    if own.recipe is None and stored_recipe.KEY in theirs.model.metadata:
        warn(f"{spec.model} has no recipe, so it runs as {other.model} does.")
        task = own.postprocess or theirs.postprocess
        return replace(spec, preprocess=theirs.recipe, postprocess=task)
    task, stated = theirs.postprocess, spec.postprocess
    is_alike = stored_task.KEY in theirs.model.metadata and type(own.postprocess) is type(task)
    if is_alike and isinstance(task, Task) and isinstance(stated, TaskSpec):
        thresholds = {key: value for key, value in task.settings().items() if key in _THRESHOLDS}
        return replace(spec, postprocess=TaskSpec(stated.task, thresholds) | stated)
    return spec
