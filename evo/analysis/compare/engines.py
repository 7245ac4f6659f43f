"""Comparing two engines on the same frames, or two arrays."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import ArrayLike

from evo._util import checks
from evo._util.progress import tracked
from evo._util.text import listing
from evo.analysis.compare.report import Comparison
from evo.engine.engine import Engine, engine_core
from evo.engine.processors import Prepared
from evo.engine.result import Result
from evo.errors import ConfigError, FrameError
from evo.graph.metadata import FORMAT_KEY
from evo.precision.agreement import Agreement, measure_of
from evo.precision.metrics import Difference
from evo.precision.samples import Frames, iterate_inputs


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
    passed = difference.within >= required and difference.is_valid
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
    from evo.analysis.compare.layers import Layers, first_suspect

    names = _shared_outputs(tested, reference)
    measure = measure_of(engine_core(reference).processors.postprocess)
    measure = measure if measure == measure_of(engine_core(tested).processors.postprocess) else None
    chosen = None if isinstance(layers, bool) else [layers] if isinstance(layers, str) else layers
    inner = Layers(tested, reference, chosen, overall) if layers else None
    outputs, answers = defaultdict[str, Difference](overall.empty_copy), Agreement()
    count, simulated = 0, False
    for x in tracked(iterate_inputs(frames), "Comparing"):
        ours, theirs = (
            engine_core(tested).processors.prepare(x),
            engine_core(reference).processors.prepare(x),
        )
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
        agreement >= required and overall.is_valid and not mismatched,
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
    in_fp16 = "FP16" in (tested.plan.format, engine_core(tested).model.metadata.get(FORMAT_KEY))
    if in_fp16 and engine_core(tested).least_precise_device.name == "CPU":
        yield "The CPU computes FP16 in FP32, so no overflow could show; try FP16:GPU as well."
    if not overall.is_valid and not overall.mismatched:
        yield "No output is finite on either side."


def _raw(engine: Engine, prepared: Prepared) -> Result:
    """A result whose task is skipped if its outputs are not finite: that is a finding here."""
    stages = engine_core(engine).processors
    result = engine_core(engine).run_raw(prepared.feed)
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
