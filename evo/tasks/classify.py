"""Image classification: from a row of class scores to the most likely labels."""

import copy
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from evo._util import checks
from evo._util.tensors import Array, OutputFacts, Tensors, TensorSpec
from evo.errors import ConfigError, EvoError, FrameError
from evo.tasks import drawing
from evo.tasks.context import Context
from evo.tasks.labels import (
    Labels,
    check_label_count,
    embedded_labels,
    fit_labels,
    label_of,
    read_labels,
)
from evo.tasks.outputs import check_output_name, choose_output, specs_of
from evo.tasks.task import Matches, ModelInfo, Task, is_list_of, records_arguments

if TYPE_CHECKING:
    import pyarrow as pa

ACTIVATIONS = ("auto", "softmax", "sigmoid", "none")
_SCORE_NAMES = ("logits", "scores", "probs", "probabilities", "predictions")


class Prediction(NamedTuple):
    """One class and its probability, or one value of a regression."""

    class_id: int
    label: str
    score: float

    def draw(self, canvas: drawing.Canvas) -> None:
        """Write the label and score in the picture's corner."""
        canvas.draw_text(drawing.caption(self.label, self.score), self.class_id)


class Classify(Task):
    """Returns the `top` most likely classes as Predictions, best first.

    labels: a list, or a file of labels. By default they come from the model's metadata, or else
        are the class numbers.
    activation: what makes probabilities of the scores: softmax, sigmoid or none. "auto" decides
        once, from the end of the model's graph. It leaves integers and the output of a Softmax or a
        Sigmoid as they are, undoes LogSoftmax, and otherwise applies softmax, or a sigmoid to a
        single score. Where the graph hides its end, scores that sum to 1 are left alone.
    output: the name of the output that holds the scores, if Evo cannot tell which it is.
    """

    reads_pixels = False
    agreement_measure: str | None = "top-1 agreement"

    # Defaults for a subclass whose constructor sets only `top` and `labels`.
    activation = "auto"
    output: str | None = None
    _name: str | None = None
    _facts: OutputFacts | None = None

    @records_arguments
    def __init__(
        self,
        top: int = 5,
        labels: Labels | None = None,
        activation: str = "auto",
        *,
        output: str | None = None,
    ) -> None:
        self.top = checks.whole_number("top", top, least=1)
        self.labels = read_labels(labels)
        self.activation = checks.choice("activation", activation, ACTIVATIONS)
        self.output = check_output_name(output)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(top={self.top})"

    def __call__(self, outputs: Tensors, context: Context | None = None) -> list[Prediction]:
        name = self._find_scores(outputs)
        output = outputs[name]
        if not output.size or output.size != max(output.shape, default=1):
            raise FrameError(f"Classify takes one row of scores; {name!r} is {output.shape}.")
        _check_labels(self.labels, output.size, FrameError)
        if not np.isfinite(output.max()):
            raise FrameError(f"The output {name!r} holds NaN or infinity, so it ranks nothing.")
        real = self._facts.real_values(output) if self._facts else output
        scores = _ACTIVATE[self._choose_activation(output)](real.ravel().astype(np.float64))
        if scores.size == 1 and len(self.labels or ()) == 2:
            scores = np.array([1 - scores[0], scores[0]])
        best = np.argsort(-scores, kind="stable")[: self.top].tolist()
        return [
            Prediction(class_id, label_of(class_id, self.labels), float(scores[class_id]))
            for class_id in best
        ]

    def bind(self, model: ModelInfo) -> Self:
        """Return a copy that knows the model's row of scores, its activation and its labels."""
        bound = copy.copy(self)
        Classify._read_model(bound, model)
        return bound

    def _read_model(self, model: ModelInfo) -> None:
        if self.labels is None:
            self.labels = embedded_labels(model.metadata)
        spec = self._choose_output(model)
        self._name, self._facts = spec.name, model.output_facts.get(spec.name)
        if _class_count(spec) > 1:
            self.labels = fit_labels(self.labels, _class_count(spec))
            _check_labels(self.labels, _class_count(spec), ConfigError)
        is_activated = self._facts and self._facts.activation
        is_regression = self.activation == "none" and spec.dtype.kind == "f" and not is_activated
        if is_regression or len(self.labels or ()) == 1:
            self.agreement_measure = None  # the best class says nothing of such values

    def _choose_output(self, model: ModelInfo) -> TensorSpec:
        """Return the row of class scores, ignoring such outputs as features or the best class."""
        activated = {name for name, facts in model.output_facts.items() if facts.activation}
        return choose_output(
            model.outputs,
            self.output,
            "Classify needs one output that is a row of class scores",
            lambda spec: math.prod(_fixed_sizes(spec)) == _class_count(spec),
            [
                lambda spec: spec.dtype.kind == "f" or _class_count(spec) > 1,
                lambda spec: _class_count(spec) == len(self.labels or ()),
                lambda spec: spec.name.lower() in _SCORE_NAMES,
                lambda spec: spec.name in activated,
            ],
        )

    def _find_scores(self, outputs: Tensors) -> str:
        """Return the name of the scores, also among outputs that no engine has described."""
        if self._name is not None and self._name in outputs:
            return self._name
        first, scores = next(iter(outputs.items()))
        is_row = 1 < scores.size == max(scores.shape)
        fits_labels = self.labels is None or len(self.labels) == scores.size
        if self.output is None and (len(outputs) == 1 or (is_row and fits_labels)):
            return first
        return self._choose_output(ModelInfo(specs_of(outputs))).name

    def _choose_activation(self, output: Array) -> str:
        """Return the activation, from the graph and the output's type and size if it is "auto"."""
        if self.activation != "auto":
            return self.activation
        if self._facts and self._facts.activation:
            return "exp" if self._facts.activation == "log-softmax" else "none"
        if output.dtype.kind in "biu":
            return "none"
        if output.size == 1:
            return "sigmoid"
        # Without an engine there is no graph to ask.
        is_unknown = self._facts is None or self._facts.is_opaque
        if is_unknown and output.min() >= 0 and abs(output.sum(dtype=float) - 1) < 0.02:
            return "none"
        return "softmax"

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
        is_plain = type(self) is Classify and self.output is None and self.activation == "auto"
        return "classify" if is_plain else super().cache_key()


def _fixed_sizes(spec: TensorSpec) -> list[int]:
    return [size for size in (spec.shape or ())[1:] if isinstance(size, int)]


def _class_count(spec: TensorSpec) -> int:
    """Return the length of a row of scores, or 1 if the model does not declare it."""
    return max(_fixed_sizes(spec), default=1)


def _check_labels(labels: tuple[str, ...] | None, count: int, error: type[EvoError]) -> None:
    """Check the number of labels. A single score may have two: for no, and for yes."""
    if not (count == 1 and len(labels or ()) == 2):
        check_label_count(labels, count, error)


def _softmax(scores: Array) -> Array:
    weights: Array = np.exp(scores - scores.max())
    return weights / float(weights.sum())


def _sigmoid(scores: Array) -> Array:
    probabilities: Array = np.exp(-np.logaddexp(0, -scores))
    return probabilities


_ACTIVATE: dict[str, Callable[[Array], Array]] = {
    "softmax": _softmax,
    "sigmoid": _sigmoid,
    "exp": np.exp,
    "none": np.asarray,
}
