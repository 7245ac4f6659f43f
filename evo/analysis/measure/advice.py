"""What follows from a profile's figures. Pure functions."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from evo._util.text import duration, with_simulation

_CLEAR = 1.1  # a smaller gain could be noise


class Trial(NamedTuple):
    """An engine with one setting changed."""

    flag: str
    finding: str  # what it means if the change turns out faster
    fps: float
    latency: float | None = None  # seconds
    modelled: float | None = None  # a predicted gain, which takes the place of the measured one


def advise(
    stages: Mapping[str, float], base: Trial, trials: Sequence[Trial], simulated: bool
) -> Iterator[str]:
    yield from _host_stages(stages)
    where = with_simulation(simulated)
    for trial in sorted(trials, key=lambda each: -each.fps):
        if trial.modelled and trial.modelled >= _CLEAR:
            yield f"{trial.finding}: {trial.flag} is modelled at {trial.modelled:.2f}x the speed."
        if not trial.modelled and (gain := trial.fps / base.fps) >= _CLEAR:
            yield f"{trial.finding}: {trial.flag} gave {gain:.2f}x the frames a second{where}."
        if trial.latency and base.latency and base.latency / trial.latency >= _CLEAR:
            yield (
                f"For one frame at a time, {trial.flag} took {duration(trial.latency)}, against "
                f"{duration(base.latency)}{where}."
            )


def _host_stages(stages: Mapping[str, float]) -> Iterator[str]:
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
