"""Image classification: from a row of class scores to the most likely labels."""

import copy
import math
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from evo._util import checks
from evo._util.tensors import Array, Tensors
from evo._util.text import listing
from evo.errors import ConfigError, FrameError
from evo.tasks import drawing
from evo.tasks.context import Context
from evo.tasks.labels import Labels, check_label_count, embedded_labels, label_of, read_labels
from evo.tasks.task import Matches, ModelInfo, Task, is_list_of

if TYPE_CHECKING:
    import pyarrow as pa


class Prediction(NamedTuple):
    """One class and its probability."""

    class_id: int
    label: str
    score: float

    def draw(self, canvas: drawing.Canvas) -> None:
        """Write the label and score in the picture's corner."""
        canvas.draw_text(drawing.caption(self.label, self.score), self.class_id)


class Classify(Task):
    """Returns the `top` most likely classes as Predictions, best first.

    `labels` is a list, or a text file with one label per line. By default the labels come from
    the model's metadata, or else are the class numbers.
    """

    reads_pixels = False
    agreement_measure = "top-1 agreement"

    def __init__(self, top: int = 5, labels: Labels | None = None) -> None:
        self.top = checks.whole("top", top, least=1)
        self.labels = read_labels(labels)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(top={self.top})"

    def __call__(self, outputs: Tensors, context: Context | None = None) -> list[Prediction]:
        name, output = next(iter(outputs.items()))
        if output.size < 2 or output.size != max(output.shape):
            raise FrameError(
                f"Classify takes one row of two or more scores; {name!r} is {output.shape}."
            )
        check_label_count(self.labels, output.size, FrameError)
        if not np.isfinite(output.max()):
            raise FrameError(f"The output {name!r} holds NaN or infinity, so it ranks nothing.")
        scores = _to_probabilities(output.ravel().astype(np.float64))
        best = np.argsort(-scores, kind="stable")[: self.top].tolist()
        return [
            Prediction(class_id, label_of(class_id, self.labels), float(scores[class_id]))
            for class_id in best
        ]

    def bind(self, model: ModelInfo) -> Self:
        """Check that the model gives one row of scores, and return a copy with its labels."""
        outputs = model.outputs
        sizes = [size for size in (outputs[0].shape or ())[1:] if isinstance(size, int)]
        class_count = max(sizes, default=1)
        if len(outputs) != 1 or math.prod(sizes) != class_count:
            raise ConfigError(
                "Classify needs a model with one output, a row of class scores; this one gives "
                f"{listing(outputs, 'and')}."
            )
        bound = copy.copy(self)
        if bound.labels is None:
            bound.labels = embedded_labels(model.metadata)
        if class_count > 1:
            check_label_count(bound.labels, class_count, ConfigError)
        return bound

    def arrow_type(self) -> "pa.DataType | None":
        import pyarrow as pa

        return pa.list_(
            pa.struct({"class_id": pa.int64(), "label": pa.string(), "score": pa.float64()})
        )

    def match(self, value: Any, reference: Any) -> Matches | None:
        """Count one match if the most likely class is the same."""
        if not (is_list_of(value, Prediction) and is_list_of(reference, Prediction)):
            return None  # a subclass returns something else
        same = bool(value and reference) and value[0].class_id == reference[0].class_id
        return Matches(int(same), len(value[:1]), len(reference[:1]))

    def cache_key(self) -> Any:
        return "classify" if type(self) is Classify else super().cache_key()


def _to_probabilities(scores: Array) -> Array:
    """Apply softmax, unless the model has applied it already."""
    if scores.min() >= 0 and abs(scores.sum() - 1) < 0.02:
        return scores
    weights: Array = np.exp(scores - scores.max())
    return weights / float(weights.sum())
