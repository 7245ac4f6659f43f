"""Options that several commands share, and the engine arguments that they add up to."""

import dataclasses
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from evo.documents import within
from evo.errors import ConfigError
from evo.text import listing, unknown

if TYPE_CHECKING:
    from evo.engine import Engine


def _option(kind: str, help: str, metavar: str | None = None) -> Any:
    return Option(help=help, metavar=metavar, rich_help_panel=kind, show_default=False)


Json = Annotated[bool, Option("--json", help="Print JSON instead of a table.")]
Profiles = Annotated[
    list[Path] | None, Option("--profile", help="A TOML file that adds a simulated device.")
]

Devices = Annotated[str | None, _option("Engine", "Format and devices. Default: FP32:CPU.", "DDD")]
RunMode = Annotated[str | None, _option("Engine", "How to use them. Default: throughput.", "DRM")]
Dispatch = Annotated[str | None, _option("Engine", "round-robin, priority or earliest-finish.")]
Simulate = Annotated[str | None, _option("Engine", "missing, never or always.")]
Config = Annotated[Path | None, _option("Engine", "Take the engine from this file; give no MODEL.")]
EngineName = Annotated[str | None, _option("Engine", "Which of the config's engines.", "NAME")]

Width = Annotated[int | None, _option("Preprocessing", "Default: the model's.")]
Height = Annotated[int | None, _option("Preprocessing", "Default: the model's.")]
Fit = Annotated[str | None, _option("Preprocessing", "stretch, letterbox or center-crop.")]
Color = Annotated[str | None, _option("Preprocessing", "rgb, bgr, gray or yuv444.")]
Layout = Annotated[str | None, _option("Preprocessing", "NCHW or NHWC.")]
Scale = Annotated[str | None, _option("Preprocessing", "Such as 1 or 1/255 (the default).", "N")]
Mean = Annotated[str | None, _option("Preprocessing", "Subtracted after scaling.", "N[,N,N]")]
Std = Annotated[str | None, _option("Preprocessing", "Then divided by.", "N[,N,N]")]
Interpolation = Annotated[
    str | None,
    _option("Preprocessing", "nearest, linear, cubic, area, linear-antialias or cubic-antialias."),
]
Anchor = Annotated[str | None, _option("Preprocessing", "For letterbox: center or top-left.")]
Pad = Annotated[str | None, _option("Preprocessing", "For letterbox: the pixel value.", "N[,N,N]")]
CropFraction = Annotated[float | None, _option("Preprocessing", "For center-crop: the share kept.")]

Classify = Annotated[bool, Option("--classify", help="Rank classes.", rich_help_panel="Task")]
Top = Annotated[int | None, _option("Task", "How many classes to give. Default: 5.")]
Detect = Annotated[
    str | None, _option("Task", "Find boxes: yolox, yolov8, yolov5 or ultraface.", "DECODER")
]
Score = Annotated[float | None, _option("Task", "Keep boxes that score above this.")]
Iou = Annotated[float | None, _option("Task", "Suppress boxes that overlap more than this.")]
Classes = Annotated[str | None, _option("Task", "Keep only these, such as car,bus or 2,5.")]
Labels = Annotated[Path | None, _option("Task", "A text file with one label a line.")]

Live = Annotated[
    bool | None, _option("Sources", "Keep only the newest frame. Default: for cameras alone.")
]
Timeout = Annotated[float | None, _option("Sources", "Reconnect after this silence. Default: 5 s.")]
Limit = Annotated[int | None, _option("Sources", "Stop after this many frames in all.")]
RawSize = Annotated[str | None, _option("Sources", "Of raw video, unless in its name.", "WxH")]
RawFormat = Annotated[str | None, _option("Sources", "Of raw video: nv12 or i420.")]


def source_arguments(flags: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments for `open_source`."""
    settings = {"live": flags["live"], "timeout": flags["timeout"]}
    settings["pixel_format"] = flags["raw_format"]
    if flags["raw_size"] is not None:
        if not (size := re.fullmatch(r"([0-9]{1,9})x([0-9]{1,9})", flags["raw_size"])):
            raise ConfigError(f"--raw-size is like 1920x1080, not {flags['raw_size']!r}.")
        settings["width"], settings["height"] = map(int, size.groups())
    return {name: value for name, value in settings.items() if value is not None}


def open_engine(model: str | None, flags: Mapping[str, Any]) -> "Engine":
    from evo.engine import Engine

    arguments = engine_arguments(model, flags)
    if flags["config"] is None:
        return Engine(**arguments)
    with within(
        f"{flags['config']}: engine {flags['engine']!r}" if flags["engine"] else flags["config"]
    ):
        return Engine(**arguments)


def engine_arguments(model: str | None, flags: Mapping[str, Any]) -> dict[str, Any]:
    """Engine's arguments from a model or a config, overridden by the flags that were given."""
    from evo.runtime import Runtime

    flags = {name: value for name, value in flags.items() if value not in (None, (), [])}
    runtime = Runtime(profiles=flags["profiles"]) if "profiles" in flags else None
    if "config" in flags:
        arguments = _configured(flags["config"], flags.get("engine"), runtime)
    elif "engine" in flags:
        raise ConfigError("--engine names an engine in a config; add --config FILE.")
    else:
        arguments = {"model": model, "run_mode": "throughput", "runtime": runtime}
    for name in flags.keys() & {"devices", "run_mode", "dispatch", "simulate"}:
        arguments[name] = flags[name]
    arguments["preprocess"] = _preprocess(arguments.get("preprocess"), flags)
    arguments["postprocess"] = _postprocess(arguments["model"], arguments.get("postprocess"), flags)
    return arguments


def _configured(path: Path, name: str | None, runtime: Any) -> dict[str, Any]:
    from evo.config import read_config

    engines = read_config(path, runtime)
    if name is None and len(engines) > 1:
        raise ConfigError(f"{path} has several engines; choose --engine {listing(engines)}.")
    if name is not None and name not in engines:
        raise ConfigError(f"{path}: {unknown('engine', name, engines)}")
    return engines[name or next(iter(engines))]


def _preprocess(configured: Any, flags: Mapping[str, Any]) -> Any:
    from evo.frames.recipe import Preprocess

    names = [field.name for field in dataclasses.fields(Preprocess) if field.name in flags]
    per_channel = ("scale", "mean", "std", "pad")
    fields: dict[str, Any] = {
        n: _numbers(n, flags[n]) if n in per_channel else flags[n] for n in names
    }
    return (configured or Preprocess()) | Preprocess(**fields) if fields else configured


def _numbers(name: str, text: str) -> list[float]:
    try:
        fractions = (part.partition("/") for part in text.split(","))
        return [float(top) / float(bottom if slash else 1) for top, slash, bottom in fractions]
    except (ValueError, ZeroDivisionError):
        raise ConfigError(f"--{name} takes numbers, as in 0.5,0.5,0.5, not {text!r}.") from None


def _postprocess(model: Any, configured: Any, flags: Mapping[str, Any]) -> Any:
    from evo.tasks.classify import Classify
    from evo.tasks.detect import Detect
    from evo.zoo import BUILT_IN

    given = {n: flags[n] for n in ("top", "score", "iou", "classes", "labels") if n in flags}
    if "classes" in given:
        names = (name.strip() for name in given["classes"].split(","))
        given["classes"] = [int(name) if name.isdecimal() else name for name in names]
    classifying = flags.get("classify") or "top" in given
    if "detect" in flags or (isinstance(configured, Detect) and not classifying):
        if classifying:
            raise ConfigError("--classify and --top do not go with --detect.")
        if "detect" in flags:
            given["decoder"] = flags["detect"]
        return Detect(**_settings_of(configured, Detect) | given)
    if strays := given.keys() - {"top", "labels"}:
        raise ConfigError(f"--{min(strays)} needs --detect DECODER.")
    if classifying or given or configured or model in BUILT_IN:
        return Classify(**_settings_of(configured, Classify) | given)
    return None


def _settings_of(task: Any, kind: type) -> dict[str, Any]:
    settings = vars(task) if isinstance(task, kind) else {}
    return {name: value for name, value in settings.items() if not name.startswith("_")}
