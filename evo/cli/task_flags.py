"""Chooses a command's task from its flags, its config and the model's own files."""

import inspect
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from evo.engine.processors import Processors
from evo.errors import ConfigError, EvoError, EvoWarning, warn
from evo.frames.recipe import Preprocess, given_fields
from evo.models import stored_recipe
from evo.models.auto_task import AutoTask, build_task, describe_model, resolve_auto
from evo.models.description import Description
from evo.models.lookup import ModelReference, find_model
from evo.tasks.classify import Classify
from evo.tasks.registry import AUTO, NONE, task_class
from evo.tasks.task import Task

_THRESHOLDS = ("top", "score", "iou", "classes")
_PIXEL_VALUES = {"scale", "mean", "std"}

Stages = tuple[Preprocess | None, Task | AutoTask | None]


def choose_stages(arguments: Mapping[str, Any], flags: Mapping[str, Any]) -> Stages:
    """Return Engine's `preprocess` and `postprocess`, given its other arguments and the flags."""
    name, settings = _named_task(flags), _settings(flags)
    preprocess, configured = arguments.get("preprocess"), arguments.get("postprocess")
    declined = flags.get("classify") is False and not settings
    if name == AUTO or (name is None and isinstance(configured, AutoTask) and not declined):
        earlier = configured.settings if isinstance(configured, AutoTask) else {}
        return preprocess, AutoTask({**earlier, **settings})
    if declined and name is None and not _is_other_than_classify(configured):
        name = NONE
    if name is None and "postprocess" in arguments:
        if configured is not None:
            return preprocess, _refine(configured, settings)
        if not settings:  # the config says task = "none"
            return preprocess, None
    if name == NONE and settings:
        raise ConfigError(f"--{min(settings)} does not go with --task none.")
    kind = None if name in (None, NONE) else task_class(name, Path.cwd())
    if isinstance(configured, Task) and type(configured) is kind:
        return preprocess, _refine(configured, settings)
    own = _OwnFiles(arguments["model"], preprocess, settings)
    if name is None:
        return own.default_stages()
    return own.stages_for(kind)


def share_thresholds(first: dict[str, Any], second: dict[str, Any]) -> None:
    """Give two engines' automatic tasks the same thresholds, which a converted file may store."""
    if not all(isinstance(engine["postprocess"], AutoTask) for engine in (first, second)):
        return
    tables = []
    for engine in first, second:
        found = describe_model(engine["model"], find_model(engine["model"])[0])
        tables.append(found.task if found and found.task else {})
    if tables[0].get("task") == tables[1].get("task"):
        stored = {key: table[key] for table in tables for key in _THRESHOLDS if key in table}
        for engine in first, second:
            engine["postprocess"] = AutoTask({**stored, **engine["postprocess"].settings})


def lend_stored_stages(lender: Mapping[str, Any], borrower: dict[str, Any]) -> None:
    """Give a model that has no recipe or task the ones that a converted model has stored."""
    if borrower["preprocess"] or borrower["postprocess"] or find_model(borrower["model"])[1]:
        return
    model, recipe = find_model(lender["model"])
    if stored_recipe.KEY in model.metadata:
        stages = resolve_auto(lender["model"], model, recipe, None, lender["postprocess"])
        borrower["preprocess"], borrower["postprocess"] = stages
        warn(f"{borrower['model']} has no recipe, so it runs as {lender['model']} does.")


class _OwnFiles:
    """What a model's own files offer a command that was not told `--task auto`.

    Files that cannot be used are no error here, because the command may need no task.
    """

    def __init__(
        self, reference: ModelReference, preprocess: Preprocess | None, settings: dict[str, Any]
    ) -> None:
        self.preprocess, self.settings = preprocess, settings
        self.found: Description | None = None
        self.table: Mapping[str, Any] | None = None  # the task, if it fits the model
        self.recipe: Preprocess | None = None
        self.problem: EvoError | None = None
        model, recipe = find_model(reference)
        self.has_stored_recipe = recipe is not None
        labels = {"labels": settings["labels"]} if "labels" in settings else {}
        try:
            self.found = describe_model(reference, model)
            if not self.found:
                return
            self.recipe = self.found.recipe
            if "labels" not in inspect.signature(self._own_class() or Classify).parameters:
                labels = {}
            recipe, task = resolve_auto(reference, model, recipe, preprocess, AutoTask(labels))
            with warnings.catch_warnings(action="ignore", category=EvoWarning):  # the engine warns
                self.recipe = Processors(model, recipe, preprocess, task, None).recipe
            self.table = self.found.task
        except EvoError as error:
            self.problem = error

    def default_stages(self) -> Stages:
        """Return the stages for a command that names no task."""
        own_class = self._own_class()
        if self.table and own_class:
            _check_settings(own_class, self.settings)
            self._warn_of_added_fit()
            return self._own_stages()
        if not self.settings:
            if self.problem:
                warn(f"The model runs without a task. {self.problem}")
            return self.preprocess, None
        # Without a task of the model's own, --top and --labels ask for Classify.
        unexpected = self.settings.keys() - {"top", "labels"}
        if self.problem and (unexpected or self.preprocess is None):
            raise self.problem
        if unexpected:
            raise ConfigError(f"--{min(unexpected)} needs --detect DECODER.")
        return self.stages_for(Classify)

    def stages_for(self, kind: type[Task] | None) -> Stages:
        """Return the stages for a task that the flags name, or for none."""
        if kind:
            _check_settings(kind, self.settings)
        if self.table and kind is self._own_class():
            decoder = self.table.get("decoder")
            if self.settings.get("decoder", decoder) == decoder:
                return self._own_stages()
        task = _construct(kind, self.settings) if kind else None
        # Another decoder brings its own recipe, and the user's pixel values are a whole one.
        if self.recipe and "decoder" not in self.settings and not self._states_pixel_values():
            return self.recipe | self.preprocess, task
        return self.preprocess, task

    def _own_stages(self) -> Stages:
        """Return the stages that use the model's own task."""
        assert self.found
        assert self.table
        if self.found.recipe and self._states_pixel_values():
            warn(
                f"The recipe from {self.found.source} is not used, because scale, mean or std is "
                "given. With --task auto, they override only their own fields."
            )
            return self.preprocess, build_task({**self.table, **self.settings})
        return self.preprocess, AutoTask(self.settings)

    def _warn_of_added_fit(self) -> None:
        """Warn if the model's task changes the fit of what the user may mean as a whole recipe."""
        given = given_fields(self.preprocess).keys() if self.preprocess else set()
        if "fit" in given or not given & {"color", *_PIXEL_VALUES} or self.has_stored_recipe:
            return
        is_replaced = self.found and self.found.recipe and self._states_pixel_values()
        if self.recipe and self.recipe.fit not in (None, "stretch") and not is_replaced:
            warn(
                f"The model's own task adds fit={self.recipe.fit} to your preprocessing, which "
                "also changes its raw outputs. Give --fit to choose."
            )

    def _own_class(self) -> type[Task] | None:
        return task_class(self.found.task["task"]) if self.found and self.found.task else None

    def _states_pixel_values(self) -> bool:
        return bool(self.preprocess and given_fields(self.preprocess).keys() & _PIXEL_VALUES)


def _named_task(flags: Mapping[str, Any]) -> str | None:
    """Return the task that --task, --classify or --detect names, if one does."""
    if "detect" in flags and (flags.get("classify") or "top" in flags):
        raise ConfigError("--classify and --top do not go with --detect.")
    implied = "detect" if "detect" in flags else "classify" if flags.get("classify") else None
    name: str | None = flags["task"].strip() if "task" in flags else implied
    if implied and name != implied:
        raise ConfigError(f"--{implied} does not go with --task {name}.")
    return name


def _settings(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Return the flags that are arguments of a task's constructor."""
    settings = {name: flags[name] for name in (*_THRESHOLDS, "labels") if name in flags}
    if "classes" in settings:
        settings["classes"] = [name.strip() for name in settings["classes"].split(",")]
    if "labels" in settings:
        settings["labels"] = Path(settings["labels"]).absolute()  # Ray's actors start elsewhere
    if "detect" in flags:
        settings["decoder"] = flags["detect"]
    return settings


def _is_other_than_classify(configured: object) -> bool:
    return isinstance(configured, Task) and type(configured) is not Classify


def _check_settings(kind: type[Task], settings: Mapping[str, Any]) -> None:
    """Raise ConfigError for a flag that the task's constructor does not take."""
    unexpected = settings.keys() - inspect.signature(kind).parameters.keys()
    if unexpected and kind is Classify:
        raise ConfigError(f"--{min(unexpected)} needs --detect DECODER.")
    if unexpected:
        raise ConfigError(
            f"--{min(unexpected)} does not apply to {kind.__name__}; --task NAME chooses another."
        )


def _construct(kind: type[Task], settings: Mapping[str, Any]) -> Task:
    """Build a task from flags, or say how to give an argument that it needs."""
    for name, parameter in inspect.signature(kind).parameters.items():
        is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if parameter.default is parameter.empty and not is_variadic and name not in settings:
            how = "--detect DECODER" if name == "decoder" else "it in a config's postprocess table"
            raise ConfigError(f"{kind.__name__} needs its {name}; give {how}.")
    return kind(**settings)


def _refine(task: Task, settings: Mapping[str, Any]) -> Task:
    """Return a config's task, with the flags overriding its arguments."""
    _check_settings(type(task), settings)
    return type(task)(**{**task.settings(), **settings}) if settings else task
