"""Choosing the one output that a task reads, among several."""

from collections.abc import Callable, Sequence

from evo._util.options import task_argument
from evo._util.tensors import Tensors, TensorSpec
from evo._util.text import listing, unknown
from evo.errors import ConfigError


def check_output_name(name: object) -> str | None:
    """Return a task's `output` argument, or raise ConfigError if it is not a name."""
    if not isinstance(name, str | None):
        raise ConfigError(f"output must be the name of one of the model's outputs, not {name!r}")
    return name


def specs_of(outputs: Tensors) -> list[TensorSpec]:
    """Describe arrays as a model's outputs, for a task that is called without an engine."""
    return [TensorSpec(name, array.shape, array.dtype) for name, array in outputs.items()]


def choose_output(
    outputs: Sequence[TensorSpec],
    name: str | None,
    needs: str,
    fits: Callable[[TensorSpec], bool],
    preferences: Sequence[Callable[[TensorSpec], bool]] = (),
) -> TensorSpec:
    """Return the output called `name`, or else the only one that fits.

    Each preference in turn narrows down several that fit. `needs` begins the ConfigError for none.
    """
    if name is not None:
        names = [spec.name for spec in outputs]
        if name not in names:
            raise ConfigError(f"The task names an {unknown('output', name, names)}")
        outputs = [outputs[names.index(name)]]
    candidates = [spec for spec in outputs if spec.dtype.kind not in "OSU" and fits(spec)]
    if not candidates:
        raise ConfigError(f"{needs}; this model gives {listing(outputs, 'and')}.")
    for is_preferred in preferences:
        candidates = list(filter(is_preferred, candidates)) or candidates
    if len(candidates) > 1:
        first = candidates[0].name
        raise ConfigError(
            f"{needs}, which could be {listing(candidates)}. Name one, as in "
            f"{task_argument('output', first)}."
        )
    return candidates[0]
