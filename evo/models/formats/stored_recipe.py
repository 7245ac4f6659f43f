"""The recipe that a converted model carries in its metadata.

Users keep these files, so every version of the entry has to stay readable.
"""

import json

from evo.errors import ConfigError, ModelError
from evo.frames.recipe import Preprocess, given_fields
from evo.models.model import Model

KEY, VERSION = "evo.preprocess", 1


def to_metadata(recipe: Preprocess | None) -> dict[str, str]:
    """Return the metadata that stores a recipe, which is empty if there is none."""
    return {KEY: json.dumps({"version": VERSION, "fields": given_fields(recipe)})} if recipe else {}


def read(model: Model) -> Preprocess | None:
    """Return the recipe in a model's metadata, or None if it has none."""
    if KEY not in model.metadata:
        return None
    try:
        stored = json.loads(model.metadata[KEY])
        if stored["version"] > VERSION:
            raise ModelError(f"{model.path} was converted by a later Evo; upgrade to open it.")
        return Preprocess(**stored["fields"])
    except (ValueError, KeyError, TypeError, ConfigError) as error:
        raise ModelError(f"The {KEY} entry in {model.path} is damaged: {error}") from None
