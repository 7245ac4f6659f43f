"""Turns a command's model, config and flags into specs, and opens their engines."""

import contextlib
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from evo._util.documents import error_context
from evo.backends.simulated.profile import load_profile
from evo.cameras.settings import CameraSettings
from evo.cli.compiling import for_few_frames
from evo.cli.options import ENGINE, PREPROCESSING, Flags
from evo.config.schema import read_cameras, read_config, read_runtime, read_task_arguments
from evo.descriptors import RunMode
from evo.engine.hosted import HostedEngine
from evo.engine.runtime import open_runtime
from evo.engine.spec import DEFAULT_RUNTIME, EngineSetSpec, EngineSpec, RuntimeSpec
from evo.errors import ConfigError
from evo.frames.recipe import Preprocess
from evo.models.resolve import resolve
from evo.models.spec import TaskSpec
from evo.tasks.registry import read_task_name

_PER_CHANNEL = ("scale", "mean", "std", "pad")


def read_engines(model: str | None, flags: Flags, **defaults: Any) -> EngineSetSpec:
    """Return the model's engine, or the config's that --engine selects, under the flags.

    `defaults` are for the fields of EngineSpec that nothing states.
    """
    if (model is None) == ("config" not in flags):
        raise ConfigError(
            "Give a model or --config FILE, and not both. A model is an .onnx file, a name such "
            "as resnet18, or hf://..."
        )
    runtime = read_runtime_flags(flags)
    if model is None:
        stated = read_config(flags["config"], runtime, defaults).select(flags.get("engine"))
    elif "engine" in flags:
        raise ConfigError("--engine names an engine in a config; add --config FILE.")
    else:
        defaults = {"run_mode": RunMode("throughput"), **defaults}
        spec = EngineSpec(model, postprocess=TaskSpec(), **defaults)
        stated = EngineSetSpec({Path(model).stem: spec}, runtime)
    arguments = {name: flags[name] for name in ENGINE.flags if name in flags}
    arguments["preprocess"] = _read_recipe(flags)
    engines = {
        name: spec.overridden(runtime, postprocess=_read_task(flags, spec), **arguments)
        for name, spec in stated.engines.items()
    }
    return replace(stated, engines=engines)


def read_runtime_flags(flags: Flags) -> RuntimeSpec:
    """Return the config's runtime with --profile added, in place of any profile of that name."""
    runtime = read_runtime(flags["config"]) if "config" in flags else DEFAULT_RUNTIME
    if "profile" not in flags:
        return runtime
    names = {load_profile(path).name for path in flags["profile"]}
    kept = [path for path in runtime.profiles if load_profile(path).name not in names]
    return replace(runtime, profiles=(*kept, *(path.absolute() for path in flags["profile"])))


def cameras_of(spec: EngineSetSpec) -> dict[str, CameraSettings]:
    """Return the cameras that the config, if there is one, gives these engines."""
    cameras = read_cameras(spec.origin) if spec.origin else {}
    return {name: camera for name, camera in cameras.items() if camera.engine in spec.engines}


def open_engines(
    spec: EngineSetSpec, stack: contextlib.ExitStack, *, for_images: bool, is_brief: bool = False
) -> dict[str, HostedEngine]:
    """Open engines on one runtime, to be closed by `stack`.

    With `for_images`, a model that has no recipe is refused before it is compiled. `is_brief` says
    that there will be too few frames to pay for compiling.
    """
    runtime, engines = open_runtime(spec.runtime), {}
    for name, stated in spec.engines.items():
        with spec.errors_of(name):
            model = resolve(stated)
            if for_images:
                model.require_recipe()
            if is_brief:
                stated = for_few_frames(stated, model.model)
            engines[name] = stack.enter_context(HostedEngine(stated, runtime, model))
    return engines


def open_engine(
    spec: EngineSetSpec, stack: contextlib.ExitStack, *, for_images: bool, is_brief: bool = False
) -> HostedEngine:
    """Do as `open_engines` does, for a command that runs one engine."""
    name = spec.only_name
    return open_engines(spec, stack, for_images=for_images, is_brief=is_brief)[name]


def _read_recipe(flags: Flags) -> Preprocess | None:
    fields = {name: flags[name] for name in PREPROCESSING.flags if name in flags}
    fields |= {name: _parse_numbers(name, flags[name]) for name in _PER_CHANNEL if name in flags}
    return Preprocess(**fields) if fields else None


def _parse_numbers(name: str, text: str) -> list[float]:
    """Parse comma-separated numbers, each of which may be a fraction such as 1/255."""
    try:
        fractions = (part.partition("/") for part in text.split(","))
        return [float(top) / float(bottom if slash else 1) for top, slash, bottom in fractions]
    except (ValueError, ZeroDivisionError):
        raise ConfigError(f"--{name} takes numbers, as in 0.5,0.5,0.5, not {text!r}.") from None


def _read_task(flags: Flags, engine: EngineSpec) -> TaskSpec:
    """Return the task that --task, --classify or --detect names, and its arguments."""
    implied = [name for name in ("classify", "detect") if name in flags]
    names = dict.fromkeys([flags["task"].strip(), *implied] if "task" in flags else implied)
    if len(names) > 1:
        first = f"--task {flags['task']}" if "task" in flags else "--classify"
        raise ConfigError(f"--{list(names)[1]} does not go with {first}.")
    task = read_task_name(next(iter(names)), Path.cwd()) if names else None

    assert isinstance(engine.postprocess, TaskSpec)
    with error_context("--set"):
        stated = dict(map(_parse_setting, flags.get("set", ())))
        settings = read_task_arguments(task or engine.postprocess.task, stated, Path.cwd())
    settings |= {name: flags[name] for name in ("top", "score", "iou") if name in flags}
    if "classes" in flags:
        settings["classes"] = [name.strip() for name in flags["classes"].split(",")]
    if "labels" in flags:
        settings["labels"] = flags["labels"].absolute()  # Ray's actors start elsewhere
    if "detect" in flags:
        settings["decoder"] = flags["detect"]
    return TaskSpec(task, settings)


def _parse_setting(text: str) -> tuple[str, Any]:
    """Parse KEY=VALUE, where a list is written as in JSON."""
    key, equals, value = (part.strip() for part in text.partition("="))
    try:
        if equals:
            return key, json.loads(value) if value.startswith("[") else value
    except ValueError:
        pass
    raise ConfigError(f"expected KEY=VALUE, as in output=logits or size=[2,3], not {text!r}")
