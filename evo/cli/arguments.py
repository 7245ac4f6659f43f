"""Conversion of command-line flags to the library's arguments."""

import contextlib
import dataclasses
import re
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from evo._util import checks
from evo._util.documents import error_context
from evo.backends.simulated.profile import load_profile
from evo.cli.options import ENGINE, drop_unset
from evo.cli.task_flags import choose_stages
from evo.config import engine_in, engine_names, read_cameras, read_runtime
from evo.descriptors import parse_run_mode
from evo.engine.engine import Engine
from evo.engine.processors import Processors
from evo.engine.runtime import Runtime, chosen_runtime, runtime_core
from evo.errors import ConfigError, EvoWarning
from evo.frames.recipe import Preprocess
from evo.models.auto_task import resolve_auto
from evo.models.lookup import find_model
from evo.pipeline.camera_settings import CameraSettings

_NO_RECIPE_MESSAGE = (
    "This model has no known recipe, and a guessed one would give wrong answers silently. Name its "
    "family, as in --detect yolox, or say how it was trained, with --color, --scale, --mean and "
    "--std, and what it gives with --task. In a config, these are the tables `preprocess` and "
    "`postprocess`. For a Hugging Face export, put its JSON files beside it."
)


def source_arguments(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keyword arguments for `open_source`."""
    live, timeout, pixel_format = map(flags.get, ("live", "timeout", "raw_format"))
    settings = drop_unset(live=live, timeout=timeout, pixel_format=pixel_format)
    settings |= {name: flags[name] for name in ("max_fps", "verify") if name in flags}
    if "ca_file" in flags:
        if flags.get("verify") is False:
            raise ConfigError("--ca-file does not go with --no-verify; give one of them.")
        settings["verify"] = str(flags["ca_file"].absolute())
    if "max_fps" in flags:
        checks.positive("--max-fps", flags["max_fps"])
    if "raw_size" in flags:
        size = re.fullmatch(r"([0-9]{1,9})x([0-9]{1,9})", flags["raw_size"])
        if not size:
            raise ConfigError(f"--raw-size is like 1920x1080, not {flags['raw_size']!r}.")
        settings["width"], settings["height"] = map(int, size.groups())
    return settings


def split_model_and_inputs(
    arguments: list[str], flags: Mapping[str, Any]
) -> tuple[str | None, list[str]]:
    """Split positional arguments into the model and the inputs. With --config, all are inputs."""
    if "config" not in flags and not arguments:
        raise ConfigError("Give a model: an .onnx file, a name such as resnet18, or hf://...")
    return (None, arguments) if "config" in flags else (arguments[0], arguments[1:])


def parse_shapes(texts: list[str] | None) -> Any:
    """Parse --shape flags into one shape, or into shapes by input name."""
    shapes = {}
    for text in texts or ():
        name, _, sizes = text.rpartition("=")
        if not re.fullmatch(r"[0-9]{1,10}([x,][0-9]{1,10})*", sizes):
            raise ConfigError(f"--shape is like 1x3x480x640 or input=1x3x480x640, not {text!r}.")
        shapes[name] = tuple(map(int, re.split("[x,]", sizes)))
    return shapes[""] if list(shapes) == [""] else shapes


def open_engine(model: str | None, flags: Mapping[str, Any], *, for_images: bool) -> Engine:
    """Open the engine that the flags describe. An error names the config, if there is one.

    With `for_images`, a model that has no recipe is refused before it is compiled.
    """
    arguments = engine_arguments(model, flags)
    with _config_context(flags):
        if for_images:
            with warnings.catch_warnings(action="ignore", category=EvoWarning):  # the engine warns
                require_recipe(build_processors(arguments))
        return Engine(**arguments)


def open_engines(
    model: str | None, flags: Mapping[str, Any], names: Iterable[str], stack: contextlib.ExitStack
) -> dict[str, Engine]:
    """Open a config's engines by name, on one runtime. The name "" stands for the only engine."""
    engines, runtime = {}, None
    for name in dict.fromkeys(names):
        own_flags = {**flags, "engine": name} if name else flags
        arguments = engine_arguments(model, own_flags, runtime)
        runtime = arguments["runtime"]
        with _config_context(own_flags):
            engines[name] = stack.enter_context(Engine(**arguments))
    return engines


def _config_context(flags: Mapping[str, Any]) -> contextlib.AbstractContextManager[None]:
    """Return a context in which errors name the config and its engine, if there is a config."""
    if "config" not in flags:
        return contextlib.nullcontext()
    engine = f": engine {flags['engine']!r}" if "engine" in flags else ""
    return error_context(f"{flags['config']}{engine}")


def build_processors(arguments: Mapping[str, Any]) -> Processors:
    """Return the preprocessing and the task that an engine with these arguments would have."""
    reference, preprocess = arguments["model"], arguments.get("preprocess")
    model, recipe = find_model(reference)
    recipe, task = resolve_auto(reference, model, recipe, preprocess, arguments.get("postprocess"))
    return Processors(model, recipe, preprocess, task, None)


def require_recipe(processors: Processors) -> None:
    """Raise ConfigError if the processors do not know how to preprocess images."""
    if processors.preprocessor is None:
        raise ConfigError(_NO_RECIPE_MESSAGE)


def build_runtime(config: Path | None, profiles: list[Path] | None) -> Runtime:
    """Return the config's runtime with --profile added, in place of any profile of that name."""
    configured = read_runtime(config) if config else Runtime()
    if not profiles:
        return configured
    core, names = runtime_core(configured), {load_profile(path).name for path in profiles}
    kept = [path for path in core.profiles if load_profile(path).name not in names]
    return Runtime(core.stated_threads, [*kept, *profiles], core.remotes)


def selected_engines(flags: Mapping[str, Any]) -> list[str]:
    """Return the name of each of the config's engines, or the one that --engine gives."""
    return [flags["engine"]] if "engine" in flags else engine_names(flags["config"])


def selected_cameras(flags: Mapping[str, Any]) -> dict[str, CameraSettings]:
    """Return all the config's cameras, or those of the engine that --engine names."""
    return {
        name: settings
        for name, settings in read_cameras(flags["config"]).items()
        if flags.get("engine") in (None, settings.engine)
    }


def require_model_or_config(model: str | None, flags: Mapping[str, Any]) -> None:
    """Raise ConfigError unless exactly one of MODEL and --config is given."""
    if (model is None) == ("config" not in flags):
        raise ConfigError(
            "Give a model or --config FILE, and not both. A model is an .onnx file, a name such "
            "as resnet18, or hf://..."
        )


def stated_arguments(
    model: str | None, flags: Mapping[str, Any], runtime: Runtime | None = None
) -> dict[str, Any]:
    """Return Engine's arguments from a model or a config, overridden by the engine's flags."""
    require_model_or_config(model, flags)
    if runtime is None and "profiles" in flags:
        runtime = build_runtime(flags.get("config"), flags["profiles"])
    if "config" in flags:
        arguments = engine_in(flags["config"], flags.get("engine"), runtime)
    elif "engine" in flags:
        raise ConfigError("--engine names an engine in a config; add --config FILE.")
    else:
        arguments = {"model": model, "run_mode": "throughput", "runtime": runtime}
        if "devices" not in flags and model is not None:
            arguments["devices"] = find_model(model)[0].default_devices
    for name in flags.keys() & ENGINE.flags.keys() - {"config", "engine"}:
        arguments[name] = flags[name]
    return arguments


def stated_threads(arguments: Mapping[str, Any]) -> int:
    """Return the smallest cpu_threads that an engine's runtime and run mode state, or else 0."""
    runtime = runtime_core(chosen_runtime(arguments["runtime"]))
    run_mode = parse_run_mode(str(arguments.get("run_mode", "latency")))
    return min(filter(None, (runtime.stated_threads, run_mode.cpu_threads)), default=0)


def deployment_arguments(arguments: Mapping[str, Any], shapes: list[str] | None) -> dict[str, Any]:
    """Return the model, devices, runtime, cuts and shapes, for a command that runs no frame.

    Without --shape, a free input has the size that a config's preprocessing gives it.
    """
    reference, sizes = arguments["model"], parse_shapes(shapes)
    model, _ = find_model(reference)
    is_free = not all(spec.static for spec in model.inputs)
    if is_free and not sizes and arguments.get("preprocess"):
        preprocessor = build_processors(arguments).preprocessor
        if preprocessor and (image := preprocessor.image_input):
            sizes = {image.name: image.shape, **dict(image.other_shapes)}
    return {
        "model": reference,
        "devices": arguments.get("devices", model.default_devices),
        "runtime": chosen_runtime(arguments["runtime"]),
        "split_at": arguments.get("split_at"),
        "shapes": sizes,
    }


def engine_arguments(
    model: str | None, flags: Mapping[str, Any], runtime: Runtime | None = None
) -> dict[str, Any]:
    """Return all of Engine's arguments, with the preprocessing and the task that the flags give."""
    arguments = stated_arguments(model, flags, runtime)
    arguments["preprocess"] = _build_preprocess(arguments.get("preprocess"), flags)
    with _config_context(flags):
        arguments["preprocess"], arguments["postprocess"] = choose_stages(arguments, flags)
    return arguments


def _build_preprocess(configured: Any, flags: Mapping[str, Any]) -> Any:
    """Return the config's Preprocess, overridden by the preprocessing flags."""
    names = [field.name for field in dataclasses.fields(Preprocess) if field.name in flags]
    per_channel = ("scale", "mean", "std", "pad")
    fields: dict[str, Any] = {
        name: _parse_numbers(name, flags[name]) if name in per_channel else flags[name]
        for name in names
    }
    return (configured or Preprocess()) | Preprocess(**fields) if fields else configured


def _parse_numbers(name: str, text: str) -> list[float]:
    """Parse comma-separated numbers, each of which may be a fraction such as 1/255."""
    try:
        fractions = (part.partition("/") for part in text.split(","))
        return [float(top) / float(bottom if slash else 1) for top, slash, bottom in fractions]
    except (ValueError, ZeroDivisionError):
        raise ConfigError(f"--{name} takes numbers, as in 0.5,0.5,0.5, not {text!r}.") from None
