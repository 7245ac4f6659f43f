"""Comparing two engines on the same frames, or two arrays."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import ArrayLike

from evo import checks
from evo.analysis.comparison import Comparison
from evo.engine import Engine
from evo.errors import ConfigError, FrameError
from evo.models.model import FORMAT_KEY
from evo.precision.agreement import Agreement, measure_of
from evo.precision.metrics import Difference
from evo.precision.samples import Frames, inputs_of
from evo.progress import tracked
from evo.result import Result
from evo.stages import Prepared
from evo.text import listing


def compare(
    tested: Engine | ArrayLike,
    reference: Engine | ArrayLike,
    frames: Frames | None = None,
    layers: bool | Iterable[str] = False,
    *,
    threshold: float = 0.01,
    relative: bool = False,
    required: float = 0.95,
) -> Comparison:
    """Compare two Engines on `frames` (a folder, a glob, a video or an iterable), or two arrays.

    Engines that classify or detect are judged by their answers. Anything else is judged by the
    share of elements whose difference, absolute or `relative`, is within `threshold`. Either must
    reach `required`. `layers` is True for every inner tensor as well, or a list of their names.
    """
    difference = Difference(checks.number("threshold", threshold, least=0), relative)
    checks.number("required", required, 0, 1)
    if isinstance(tested, Engine) and isinstance(reference, Engine) and frames is not None:
        return _engines(tested, reference, frames, layers, difference, required)
    if isinstance(tested, Engine) or isinstance(reference, Engine) or frames is not None or layers:
        raise ConfigError("compare takes two Engines and their frames, or two arrays alone.")
    try:
        difference.add(np.asarray(tested), np.asarray(reference))
    except ValueError as error:
        raise FrameError(f"compare takes arrays of numbers: {error}") from None
    if not difference.elements:
        raise FrameError("The arrays are empty, so there is nothing to compare.")
    passed = difference.within >= required and difference.sound
    return Comparison(
        passed,
        difference.measure,
        difference.within,
        required,
        difference.mismatched,
        difference.metrics(),
    )


def _engines(
    tested: Engine,
    reference: Engine,
    frames: Frames,
    layers: bool | Iterable[str],
    overall: Difference,
    required: float,
) -> Comparison:
    from evo.analysis.layers import Layers, first_suspect

    names = _shared_outputs(tested, reference)
    measure = measure_of(reference._stages.postprocess)
    measure = measure if measure == measure_of(tested._stages.postprocess) else None
    chosen = None if isinstance(layers, bool) else [layers] if isinstance(layers, str) else layers
    inner = Layers(tested, reference, chosen, overall) if layers else None
    outputs, answers = defaultdict[str, Difference](overall.fresh), Agreement()
    count, simulated = 0, False
    for x in tracked(inputs_of(frames), "Comparing"):
        ours, theirs = tested._stages.prepare(x), reference._stages.prepare(x)
        found, expected = _raw(tested, ours), _raw(reference, theirs)
        count, simulated = count + 1, simulated or found.simulated or expected.simulated
        for name in names:
            outputs[name].add(found.outputs[name], expected.outputs[name])
        overall.add(
            *(np.concatenate([r.outputs[n].ravel() for n in names]) for r in (found, expected))
        )
        if measure:
            answers.add(found.value or [], expected.value or [])
        if inner:
            inner.add(ours.feed, theirs.feed)
    if not count:
        raise ConfigError("There are no frames to compare the engines on.")

    notes = [*_caveats(tested, overall)]
    if measure and not answers.total:
        notes.append("Neither engine gave an answer, so their raw outputs were judged.")
    if measure and answers.total:
        agreement = answers.matched / answers.total
    else:  # with no task, or no box on either side, the worst output decides
        measure, agreement = overall.measure, min(each.within for each in outputs.values())
    results = inner.results() if inner else ()
    mismatched = overall.mismatched or sum(layer.mismatched for layer in results)
    return Comparison(
        agreement >= required and overall.sound and not mismatched,
        measure,
        agreement,
        required,
        mismatched,
        overall.metrics(),
        {name: each.metrics() for name, each in outputs.items()},
        count,
        simulated,
        results,
        first_suspect(results),
        tuple(notes),
    )


def _caveats(tested: Engine, overall: Difference) -> Iterator[str]:
    in_fp16 = "FP16" in (tested.plan.format, tested._model.metadata.get(FORMAT_KEY))
    if in_fp16 and tested._least_precise().name == "CPU":
        yield "The CPU computes FP16 in FP32, so no overflow could show; try FP16:GPU as well."
    if not overall.sound and not overall.mismatched:
        yield "No output is finite on either side."


def _raw(engine: Engine, prepared: Prepared) -> Result:
    """A result whose task is skipped if its outputs are not finite: that is a finding here."""
    stages = engine._stages
    result = engine._flights.run(prepared.feed, raw_on=engine._least_precise())
    if measure_of(stages.postprocess) and all(
        np.isfinite(v).all() for v in result.outputs.values()
    ):
        return dataclasses.replace(result, value=stages.value(result.outputs, prepared))
    return result


def _shared_outputs(tested: Engine, reference: Engine) -> list[str]:
    names = [[spec.name for spec in engine.outputs] for engine in (tested, reference)]
    if sorted(names[0]) != sorted(names[1]):
        raise ConfigError(
            f"The engines' outputs differ: {listing(names[0], 'and')} against "
            f"{listing(names[1], 'and')}."
        )
    if numeric := [spec.name for spec in reference.outputs if spec.dtype.kind in "biuf"]:
        return numeric
    raise ConfigError("The model has no output of numbers to compare.")
