"""Built-in models, and finding any model by its reference."""

import os
from pathlib import Path

from evo._util.text import closest, listing
from evo.errors import ModelError
from evo.frames.recipe import Preprocess
from evo.models import cache, hub, stored_recipe
from evo.models.builtin import BUILT_IN
from evo.models.model import Model, open_model

__all__ = ["BUILT_IN", "ModelReference", "find_model", "is_file_reference", "stored_recipe"]

ModelReference = str | os.PathLike[str]


def is_file_reference(reference: ModelReference) -> bool:
    return not isinstance(reference, str) or not (
        reference in BUILT_IN or reference.startswith("hf://")
    )


def find_model(reference: ModelReference) -> tuple[Model, Preprocess | None]:
    """The model at a path, a built-in name or an hf:// reference, and its recipe if it has one."""
    if not isinstance(reference, str | os.PathLike):
        raise ModelError(
            f"A model is a path, a built-in name or an hf:// reference, not {reference!r:.60}."
        )
    name = os.fspath(reference)
    if not is_file_reference(reference):
        if name in BUILT_IN:
            path = BUILT_IN[name].fetch()
            return open_model(path, cache.noted_checksum(path)), BUILT_IN[name].recipe
        name = str(hub.fetch(name))
    if not os.path.exists(name):  # noqa: PTH110  (Path.exists raises on some names)
        if Path(name).suffix:
            raise ModelError(f"The model {name} does not exist.")
        match = closest(Path(name).name, BUILT_IN)
        hint = f"Did you mean {match!r}?" if match else f"Use {listing(BUILT_IN)}, or a path."
        raise ModelError(f"The model {name} does not exist as a file or a built-in. {hint}")
    model = open_model(Path(name))
    return model, stored_recipe.read(model)
