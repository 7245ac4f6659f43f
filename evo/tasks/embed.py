"""Embeddings: one vector for a picture, to search or to compare by."""

import copy
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from evo._util import checks
from evo._util.options import task_argument
from evo._util.tensors import Array, OutputFacts, Tensors, TensorSpec
from evo.errors import ConfigError, FrameError
from evo.tasks.context import Context
from evo.tasks.outputs import check_output_name, choose_output, specs_of
from evo.tasks.task import Matches, ModelInfo, Task, records_arguments

if TYPE_CHECKING:
    import pyarrow as pa

POOLINGS = ("first", "mean", "none")
_HIDDEN_STATE = "last_hidden_state"
_PREFERRED = ("image_embeds", "embedding", "embeddings", "pooler_output", "features", _HIDDEN_STATE)
_SIMILARITY_STEPS = 10_000  # matches are counted, so a similarity is so many parts of this


class Embed(Task):
    """Returns a picture's embedding as a float32 vector, of length 1 if `normalize` is set.

    output: the name of the model's output, if Evo cannot tell which it is.
    pooling: how the tokens in Hugging Face's `last_hidden_state` become one vector: the "first",
        which is a class token, or their "mean". With "none", tokens are refused. A feature map
        always gives its mean.
    """

    reads_pixels = False
    agreement_measure = "cosine similarity"

    @records_arguments
    def __init__(
        self, output: str | None = None, normalize: bool = True, *, pooling: str = "first"
    ) -> None:
        if not isinstance(normalize, bool):
            raise ConfigError(f"normalize must be true or false, not {normalize!r}")
        self.output = check_output_name(output)
        self.normalize = normalize
        self.pooling = checks.choice("pooling", pooling, POOLINGS)
        self._name: str | None = None
        self._facts = OutputFacts()

    def __repr__(self) -> str:
        return f"{type(self).__name__}(output={self.output!r}, normalize={self.normalize})"

    def __call__(self, outputs: Tensors, context: Context | None = None) -> Array:
        name = self._name or self._choose_output(specs_of(outputs))
        output = self._facts.real_values(outputs[name])
        if name == _HIDDEN_STATE and output.ndim > 2:
            output = self._pool(output)
        if output.size < 2 or output.size != max(output.shape):
            raise FrameError(f"Embed takes one vector; {name!r} is {outputs[name].shape}.")
        vector: Array = output.ravel().astype(np.float64)
        length = np.linalg.norm(vector)
        if not np.isfinite(length):
            raise FrameError(f"The output {name!r} holds NaN or infinity.")
        if self.normalize:
            if not length:
                raise FrameError(f"The output {name!r} is all zeros, so it cannot be normalised.")
            vector /= length
        return vector.astype(np.float32)

    def _pool(self, hidden: Array) -> Array:
        """Return one vector for each picture, of its tokens or its feature map."""
        if hidden.ndim == 3 and self.pooling == "none":
            raise FrameError(_unpooled_message())
        if hidden.ndim == 3 and self.pooling == "first":
            return hidden[:, 0]
        mean: Array = hidden.mean(axis=1 if hidden.ndim == 3 else (2, 3), dtype=float)
        return mean

    def bind(self, model: ModelInfo) -> Self:
        """Return a copy that knows which output holds the embedding."""
        bound = copy.copy(self)
        Embed._read_model(bound, model)
        return bound

    def _read_model(self, model: ModelInfo) -> None:
        self._name = self._choose_output(model.outputs)
        self._facts = model.output_facts.get(self._name, OutputFacts())
        shape = next(spec.shape for spec in model.outputs if spec.name == self._name) or ()
        if self._name == _HIDDEN_STATE and len(shape) == 3 and self.pooling == "none":
            raise ConfigError(_unpooled_message())

    def _choose_output(self, outputs: Sequence[TensorSpec]) -> str:
        preferences = [lambda spec, name=name: spec.name == name for name in _PREFERRED]
        needs = "Embed needs an output that is one vector"
        return choose_output(outputs, self.output, needs, _holds_vector, preferences).name

    def to_json(self, value: Any) -> Any:
        """Return the shortest decimals that read back as the same float32 values."""
        if not _is_vector(value):
            return super().to_json(value)
        return value.astype(str).astype(float).tolist()

    def arrow_type(self) -> "pa.DataType | None":
        import pyarrow as pa

        return pa.list_(pa.float32())

    def describe(self, data: Any) -> str:
        if not (isinstance(data, list) and all(isinstance(item, float) for item in data)):
            return super().describe(data)
        first = ", ".join(f"{number:.3f}" for number in data[:4])
        return f"{len(data)} numbers: {first}{', ...' if len(data) > 4 else ''}"

    def match(self, value: Any, reference: Any) -> Matches | None:
        """Count the cosine similarity of two vectors, or 0 if it is negative."""
        if not (_is_vector(value) and _is_vector(reference) and value.size == reference.size):
            return None
        value, reference = value.astype(np.float64), reference.astype(np.float64)
        lengths = np.linalg.norm(value) * np.linalg.norm(reference)
        cosine = float(value @ reference / lengths if lengths else (value == reference).all())
        matched = round(max(cosine, 0) * _SIMILARITY_STEPS)
        return Matches(matched, _SIMILARITY_STEPS, _SIMILARITY_STEPS, error=max(1 - cosine, 0))


def _unpooled_message() -> str:
    how = task_argument("pooling", "mean")
    return (
        "This model gives tokens, and Evo cannot pool them as its own library does. Export it with "
        f"its pooler_output, or choose their mean or the first of them, as in {how}."
    )


def _holds_vector(spec: TensorSpec) -> bool:
    """Return whether an output's declared shape allows one vector for a picture."""
    if spec.shape is None or (spec.name == _HIDDEN_STATE and len(spec.shape) in (3, 4)):
        return True
    sizes = [size for size in spec.shape[1:] or spec.shape if size != 1]
    return bool(sizes) and sum(isinstance(size, int) for size in sizes) <= 1


def _is_vector(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype.kind == "f"
