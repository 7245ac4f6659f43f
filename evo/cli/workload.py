"""What the commands that measure run: an engine's arguments, and frames held in memory."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from evo import checks
from evo.cli.arguments import (
    engine_arguments,
    model_and_inputs,
    open_engine,
    require_recipe,
    source_arguments,
)
from evo.cli.inputs import Inputs
from evo.errors import ConfigError
from evo.frames.frame import Frame

_FRAMES = 32


@dataclass(frozen=True)
class Workload:
    arguments: dict[str, Any]
    frames: list[Frame]
    decoding: float  # the mean seconds that reading one took

    @classmethod
    def of(
        cls, words: list[str], flags: Mapping[str, Any], seconds: float, needs_input: bool = False
    ) -> Self:
        checks.positive("seconds", seconds, 10**6)
        model, inputs = model_and_inputs(words, flags)
        frames, decoding = Inputs(inputs, source_arguments(flags)).sample(_FRAMES)
        if not frames and (inputs or needs_input):
            raise ConfigError("Give at least one image or video after the model.")
        arguments = engine_arguments(model, flags)
        if frames:
            with open_engine(model, flags) as engine:
                require_recipe(engine)
        return cls(arguments, frames, decoding)
