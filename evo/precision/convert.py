"""Converting a model: into a user's file, or into the cache for an engine."""

import contextlib
import json
import os
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from evo import cache
from evo._util.atomic import check_writable, replacing
from evo._util.options import advice, to_give
from evo.backends.registry import AUTO, DEFAULT
from evo.backends.selection.auto import load_on_cpu, without_falling_back
from evo.errors import ConfigError, DeviceError, ModelError, warn
from evo.frames.recipe import Preprocess
from evo.graph.metadata import FORMAT_KEY
from evo.models.builtin import BUILT_IN
from evo.models.formats import stored_recipe, stored_task
from evo.models.model import Model, open_model
from evo.models.processors import Processors
from evo.models.resolve import ResolvedModel, resolve
from evo.models.spec import ModelReference, ModelSpec, TaskSpec, read_postprocess
from evo.precision.progress import logging_progress
from evo.precision.report import Conversion
from evo.precision.samples import Frames, Samples, sample_frames
from evo.precision.settings import BY_ROW, Settings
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
    postprocess: Postprocess | Literal["auto"] | None = None,
    *,
    pixel_format: str | None = None,
    method: str = Settings.method,
    tolerance: float = Settings.tolerance,
    keep_float: Iterable[str] = (),
    max_frames: int = Settings.max_frames,
    force: bool = False,
) -> Conversion:
    """Write `model` in FP16, BF16 or I8 to `path`, checked against the original, and report on it.

    calibration: typical frames, as a folder, a glob, a video or an iterable. I8 needs them,
        unless the model is mostly matrix products. Without them, nothing is checked.
    preprocess, postprocess, pixel_format: as for Engine. With a task, the check is on the
        answers themselves. The file remembers the recipe, and any of Evo's own tasks.
    method: how I8 chooses each tensor's range: minmax, percentile or kl. With rows, each row
        gets its range as the model runs, which is also what happens without calibration.
    tolerance: the share of answers that may change. Sensitive layers stay in float to meet it.
    keep_float: more layers to leave in float, by name or by glob.
    max_frames: how many frames to sample, across the whole source.
    force: write the model even if it fails the check, which otherwise raises ModelError.
    """
    patterns = (keep_float,) if isinstance(keep_float, str) else tuple(keep_float or ())
    settings = Settings(format, method, tolerance, patterns, max_frames)
    spec = ModelSpec(model, preprocess, read_postprocess(postprocess), pixel_format)
    return convert_to_file(spec, Path(path), calibration, settings, force)


def convert_to_file(
    spec: ModelSpec, path: Path, calibration: Frames | None, settings: Settings, force: bool
) -> Conversion:
    """Do what `convert` does, from checked settings."""
    source = _with_task_for_check(spec, resolve(spec))
    if settings.format == "I8" and calibration is None and not _needs_no_calibration(source.model):
        raise ConfigError(
            "I8 needs calibration, as this model is not mostly matrix products: give "
            f"{to_give('calibration')} a folder or a video of around 100 typical frames."
        )
    check_writable(path)
    if path.resolve() == source.model.path.resolve():
        raise ConfigError(f"Writing {path} would overwrite the original model.")
    with _converting(calibration, source, settings) as samples:
        graph, report = _convert(source, samples, settings, read_machine().cores, path, AUTO, force)
    _check_opens(graph, source.model, settings.format)
    _write(graph, path)
    for message in report.warnings:
        warn(message)
    return report


def quantise_for_engine(
    spec: ModelSpec, source: ResolvedModel, calibration: Frames | None, threads: int, backend: str
) -> Model:
    """Return the I8 version of `source`, converting it unless it is in the cache.

    The cache key covers the original model, the task, the backend and the sampled tensors, which
    reflect both the calibration data and the recipe.
    """
    if calibration is None:
        return _quantise_by_row(spec, source, threads, backend)
    settings, source = Settings("I8"), _with_task_for_check(spec, source)
    model = source.model
    with _converting(calibration, source, settings) as samples:

        def build(backend: str, folder: Path) -> None:
            path = folder / "model.onnx"
            graph, report = _convert(source, samples, settings, threads, path, backend)
            _write(graph, path)
            (folder / "warnings.json").write_text(json.dumps(report.warnings))

        assert samples
        task_key = as_task(source.postprocess).cache_key()
        key = cache.key_of(model.fingerprint, samples.checksums(), task_key, vars(settings))
        try:
            with without_falling_back():
                # The native backend rounds less, so it needs fewer float layers and its own entry.
                own_key = cache.key_of(key, "native") if _runs_natively(model, backend) else key
                folder = cache.entry("quantised", own_key, partial(build, backend), model.lease)
        except DeviceError:  # which may pass, so the next opening tries again
            folder = cache.entry("quantised", key, partial(build, DEFAULT), model.lease)
    for message in json.loads((folder / "warnings.json").read_bytes()):
        warn(message)
    return open_model(folder / "model.onnx")


def _quantise_by_row(spec: ModelSpec, source: ResolvedModel, threads: int, backend: str) -> Model:
    """Return the I8 version that needs no frames, or raise ModelError if there is none."""
    settings, model = Settings("I8", BY_ROW), source.model

    def refusal(reason: str) -> ModelError:
        return ModelError(
            f"I8 needs a quantised model, and {os.fspath(spec.model)} is not one. Give "
            f"{to_give('calibration')} a folder or a video of around 100 typical frames, or make "
            f"one with `evo convert`. {reason}"
        )

    def build(folder: Path) -> None:
        if not _needs_no_calibration(model):
            raise refusal("Only a model that is mostly matrix products needs neither.")
        path = folder / "model.onnx"
        with logging_progress(f"Converting {model.path.name} to I8"):
            _write(_convert(source, None, settings, threads, path, backend)[0], path)

    if backend not in (AUTO, "native"):
        raise refusal("Only the CPU's native backend can do without.")
    key = cache.key_of(model.fingerprint, vars(settings))
    return open_model(cache.entry("quantised", key, build, model.lease) / "model.onnx")


def _needs_no_calibration(model: Model) -> bool:
    from evo.backends.onnxruntime.graph_cache import fold_constants
    from evo.graph.passes.row_quantisation import is_mostly_products

    return is_mostly_products(fold_constants(model), model.expected_shapes())


def _runs_natively(model: Model, backend: str) -> bool:
    """Return whether `backend` is the native one, or is "auto" and would choose it."""
    return (load_on_cpu(model, "FP32", AUTO)[0].backend if backend == AUTO else backend) == "native"


def _with_task_for_check(spec: ModelSpec, source: ResolvedModel) -> ResolvedModel:
    """Give a built-in model its own task if it has no other, so that its answers are checked."""
    is_built_in = isinstance(spec.model, str) and spec.model in BUILT_IN
    if is_built_in and not isinstance(source.postprocess, Task):
        return resolve(ModelSpec(spec.model, source.recipe, TaskSpec("auto"), spec.pixel_format))
    return source


@contextlib.contextmanager
def _converting(
    frames: Frames | None, source: ResolvedModel, settings: Settings
) -> Iterator[Samples | None]:
    """Show a conversion's progress, and hold its samples, if it has frames."""
    with logging_progress(f"Converting {source.model.path.name} to {settings.format}"):
        if frames is None:
            yield None
            return
        names = [spec.name for spec in source.model.inputs]
        with sample_frames(frames, Processors(source), names, settings.max_frames) as samples:
            yield samples


def _convert(
    source: ResolvedModel,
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
        **source.model.metadata,
        FORMAT_KEY: settings.format,
        **stored_recipe.to_metadata(source.recipe),
        **stored_task.to_metadata(source.postprocess),
    }
    converter = Converter(
        source.model, Processors(source), samples, settings, threads, metadata, backend
    )
    graph, report = converter.run(path)
    if report.failure:
        failure = (
            f"The {report.format} model fails its check, with {len(report.float_layers)} of "
            f"{report.layers} layers in float: {report.failure}."
        )
        if not force:
            raise ModelError(
                f"{failure} Nothing was written. Use more typical frames, check the "
                f"recipe, or convert with a larger {to_give('tolerance')} or with "
                f"{advice('force=True', '--force')}."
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
            f"If the error names a layer, leave that layer in float with {to_give('keep_float')}."
        ) from None


def _write(graph: "ModelProto", path: Path) -> None:
    try:
        with replacing(path) as partial:
            partial.write_bytes(graph.SerializeToString())
    except OSError as error:
        raise ModelError(f"Cannot write {path}: {error.strerror}.") from None
