"""Converting a model: into a user's file, or into the cache for an engine."""

import contextlib
import json
import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from evo._util.atomic import check_writable, replacing
from evo.backends.auto import select_backend
from evo.backends.registry import AUTO
from evo.engine.processors import Processors
from evo.errors import ConfigError, DeviceError, ModelError, warn
from evo.frames.recipe import Preprocess
from evo.graph.metadata import FORMAT_KEY
from evo.models import cache, stored_recipe
from evo.models.lookup import BUILT_IN, ModelReference, find_model
from evo.models.model import Model, open_model
from evo.precision.report import Conversion
from evo.precision.samples import Frames, Samples, sampled
from evo.precision.settings import Settings
from evo.scheduling.machine import read_machine
from evo.tasks.classify import Classify
from evo.tasks.task import Postprocess, Task, as_task


def convert(
    model: ModelReference,
    format: str,
    path: str | os.PathLike[str],
    calibration: Frames | None = None,
    preprocess: Preprocess | None = None,
    postprocess: Postprocess | None = None,
    *,
    pixel_format: str | None = None,
    method: str = Settings.method,
    tolerance: float = Settings.tolerance,
    keep_float: Iterable[str] = (),
    max_frames: int = Settings.max_frames,
    force: bool = False,
) -> Conversion:
    """Write `model` in FP16, BF16 or I8 to `path`, checked against the original, and report on it.

    calibration: typical frames, as a folder, a glob, a video or an iterable. I8 needs them.
    preprocess, postprocess, pixel_format: as for Engine. With Classify or Detect, the check is on
        the answers themselves.
    method: how I8 chooses each tensor's range: minmax, percentile or kl.
    tolerance: the share of answers that may change. Sensitive layers stay in float to meet it.
    keep_float: more layers to leave in float, by name or by glob.
    max_frames: how many frames to sample, across the whole source.
    force: write the model even if it fails the check, which otherwise raises ModelError.
    """
    names = (keep_float,) if isinstance(keep_float, str) else tuple(keep_float or ())
    settings, path = Settings(format, method, tolerance, names, max_frames), Path(path)
    if format == "I8" and calibration is None:
        raise ConfigError("I8 needs calibration: a folder or a video of around 100 typical frames.")
    source, recipe = find_model(model)
    check_writable(path)
    if path.resolve() == source.path.resolve():
        raise ConfigError(f"Writing {path} would overwrite the original model.")
    stages = Processors(source, recipe, preprocess, _task(model, postprocess), pixel_format)
    with _sampled(calibration, source, stages, settings) as samples:
        report = _write(source, stages, samples, settings, read_machine().cores, path, AUTO, force)
    for message in report.warnings:
        warn(message)
    return report


def quantise_for_engine(
    reference: ModelReference,
    source: Model,
    stages: Processors,
    calibration: Frames,
    threads: int,
    backend: str,
) -> Model:
    """An engine's I8 model, cached by the original, the sampled tensors, the task and the backend.

    The tensors stand for both the data and the recipe.
    """
    settings = Settings("I8")
    if (task := _task(reference, stages.postprocess)) is not stages.postprocess:
        stages = Processors(source, None, stages.recipe, task, stages.pixel_format)
    with _sampled(calibration, source, stages, settings) as samples:

        def build(folder: Path) -> None:
            report = _write(
                source, stages, samples, settings, threads, folder / "model.onnx", backend
            )
            (folder / "warnings.json").write_text(json.dumps(report.warnings))

        assert samples
        judged_by = as_task(task).cache_key()
        key = cache.key_of(source.fingerprint, samples.checksums(), judged_by, vars(settings))
        if _runs_natively(source, stages, backend):  # which rounds less, so needs fewer floats
            key = cache.key_of(key, "native")
        folder = cache.entry("quantised", key, build)
    for message in json.loads((folder / "warnings.json").read_bytes()):
        warn(message)
    return open_model(folder / "model.onnx")


def _runs_natively(source: Model, stages: Processors, backend: str) -> bool:
    if backend == AUTO:
        image = stages.preprocessor.image_input if stages.preprocessor else None
        with contextlib.suppress(DeviceError):
            backend = select_backend(replace(source, image_input=image), "FP32").backend
    return backend == "native"


def _task(reference: ModelReference, postprocess: Postprocess | None) -> Postprocess | None:
    built_in = isinstance(reference, str) and reference in BUILT_IN
    return Classify() if built_in and not isinstance(postprocess, Task) else postprocess


def _sampled(
    frames: Frames | None, source: Model, stages: Processors, settings: Settings
) -> contextlib.AbstractContextManager[Samples | None]:
    if frames is None:
        return contextlib.nullcontext()
    return sampled(frames, stages, [spec.name for spec in source.inputs], settings.max_frames)


def _write(
    source: Model,
    stages: Processors,
    samples: Samples | None,
    settings: Settings,
    threads: int,
    path: Path,
    backend: str,
    force: bool = False,
) -> Conversion:
    from evo.precision.converter import Converter

    metadata = {
        **source.metadata,
        FORMAT_KEY: settings.format,
        **stored_recipe.to_metadata(stages.recipe),
    }
    graph, report = Converter(source, stages, samples, settings, threads, metadata, backend).run(
        path
    )
    if report.failure:
        failure = (
            f"The {report.format} model fails its check, with {len(report.float_layers)} of "
            f"{report.layers} layers in float: {report.failure}."
        )
        if not force:
            raise ModelError(
                f"{failure} Nothing was written. Use more typical frames, check the "
                "recipe, or convert with a larger tolerance or with force."
            )
        warn(f"{failure} It was written only because that was forced.")
    try:
        with replacing(path) as partial:
            partial.write_bytes(graph.SerializeToString())
    except OSError as error:
        raise ModelError(f"Cannot write {path}: {error.strerror}.") from None
    return report
