"""Decides what a command compiles ahead of its frames, and when it compiles nothing."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from evo.analysis.predict.deployment import Shapes, input_shapes
from evo.backends.registry import AUTO, DEFAULT
from evo.backends.selection.auto import COMPILE_FAILED, is_cached
from evo.backends.sizes.runner import NARROW_FORMATS
from evo.engine.hosted import HostedEngine
from evo.engine.spec import EngineSpec
from evo.errors import ConfigError, DeviceError, warn
from evo.frames.frame import Frame
from evo.frames.preprocessor import Preprocessor
from evo.frames.recipe import Preprocess
from evo.models.model import Model

# Compiling costs a few seconds and a few frames. Even the slowest models need more to gain from it.
FEW_FRAMES = 32


def for_few_frames(spec: EngineSpec, model: Model) -> EngineSpec:
    """Return a spec that compiles nothing as it opens, unless the answers would then differ."""
    format = spec.for_model(model).descriptor.format
    compiles = spec.backend == AUTO and model.expected_shapes() and format not in NARROW_FORMATS
    return (
        replace(spec, backend=DEFAULT) if compiles and not is_cached(model, format, AUTO) else spec
    )


def compile_for_sizes(
    engine: HostedEngine, sizes: Sequence[tuple[int, int]], shapes: Shapes, is_alone: bool
) -> None:
    """Compile for pictures of these widths and heights, and for tensors of these shapes.

    Raises DeviceError if the compiler fails, where an engine would go on without it.
    """
    _require_no_failure(engine)
    model, has_recipe = engine.model, engine.resolved.preprocessor is not None
    is_size_known = model.expected_shapes() is not None
    for width, height in () if is_size_known else sizes:
        recipe = Preprocess(width=width, height=height)
        picture = Frame(np.zeros((height, width, 3), np.uint8), "rgb")
        engine.prepare(
            picture if has_recipe else Preprocessor(recipe, model.inputs).feed(picture)[0]
        )
        _require_no_failure(engine)
    if shapes:
        stated = input_shapes(model.inputs, shapes)
        engine.prepare(
            {each.name: np.zeros(stated[each.name], each.dtype) for each in model.inputs}
        )
        _require_no_failure(engine)
    if not (is_size_known or sizes or shapes):
        problem = (
            f"The input of {model.path.name} has no fixed size, so nothing is compiled. Give the "
            "pictures' size, as in --size 1920x1080, or the tensors' with --shape."
        )
        if is_alone:
            raise ConfigError(problem)
        warn(problem)


def _require_no_failure(engine: HostedEngine) -> None:
    for device in engine.plan.devices:
        for note in device.notes:
            if COMPILE_FAILED in note:
                raise DeviceError(note)
