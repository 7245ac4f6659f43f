"""The workload of the commands that measure speed: bench, profile and tune."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from evo._util import checks
from evo._util.options import as_given
from evo._util.tensors import Tensors, random_tensor
from evo.analysis.predict.deployment import input_shapes
from evo.cli.arguments import parse_shapes, source_arguments
from evo.cli.engines import open_engine
from evo.cli.inputs import Inputs
from evo.cli.options import SOURCES, Flags
from evo.cli.unused_flags import warn_unused
from evo.engine.hosted import HostedEngine
from evo.engine.plan import Plan
from evo.engine.spec import EngineSetSpec
from evo.errors import ConfigError, FrameError
from evo.frames.frame import Frame
from evo.models.processors import Input

_PREPARED_INPUTS = 4


@dataclass(frozen=True)
class Workload:
    """An engine's plan, with sample inputs held in memory."""

    plan: Plan
    frames: list[Frame]
    decode_seconds: float  # the mean seconds that reading one took
    inputs: Sequence[Input]  # the frames or, without any, random tensors

    @classmethod
    def load(
        cls,
        spec: EngineSetSpec,
        patterns: list[str],
        flags: Flags,
        seconds: float,
        limit: int,
        shapes: list[str] | None = None,
    ) -> Self:
        """Read up to `limit` frames, and open the engine once to check it and get its plan."""
        checks.positive("seconds", seconds, 10**6)
        if patterns and shapes:
            raise ConfigError(
                "--shape sizes random tensors; for pictures, use --width and --height."
            )
        if spec.only.tiles and not patterns:
            raise ConfigError(
                f"With {as_given('tiles')}, the speed depends on the pictures' size; give an image "
                "or a video."
            )
        sources = Inputs(patterns, source_arguments(flags))
        frames, decode_seconds = sources.sample(limit)
        if not (sources.videos or sources.cameras):
            warn_unused(flags, SOURCES.flags, "no input is a video or a camera")
        if patterns and not frames:
            raise FrameError("The inputs hold no frame.")
        with contextlib.ExitStack() as stack:
            engine = open_engine(spec, stack, for_images=bool(frames))  # also fills the cache
            inputs: Sequence[Input] = frames or [
                _random_input(engine, shapes, seed) for seed in range(4)
            ]
            for x in inputs[:_PREPARED_INPUTS]:  # so that what is timed is what would come to run
                engine.prepare(x)
            return cls(engine.plan, frames, decode_seconds, inputs)


def _random_input(engine: HostedEngine, shapes: list[str] | None, seed: int) -> Tensors:
    """Make input tensors: a preprocessed random picture if possible, or else noise."""
    preprocessor, random = engine.processors.preprocessor, np.random.default_rng(seed)
    if preprocessor and not shapes:
        pixels = random.integers(0, 256, (*preprocessor.size[::-1], 3), np.uint8)
        return engine.processors.prepare(Frame(pixels, "rgb")).feed
    sizes = input_shapes(engine.inputs, parse_shapes(shapes))
    return {spec.name: random_tensor(spec, sizes[spec.name], seed) for spec in engine.inputs}
