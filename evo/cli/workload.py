"""What the commands that measure run: an engine's arguments, and inputs held in memory."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from evo._util import checks
from evo._util.tensors import Tensors, noise
from evo.analysis.predict.deployment import input_shapes
from evo.cli.arguments import (
    engine_arguments,
    model_and_inputs,
    open_engine,
    require_recipe,
    shapes_of,
    source_arguments,
)
from evo.cli.inputs import Inputs
from evo.engine.engine import Engine, engine_core
from evo.engine.plan import Plan
from evo.engine.processors import Input
from evo.errors import ConfigError, FrameError
from evo.frames.frame import Frame


@dataclass(frozen=True)
class Workload:
    arguments: dict[str, Any]
    plan: Plan
    frames: list[Frame]
    decoding: float  # the mean seconds that reading one took
    inputs: Sequence[Input]  # the frames or, without any, random tensors

    @classmethod
    def of(
        cls,
        words: list[str] | None,
        flags: Mapping[str, Any],
        seconds: float,
        limit: int,
        shapes: list[str] | None = None,
    ) -> Self:
        checks.positive("seconds", seconds, 10**6)
        model, patterns = model_and_inputs(words or [], flags)
        if patterns and shapes:
            raise ConfigError(
                "--shape sizes random tensors; for pictures, use --width and --height."
            )
        frames, decoding = Inputs(patterns, source_arguments(flags)).sample(limit)
        if patterns and not frames:
            raise FrameError("The inputs hold no frame.")
        with open_engine(model, flags) as engine:  # which also fills the cache
            if frames:
                require_recipe(engine)
            inputs: Sequence[Input] = frames or [_noise(engine, shapes, n) for n in range(4)]
            return cls(engine_arguments(model, flags), engine.plan, frames, decoding, inputs)


def _noise(engine: Engine, shapes: list[str] | None, seed: int) -> Tensors:
    preprocessor, random = engine_core(engine).processors.preprocessor, np.random.default_rng(seed)
    if preprocessor and not shapes:
        pixels = random.integers(0, 256, (*preprocessor.size[::-1], 3), np.uint8)
        return engine_core(engine).processors.prepare(Frame(pixels, "rgb")).feed
    sizes = input_shapes(engine.inputs, shapes_of(shapes))
    return {x.name: noise(x, sizes[x.name], seed) for x in engine.inputs}
