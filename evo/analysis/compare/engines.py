"""Comparing two engines on the same frames, or two arrays."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import ArrayLike

from evo._util import checks
from evo._util.progress import tracked
from evo._util.tensors import Array
from evo._util.text import listing
from evo.analysis.compare.report import Comparison
from evo.engine.core import EngineCore
from evo.engine.engine import Engine, engine_core
from evo.engine.result import Result
from evo.errors import ConfigError, FrameError
from evo.graph.metadata import FORMAT_KEY
from evo.models.processors import Prepared
from evo.precision.agreement import Agreement
from evo.precision.metrics import Difference
from evo.precision.samples import Frames, iterate_inputs
from evo.tasks.task import as_task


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
        first, second = map(engine_core, (tested, reference))
        return _compare_engines(first, second, frames, layers, difference, required)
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


def _compare_engines(
    tested: EngineCore,
    reference: EngineCore,
    frames: Frames,
    layers: bool | Iterable[str],
    overall: Difference,
    required: float,
) -> Comparison:
    """Run both engines on each frame, and compare their outputs, answers and layers."""
    from evo.analysis.compare.layers import LayerComparer, find_first_divergence

    names = _shared_outputs(tested, reference)
    tested_processors = tested.processors
    reference_processors = reference.processors
    task = as_task(reference_processors.postprocess)
    measure = task.agreement_measure
    if measure != as_task(tested_processors.postprocess).agreement_measure:
        measure = None
    layer_comparer = None
    if layers:
        layer_comparer = LayerComparer(tested, reference, _layer_names(layers), overall)
    outputs = defaultdict[str, Difference](overall.empty_copy)
    answers = Agreement(task)
    count, simulated = 0, False
    for frame in tracked(iterate_inputs(frames), "Comparing"):
        tested_input = tested_processors.prepare(frame)
        reference_input = reference_processors.prepare(frame)
        found = _run_frame(tested, tested_input)
        expected = _run_frame(reference, reference_input)
        count += 1
        simulated = simulated or found.simulated or expected.simulated
        for name in names:
            outputs[name].add(found.outputs[name], expected.outputs[name])
        overall.add(_concatenate(found, names), _concatenate(expected, names))
        if measure:
            answers.add(found.value, expected.value)
        if layer_comparer:
            layer_comparer.add(tested_input.feed, reference_input.feed)
    if not count:
        raise ConfigError("There are no frames to compare the engines on.")

    notes = [*_caveats(tested, overall)]
    if not answers.is_measurable:
        notes.append("The task cannot match these values, so the raw outputs were judged.")
        measure = None
    if measure and not answers.total:
        notes.append("Neither engine gave an answer, so their raw outputs were judged.")
    if measure and answers.total:
        agreement = answers.matched / answers.total
    else:  # with no task, or no box on either side, the worst output decides
        measure = overall.measure
        agreement = min(output.within for output in outputs.values())
    results = layer_comparer.results() if layer_comparer else ()
    mismatched = overall.mismatched or sum(layer.mismatched for layer in results)
    return Comparison(
        passed=agreement >= required and overall.is_valid and not mismatched,
        measure=measure,
        agreement=agreement,
        required=required,
        mismatched=mismatched,
        metrics=overall.metrics(),
        outputs={name: output.metrics() for name, output in outputs.items()},
        frames=count,
        simulated=simulated,
        layers=results,
        suspect=find_first_divergence(results),
        notes=tuple(notes),
    )


def _layer_names(layers: bool | Iterable[str]) -> list[str] | None:
    """Return the tensors that the `layers` argument names, or None for all."""
    if isinstance(layers, bool):
        return None
    return [layers] if isinstance(layers, str) else list(layers)


def _concatenate(result: Result, names: Iterable[str]) -> Array:
    return np.concatenate([result.outputs[name].ravel() for name in names])


def _caveats(tested: EngineCore, overall: Difference) -> Iterator[str]:
    """Yield notes on what this comparison could not show."""
    in_fp16 = "FP16" in (tested.spec.descriptor.format, tested.model.metadata.get(FORMAT_KEY))
    if in_fp16 and tested.least_precise_device.name == "CPU":
        yield "The CPU computes FP16 in FP32, so no overflow could show; try FP16:GPU as well."
    if tested.spec.tiles:
        yield "Answers include what the tiles found. Outputs and layers are the whole picture's."
    if not overall.is_valid and not overall.mismatched:
        yield "No output is finite on either side."


def _run_frame(engine: EngineCore, prepared: Prepared) -> Result:
    """Run one frame. Outputs that are not finite skip the task, so that they can be reported."""
    result = engine.run_raw(prepared.feed)
    outputs = engine.processors.drop_filler(result.outputs, prepared)
    result = dataclasses.replace(result, outputs=outputs)
    has_task = as_task(engine.processors.postprocess).agreement_measure
    if not (has_task and all(np.isfinite(output).all() for output in result.outputs.values())):
        return result
    if engine.spec.tiles and prepared.frame:
        return dataclasses.replace(result, value=engine.executor.run(prepared.frame).value)
    return dataclasses.replace(result, value=engine.processors.value(result.outputs, prepared))


def _shared_outputs(tested: EngineCore, reference: EngineCore) -> list[str]:
    """Return the names of the numeric outputs, after checking that the engines have the same."""
    names = [[spec.name for spec in engine.model.outputs] for engine in (tested, reference)]
    if sorted(names[0]) != sorted(names[1]):
        raise ConfigError(
            f"The engines' outputs differ: {listing(names[0], 'and')} against "
            f"{listing(names[1], 'and')}."
        )
    if numeric := [spec.name for spec in reference.model.outputs if spec.dtype.kind in "biuf"]:
        return numeric
    raise ConfigError("The model has no output of numbers to compare.")
