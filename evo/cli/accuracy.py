"""`evo eval`: opens each model in each format, scores it, and times it."""

import contextlib
import dataclasses
import json
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from evo._util.text import counted, escape_unprintable, with_simulation
from evo._util.timing import measure_interleaved
from evo.analysis.accuracy.evaluate import list_images, read_truth, score, scored_task
from evo.analysis.accuracy.report import Evaluation, metrics_table
from evo.analysis.measure.timing import run_load
from evo.cli.console import print_text
from evo.cli.engines import open_engines, read_engines
from evo.cli.options import Flags
from evo.engine.hosted import HostedEngine
from evo.engine.spec import EngineSetSpec
from evo.errors import ConfigError
from evo.frames.frame import Frame
from evo.frames.images import is_image
from evo.models.resolve import resolve
from evo.tasks.classify import Classify

_TIMED_IMAGES, _ROUNDS, _ROUND_S = 8, 3, 0.5


def read_candidates(models: Sequence[str], flags: Flags, formats: str | None) -> EngineSetSpec:
    """Return an engine for each model, or each of a config's, in each of the formats."""
    if stray := [model for model in models if is_image(Path(model))]:
        raise ConfigError(
            f"{stray[0]} is no model. Give the images as a folder, or a glob in quotes."
        )
    sets = [read_engines(model, flags) for model in dict.fromkeys(models) or [None]]
    engines = sets[0].engines
    if models:
        engines = {
            model: each.only for model, each in zip(dict.fromkeys(models), sets, strict=True)
        }
    if formats:
        names = dict.fromkeys(name.strip().upper() for name in formats.split(","))
        engines = {
            f"{name} {format}": spec.overridden(
                sets[0].runtime, devices=f"{format}:{str(spec.descriptor).partition(':')[2]}"
            )
            for name, spec in engines.items()
            for format in names
        }
    return dataclasses.replace(sets[0], engines=engines)


def print_accuracy(
    candidates: EngineSetSpec, images: str, truth: Path, per_class: bool, as_json: bool
) -> bool:
    """Print each engine's accuracy and speed, and return whether every image gave an answer."""
    tasks = []
    for name, spec in candidates.engines.items():
        with candidates.errors_of(name):
            model = resolve(spec)
            if model.postprocess is None and model.why_no_task:
                raise ConfigError(model.why_no_task)
            tasks.append(scored_task(model.postprocess))
    if len({isinstance(task, Classify) for task in tasks}) > 1:
        raise ConfigError("Classifiers and models that find objects need different labels.")
    labelled = read_truth(truth, list_images(images), tasks[0])  # before anything is compiled
    with contextlib.ExitStack() as stack:
        engines = open_engines(candidates, stack, for_images=True)
        reports = {name: score(engine, labelled) for name, engine in engines.items()}
        speeds = _measure_speeds(engines, reports, list(labelled.objects))
        simulated = {name: any(d.simulated for d in e.devices) for name, e in engines.items()}
        devices = {name: str(engine.spec.devices) for name, engine in engines.items()}
    if as_json:
        rows = [
            {"model": name, "devices": devices[name], **dataclasses.asdict(report)}
            | {"fps": speeds[name], "simulated": simulated[name]}
            for name, report in reports.items()
        ]
        print(json.dumps({"results": rows}))
    else:
        fps = {name: f"{speeds[name]:,.1f}{with_simulation(simulated[name])}" for name in reports}
        metrics = {name: report.metrics for name, report in reports.items()}
        print_text(metrics_table("model", metrics, **{"devices": devices, "frames a second": fps}))
        for name, report in reports.items() if per_class else ():
            print_text(f"\n{escape_unprintable(name)}:\n{metrics_table('class', report.classes)}")
        notes = dict.fromkeys(note for report in reports.values() for note in report.notes)
        print_text(f"\nAccuracy is in per cent, on {counted(len(labelled.objects), 'image')}.")
        for note in notes:
            print_text(escape_unprintable(note))
    return not any(report.failed for report in reports.values())


def _measure_speeds(
    engines: Mapping[str, HostedEngine], reports: Mapping[str, Evaluation], paths: Sequence[Path]
) -> dict[str, float]:
    """Return frames a second on a few decoded images, with each task's own thresholds."""

    def fps(engine: HostedEngine, frames: Sequence[Frame]) -> float:
        return run_load([engine], frames, _ROUND_S).fps

    measures = {}
    for name, engine in engines.items():
        good = [path for path in paths if str(path) not in reports[name].failed][:_TIMED_IMAGES]
        measures[name] = partial(fps, engine, [*map(engine.processors.read_image, good)])
    return measure_interleaved(measures, _ROUNDS)
