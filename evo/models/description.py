"""What a model's own files say about how to use it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from evo.frames.recipe import Preprocess

USER = "the user"
"""The source of a field that an argument, a config or a flag states."""


@dataclass(frozen=True)
class Description:
    """A model's task and recipe, and where they were found.

    task: a table as in a config, such as {"task": "classify"}, or None with a `task_problem`.
    recipe: None if the files state none, or if there is a `recipe_problem`.
    recipe_problem: why Evo cannot follow the preprocessing that the files describe.
    recipe_source: where the recipe was found, if not in `source`.
    """

    source: str
    task: Mapping[str, Any] | None
    recipe: Preprocess | None = None
    task_problem: str | None = None
    recipe_problem: str | None = None
    recipe_source: str | None = None
