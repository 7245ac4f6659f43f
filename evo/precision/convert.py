"""Converting a model: into a user's file, or into the cache for an engine."""

import contextlib
import json
import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from evo._util.atomic import check_writable, replacing
from evo.backends.auto import DEFAULT, select_backend
from evo.backends.registry import AUTO
from evo.engine.processors import Processors
from evo.errors import ConfigError, DeviceError, ModelError, warn
from evo.frames.recipe import Preprocess
from evo.graph.metadata import FORMAT_KEY
from evo.models import cache, stored_recipe, stored_task
from evo.models.auto_task import AutoTask, build_task, resolve_auto
from evo.models.lookup import BUILT_IN, ModelReference, find_model
from evo.models.model import Model, open_model
from evo.precision.report import Conversion
from evo.precision.samples import Frames, Samples, sample_frames
from evo.precision.settings import Settings
from evo.scheduling.machine import read_machine
from evo.tasks.task import Postprocess, Task, as_task

if TYPE_CHECKING:
    from onnx import ModelProto


def convert(
    model: ModelReference,
    format: str,
    path: str | os.PathLike[str],
    calibration: Frames | None = None,
    preprocess: Preprocess | None = None,
    postprocess: Postprocess | AutoTask | Literal["auto"] | None = None,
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
    preprocess, postprocess, pixel_format: as for Engine. With a task, the check is on the
        answers themselves. The file remembers the recipe, and any of Evo's own tasks.
    method: how I8 chooses each tensor's range: minmax, percentile or kl.
    tolerance: the share of answers that may change. Sensitive layers stay in float to meet it.
    keep_float: more layers to leave in float, by name or by glob.
    max_frames: how many frames to sample, across the whole source.
    force: write the model even if it fails the check, which otherwise raises ModelError.
    """
    patterns = (keep_float,) if isinstance(keep_float, str) else tuple(keep_float or ())
    settings = Settings(format, method, tolerance, patterns, max_frames)
    path = Path(path)
    if format == "I8" and calibration is None:
        raise ConfigError("I8 needs calibration: a folder or a video of around 100 typical frames.")
    source, recipe = find_model(model)
    check_writable(path)
    if path.resolve() == source.path.resolve():
        raise ConfigError(f"Writing {path} would overwrite the original model.")
    recipe, task = resolve_auto(model, source, recipe, preprocess, postprocess)
    task = _task_for_check(model, task)
    processors = Processors(source, recipe, preprocess, task, pixel_format)
    threads = read_machine().cores
    with _sample_if_given(calibration, source, processors, settings) as samples:
        graph, report = _convert(source, processors, samples, settings, threads, path, AUTO, force)
    _check_opens(graph, source, settings.format)
    _write(graph, path)
    for message in report.warnings:
        warn(message)
    return report


def quantise_for_engine(
    reference: ModelReference,
    source: Model,
    processors: Processors,
    calibration: Frames,
    threads: int,
    backend: str,
) -> Model:
    """Return the I8 version of `source`, converting it unless it is in the cache.

    The cache key covers the original model, the task, the backend and the sampled tensors, which
    reflect both the calibration data and the recipe.
    """
    settings = Settings("I8")
    task = _task_for_check(reference, processors.postprocess)
    if task is not processors.postprocess:
        processors = Processors(source, None, processors.recipe, task, processors.pixel_format)
    with _sample_if_given(calibration, source, processors, settings) as samples:

        def build(folder: Path) -> None:
            path = folder / "model.onnx"
            graph, report = _convert(source, processors, samples, settings, threads, path, backend)
            _write(graph, path)
            (folder / "warnings.json").write_text(json.dumps(report.warnings))

        assert samples
        task_key = as_task(task).cache_key()
        key = cache.key_of(source.fingerprint, samples.checksums(), task_key, vars(settings))
        # The native backend rounds less, so it needs fewer float layers and gets its own entry.
        if _runs_natively(source, processors, backend):
            key = cache.key_of(key, "native")
        folder = cache.entry("quantised", key, build, source.lease)
    for message in json.loads((folder / "warnings.json").read_bytes()):
        warn(message)
    return open_model(folder / "model.onnx")


def _runs_natively(source: Model, processors: Processors, backend: str) -> bool:
    """Return whether `backend` is the native one, or is "auto" and would choose it."""
    if backend == AUTO:
        image = processors.preprocessor.image_input if processors.preprocessor else None
        with contextlib.suppress(DeviceError):
            backend = select_backend(replace(source, image_input=image), "FP32").backend
    return backend == "native"


def _task_for_check(
    reference: ModelReference, postprocess: Postprocess | None
) -> Postprocess | None:
    """Return the postprocess for the accuracy check. Built-in models default to their own task."""
    if isinstance(reference, str) and reference in BUILT_IN and not isinstance(postprocess, Task):
        return build_task(BUILT_IN[reference].task)
    return postprocess


def _sample_if_given(
    frames: Frames | None, source: Model, processors: Processors, settings: Settings
) -> contextlib.AbstractContextManager[Samples | None]:
    if frames is None:
        return contextlib.nullcontext()
    return sample_frames(
        frames, processors, [spec.name for spec in source.inputs], settings.max_frames
    )


def _convert(
    source: Model,
    processors: Processors,
    samples: Samples | None,
    settings: Settings,
    threads: int,
    path: Path,
    backend: str,
    force: bool = False,
) -> tuple["ModelProto", Conversion]:
    """Return the converted graph and its report, unless it fails its check and is not forced."""
    from evo.precision.converter import Converter

    metadata = {
        **source.metadata,
        FORMAT_KEY: settings.format,
        **stored_recipe.to_metadata(processors.recipe),
        **stored_task.to_metadata(processors.postprocess),
    }
    converter = Converter(source, processors, samples, settings, threads, metadata, backend)
    graph, report = converter.run(path)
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
    return graph, report


def _check_opens(graph: "ModelProto", source: Model, format: str) -> None:
    """Raise ModelError unless a file of this graph opens on the backend that all others rely on."""
    from evo.precision.backend_model import BackendModel

    try:
        BackendModel.from_graph(graph, source, format, DEFAULT, threads=1)
    except (ModelError, OSError) as error:
        raise ModelError(
            f"Nothing was written, because the {format} model could not be opened: {error}\n"
            "If the error names a layer, leave that layer in float with keep_float (--keep-float)."
        ) from None


def _write(graph: "ModelProto", path: Path) -> None:
    try:
        with replacing(path) as partial:
            partial.write_bytes(graph.SerializeToString())
    except OSError as error:
        raise ModelError(f"Cannot write {path}: {error.strerror}.") from None
