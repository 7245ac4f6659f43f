"""What Evo's own postprocess callables have in common."""

import abc
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from evo._util.tensors import Tensors, TensorSpec
from evo.frames.recipe import Preprocess
from evo.tasks.context import Context

Postprocess = Callable[[Tensors, Context], Any]


class Task(abc.ABC):
    """A postprocess that can be checked against a model before any frame runs."""

    _recipe: Preprocess | None = None
    _reads_pixels = False

    def _stated(self) -> dict[str, Any]:
        """The arguments that would make this task again."""
        return {k: v for k, v in vars(self).items() if not k.startswith("_") and v is not None}

    @abc.abstractmethod
    def _bind(self, outputs: Sequence[TensorSpec], metadata: Mapping[str, str]) -> "Task":
        """A copy for this model, with its labels. Raises ConfigError if the two do not fit."""

    @abc.abstractmethod
    def _identity(self) -> object:
        """As JSON, whatever decides whether two models' answers agree."""

    @abc.abstractmethod
    def __call__(self, outputs: Tensors, context: Context) -> Any: ...
