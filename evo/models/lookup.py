"""Finds a model by its path, its built-in name or its hf:// reference."""

import os
from pathlib import Path

from evo import cache
from evo._util.text import closest, listing
from evo.errors import ModelError
from evo.models import hub, other_formats
from evo.models.builtin import BUILT_IN
from evo.models.model import Model, open_model
from evo.models.spec import ModelReference


def is_file_reference(reference: ModelReference) -> bool:
    """Whether a reference is a path, and not a built-in name or an hf:// reference."""
    return not isinstance(reference, str) or not (
        reference in BUILT_IN or reference.startswith("hf://")
    )


def find_model(reference: ModelReference) -> Model:
    """Open the model that a reference names."""
    name = os.fspath(reference)
    while_opening = cache.Lease()  # the model then keeps its download in the cache
    if not is_file_reference(reference):
        if name in BUILT_IN:
            path = BUILT_IN[name].fetch(while_opening)
            return open_model(path, cache.recorded_checksum(path))
        name = str(hub.fetch(name, while_opening))
    if not os.path.exists(name):  # noqa: PTH110  (Path.exists raises on some names)
        if Path(name).suffix:
            raise ModelError(f"The model {name} does not exist.")
        match = closest(Path(name).name, BUILT_IN)
        hint = f"Did you mean {match!r}?" if match else f"Use {listing(BUILT_IN)}, or a path."
        raise ModelError(f"The model {name} does not exist as a file or a built-in. {hint}")
    try:
        return open_model(Path(name))
    except ModelError:
        if advice := other_formats.advice(name):
            raise ModelError(advice) from None
        raise
