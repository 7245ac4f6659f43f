"""Turns the measurements of `evo profile` into advice."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from evo._util.text import duration, with_simulation

_MIN_GAIN = 1.1  # a smaller gain could be noise


class Trial(NamedTuple):
    """The measured speed of an engine with one setting changed."""

    flag: str  # the command-line option that makes the change
    finding: str  # what it means if the change turns out faster
    fps: float
    latency: float | None = None  # seconds
    modelled: float | None = None  # a predicted gain, which takes the place of the measured one


def advise(
    stages: Mapping[str, float], base: Trial, trials: Sequence[Trial], simulated: bool
) -> Iterator[str]:
    """Yield a sentence for a bottleneck outside the model, and for each clearly faster trial."""
    yield from _advise_on_host_stages(stages)
    where = with_simulation(simulated)
    for trial in sorted(trials, key=lambda trial: -trial.fps):
        if trial.modelled and trial.modelled >= _MIN_GAIN:
            yield f"{trial.finding}: {trial.flag} is modelled at {trial.modelled:.2f}x the speed."
        gain = trial.fps / base.fps
        if not trial.modelled and gain >= _MIN_GAIN:
            yield f"{trial.finding}: {trial.flag} gave {gain:.2f}x the frames a second{where}."
        if trial.latency and base.latency and base.latency / trial.latency >= _MIN_GAIN:
            yield (
                f"For one frame at a time, {trial.flag} took {duration(trial.latency)}, against "
                f"{duration(base.latency)}{where}."
            )


def _advise_on_host_stages(stages: Mapping[str, float]) -> Iterator[str]:
    """Yield a remedy if decoding, preprocessing or postprocessing is the slowest stage."""
    remedies = {
        "decode": ("Decoding", "use smaller pictures, or a camera's lower-resolution stream"),
        "preprocess": ("Preprocessing", "use smaller pictures, or a cheaper --interpolation"),
        "postprocess": ("Postprocessing", "keep fewer answers, by --score, --classes or --top"),
    }
    slowest = max(stages, key=lambda stage: stages[stage])
    if slowest in remedies:
        name, remedy = remedies[slowest]
        yield (
            f"{name} is the bottleneck, at {duration(stages[slowest])} a frame against "
            f"{duration(stages['inference'])} of inference: {remedy}."
        )
