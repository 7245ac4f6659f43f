"""Settles each field of a model's recipe, by the rule in resolve.py."""

from evo._util.options import advice, as_given, to_give
from evo._util.text import listing
from evo.errors import ConfigError, warn
from evo.frames.preprocessor import takes_gray
from evo.frames.recipe import CROP_FITS, FREE_SIZE_FITS, Preprocess, given_fields, to_gray
from evo.models.description import USER, Description
from evo.models.model import Model
from evo.tasks.decoders.fitting import suggest_task
from evo.tasks.task import ModelInfo

# What the user must state in place of files that Evo cannot follow.
_FIT_AND_PIXEL_VALUES = ("fit", "mean", "std")
_NEEDS_FIT = {
    "anchor": ("letterbox",),
    "pad": ("letterbox",),
    "crop_fraction": CROP_FITS,
    "short_side": FREE_SIZE_FITS,
    "long_side": FREE_SIZE_FITS,
    "multiple_of": FREE_SIZE_FITS,
    "rounding": CROP_FITS + FREE_SIZE_FITS,
}


def resolve_recipe(
    stated: Preprocess | None,
    files: Description | None,
    usual: Preprocess | None,
    model: Model,
    name: str,
) -> tuple[Preprocess, dict[str, str]]:
    """Return the recipe and the source of each field. Raise ConfigError if nothing states one."""
    if files and files.recipe_problem:
        _check_replaces(stated, files, name)
    layers = {"the task's usual recipe": usual}
    if files:
        layers[files.recipe_source or files.source] = files.recipe
    if not (stated or any(layers.values())):
        raise ConfigError(_no_recipe_message(model))

    recipe = Preprocess()
    for layer in layers.values():
        recipe |= layer
    if any(layers.values()) and takes_gray(model.inputs, (recipe | stated).layout):
        recipe = to_gray(recipe)
    recipe |= stated
    if stated:
        _warn_of_unused_fields(stated, recipe)
    layers[USER] = stated
    sources = dict.fromkeys(given_fields(recipe), "the model's input")
    for source, layer in layers.items():
        sources |= dict.fromkeys(given_fields(layer) if layer else (), source)
    return recipe, sources


def _check_replaces(stated: Preprocess | None, files: Description, name: str) -> None:
    """Raise ConfigError unless the user states all that a default would otherwise guess."""
    given = given_fields(stated) if stated else {}
    if missing := [field for field in _FIT_AND_PIXEL_VALUES if field not in given]:
        options = listing([advice(field, to_give(field)) for field in missing], "and")
        raise ConfigError(
            f"The recipe of {name} cannot be taken from {files.source}: {files.recipe_problem}. "
            f"State the fit and the pixel values yourself: give {options}"
            f"{advice(' in preprocess=', '', ' in preprocess')}, and the scale too if it is not "
            "1/255."
        )


def _warn_of_unused_fields(stated: Preprocess, recipe: Preprocess) -> None:
    for field, fits in _NEEDS_FIT.items():
        if getattr(stated, field) is not None and recipe.fit not in fits:
            warn(f"{as_given(field)} has no effect without {to_give('fit', fits[0])}.")
    if recipe.fit in FREE_SIZE_FITS and (stated.width or stated.height):
        warn(
            f"{as_given('width')} and {as_given('height')} have no effect with "
            f"{to_give('fit', recipe.fit)}; set {to_give('short_side')} or {to_give('fit')}."
        )


def _no_recipe_message(model: Model) -> str:
    problem = "This model has no known recipe, and a guessed one would give wrong answers silently."
    info = ModelInfo(model.outputs, model.inputs, model.metadata)
    if suggestion := suggest_task(info, needs_recipe=True):
        return f"{problem}{suggestion} That brings its family's recipe."
    how = advice(
        "Pass preprocess=evo.Preprocess(...) with the scale, mean and colour order that the model "
        "was trained with; evo.Preprocess() alone is RGB from 0 to 1.",
        "Say how it was trained, with --color, --scale, --mean and --std, and what it gives with "
        "--task.",
        "Say how it was trained, with color, scale, mean and std in preprocess, and what it gives "
        "with postprocess.",
    )
    return f"{problem} {how} For a Hugging Face export, put its JSON files beside it."
