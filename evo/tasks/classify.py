"""Class scores to ranked labels."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from evo._util import checks
from evo._util.tensors import Array, Tensors, TensorSpec
from evo._util.text import listing
from evo.errors import ConfigError, FrameError
from evo.tasks.context import Context
from evo.tasks.labels import Labels, count_mismatch, embedded_labels, label_of, read_labels
from evo.tasks.task import Task


class Prediction(NamedTuple):
    class_id: int
    label: str
    score: float


class Classify(Task):
    """Gives the `top` classes, best first, with their probabilities.

    `labels` is a list, or a text file with one a line. Without it they come from the model, and
    failing that are the class numbers.
    """

    def __init__(self, top: int = 5, labels: Labels | None = None) -> None:
        self.top = checks.whole("top", top, least=1)
        self.labels = read_labels(labels)

    def __repr__(self) -> str:
        return f"Classify(top={self.top})"

    def __call__(self, outputs: Tensors, context: Context | None = None) -> list[Prediction]:
        name, output = next(iter(outputs.items()))
        if output.size < 2 or output.size != max(output.shape):
            raise FrameError(
                f"Classify takes one row of two or more scores; {name!r} is {output.shape}."
            )
        if problem := count_mismatch(self.labels, output.size):
            raise FrameError(problem)
        if not np.isfinite(output.max()):
            raise FrameError(f"The output {name!r} holds NaN or infinity, so it ranks nothing.")
        scores = _probabilities(output.ravel().astype(np.float64))
        best = np.argsort(-scores, kind="stable")[: self.top].tolist()
        return [Prediction(n, label_of(n, self.labels), float(scores[n])) for n in best]

    def _identity(self) -> object:
        return "classify"

    def _bind(self, outputs: Sequence[TensorSpec], metadata: Mapping[str, str]) -> "Classify":
        sizes = [size for size in (outputs[0].shape or ())[1:] if isinstance(size, int)]
        if len(outputs) != 1 or math.prod(sizes) != max(sizes, default=1):
            raise ConfigError(
                "Classify needs a model with one output, a row of class scores; this one gives "
                f"{listing(outputs, 'and')}."
            )
        labels = embedded_labels(metadata) if self.labels is None else self.labels
        if max(sizes, default=1) > 1 and (problem := count_mismatch(labels, max(sizes))):
            raise ConfigError(problem)
        return Classify(self.top, labels)


def _probabilities(scores: Array) -> Array:
    """Softmax, unless the model has applied it already."""
    if scores.min() >= 0 and abs(scores.sum() - 1) < 0.02:
        return scores
    weights: Array = np.exp(scores - scores.max())
    return weights / float(weights.sum())
