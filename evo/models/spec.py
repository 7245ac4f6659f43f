"""What the user states about a model. `resolve` adds what the model's own files state."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from evo.errors import ConfigError, ModelError
from evo.frames.recipe import Preprocess

if TYPE_CHECKING:
    from evo.tasks.task import Postprocess, Task

ModelReference = str | os.PathLike[str]


@dataclass(frozen=True)
class TaskSpec:
    """A task as a config or flags give it, and those of its arguments that they state.

    task: its class, "none" for no task, or "auto" for the model's own. None also means the model's
        own, but is no error if the model has none.
    """

    task: "type[Task] | Literal['auto', 'none'] | None" = None
    settings: Mapping[str, Any] = field(default_factory=dict)

    def __or__(self, other: "TaskSpec") -> "TaskSpec":
        """Return this, overridden by what `other` states. Another task starts afresh."""
        if other.task in (None, self.task):
            return TaskSpec(self.task, {**self.settings, **other.settings})
        return other


@dataclass(frozen=True, eq=False)
class ModelSpec:
    """A model, and how to get from a picture to its input and from its outputs to a value."""

    model: ModelReference
    preprocess: Preprocess | None = None
    postprocess: "Postprocess | TaskSpec | None" = None
    pixel_format: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.model, str | os.PathLike):
            raise ModelError(
                f"A model is a path, a built-in name or an hf:// reference, not {self.model!r:.60}."
            )
        if not isinstance(self.preprocess, Preprocess | None):
            raise ConfigError(f"preprocess must be an evo.Preprocess, not {self.preprocess!r:.60}")
        task = self.postprocess
        if isinstance(task, type) or not (isinstance(task, TaskSpec | None) or callable(task)):
            raise ConfigError(
                'postprocess must be "auto", a function of (outputs, context), or an instance '
                f"such as evo.Classify(), not {task!r:.60}"
            )


def read_postprocess(
    argument: "Postprocess | TaskSpec | Literal['auto', 'none'] | None",
) -> "Postprocess | TaskSpec | None":
    """Return a `postprocess=` argument as a spec holds it."""
    is_name = isinstance(argument, str) and argument in ("auto", "none")
    return TaskSpec(argument) if is_name else argument  # type: ignore[arg-type, return-value]
