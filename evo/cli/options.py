"""Options that several commands share."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from typer import Argument, Option

from evo._util.text import listing
from evo.backends.registry import BACKEND_CHOICES

Json = Annotated[bool, Option("--json", help="Print JSON instead of a table.")]
Profiles = Annotated[
    list[Path] | None, Option("--profile", help="A TOML file that adds a simulated device.")
]
RuntimeConfig = Annotated[
    Path | None, Option("--config", help="Add the devices of this config's runtime table.")
]
Calibration = Annotated[
    str | None, Option(metavar="FRAMES", help="Typical frames for I8: a folder, a glob or a video.")
]

Model = Annotated[str, Argument(metavar="MODEL", help="An .onnx file, a built-in name or hf://...")]
MODEL_AND_INPUTS_HELP = (
    "A model (an .onnx file, a built-in name or hf://...), then images, folders, globs, videos, "
    "URLs and webcam numbers."
)
ModelAndInputs = Annotated[
    list[str],
    Argument(metavar="MODEL INPUT...", help=MODEL_AND_INPUTS_HELP),
]
ModelAndAnyInputs = Annotated[
    list[str] | None,
    Argument(metavar="MODEL [INPUT...]", help="As for run. Without inputs, random tensors."),
]
SampleLimit = Annotated[
    int, Option(min=1, help="How many of the inputs' frames to hold and reuse.")
]
Devices = Annotated[str, Option(metavar="DDD", help="Format and devices, such as FP16:GPU,CPU.")]
SplitAt = Annotated[
    list[str] | None,
    Option(metavar="TENSOR", help="Cut the model here, for the next device. May be repeated."),
]
Shapes = Annotated[
    list[str] | None,
    Option("--shape", metavar="[NAME=]1x3xHxW", help="Of an input whose size is free."),
]
Seconds = Annotated[float, Option(help="About how long to measure for.")]


class Flag(NamedTuple):
    """The type and help text of a shared option."""

    kind: Any
    help: str
    metavar: str | None = None


class FlagGroup(NamedTuple):
    """Options that --help shows together, under one title."""

    title: str
    flags: dict[str, Flag]


ENGINE = FlagGroup(
    "Engine",
    {
        "devices": Flag(
            str, "Format and devices. Default: FP32:CPU, or I8:CPU if quantised.", "DDD"
        ),
        "run_mode": Flag(str, "How to use them. Default: throughput.", "DRM"),
        "dispatch": Flag(str, "round-robin, priority or earliest-finish."),
        "simulate": Flag(str, "missing, never or always."),
        "backend": Flag(str, f"For the CPU: {listing(BACKEND_CHOICES, 'or')}. Default: auto."),
        "split_at": Flag(
            list[str], "Cut the model here, for the next device. May be repeated.", "TENSOR"
        ),
        "calibration": Flag(str, "Typical frames for I8: a folder, a glob or a video.", "FRAMES"),
        "device_timeout": Flag(float, "Seconds until a device counts as hung. Default: 30."),
        "config": Flag(Path, "Take the engine from this file; give no MODEL."),
        "engine": Flag(str, "Which of the config's engines.", "NAME"),
    },
)
TASK = FlagGroup(
    "Task",
    {
        "task": Flag(
            str,
            "auto, none, classify, detect, segment, pose, embed, pixel-map or package.module:Name. "
            "Default: the one that the model's files state, if any.",
            "NAME",
        ),
        "classify": Flag(bool, "Rank classes, as --task classify does."),
        "top": Flag(int, "How many classes to give. Default: 5."),
        "detect": Flag(
            str, "Find boxes: yolox, yolov8, yolov5, detr, yunet or ultraface.", "DECODER"
        ),
        "score": Flag(float, "Keep boxes that score above this."),
        "iou": Flag(float, "Suppress boxes that overlap more than this."),
        "classes": Flag(str, "Keep only these, such as car,bus or 2,5."),
        "labels": Flag(Path, "A text, JSON or YAML file of labels."),
    },
)
SOURCES = FlagGroup(
    "Sources",
    {
        "live": Flag(bool, "Keep only the newest frame. Default: for cameras alone."),
        "timeout": Flag(float, "Reconnect after this many seconds of silence. Default: 5."),
        "max_fps": Flag(float, "Take at most this many frames for each second of video."),
        "verify": Flag(
            bool, "Refuse an https or rtsps server that is not trusted. Default: warn of it."
        ),
        "raw_size": Flag(str, "Of raw video, unless it is in the name.", "WxH"),
        "raw_format": Flag(str, "Of raw video: nv12 or i420."),
    },
)
CAMERAS = FlagGroup(
    "Cameras",
    {
        "track": Flag(bool, "Give each object an id that lasts from frame to frame."),
        "zone": Flag(
            list[str], "Count the visits to this polygon. May be repeated.", "NAME=X,Y,X,Y,X,Y..."
        ),
        "line": Flag(list[str], "Count who crosses this line. May be repeated.", "NAME=X,Y,X,Y"),
        "motion": Flag(bool, "Reuse the last result while the picture has not changed."),
        "events": Flag(
            Path, "Write the zones' and lines' events here: CSV if .csv, or JSON Lines."
        ),
    },
)
PREPROCESSING = FlagGroup(
    "Preprocessing",
    {
        "width": Flag(int, "Default: the model's."),
        "height": Flag(int, "Default: the model's."),
        "fit": Flag(str, "stretch, letterbox, center-crop or short-side."),
        "color": Flag(str, "rgb, bgr, gray or yuv444."),
        "layout": Flag(str, "NCHW or NHWC."),
        "scale": Flag(str, "Such as 1, or 1/255 (the default).", "N"),
        "mean": Flag(str, "Subtracted after scaling.", "N[,N,N]"),
        "std": Flag(str, "Then divided by.", "N[,N,N]"),
        "interpolation": Flag(
            str, "nearest, linear, cubic, area, linear-antialias or cubic-antialias."
        ),
        "anchor": Flag(str, "For letterbox: center or top-left."),
        "pad": Flag(str, "For letterbox: the pixel value.", "N[,N,N]"),
        "crop_fraction": Flag(float, "For center-crop: the share kept."),
        "short_side": Flag(int, "For short-side: its length in the input."),
        "long_side": Flag(int, "For short-side: the long side's limit."),
        "multiple_of": Flag(int, "For short-side: round both sides to this."),
    },
)


def with_flag_groups(*groups: FlagGroup) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Add shared options to a command, whose first argument is then a dict of those given."""
    shared = [
        inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=Option(None, help=help, metavar=metavar, rich_help_panel=panel),
            annotation=kind | None,
        )
        for panel, flags in groups
        for name, (kind, help, metavar) in flags.items()
    ]

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        def with_flags(**arguments: Any) -> None:
            flags = {parameter.name: arguments.pop(parameter.name) for parameter in shared}
            command(drop_unset(**flags), **arguments)

        _, *own = inspect.signature(command).parameters.values()
        with_flags.__name__, with_flags.__doc__ = command.__name__, command.__doc__
        with_flags.__annotations__ = {
            parameter.name: parameter.annotation for parameter in (*own, *shared)
        }
        with_flags.__signature__ = inspect.Signature([*own, *shared])  # type: ignore[attr-defined]
        return with_flags

    return decorate


def drop_unset(**flags: Any) -> dict[str, Any]:
    """Return the keyword arguments that are neither None nor an empty list."""
    return {name: value for name, value in flags.items() if value not in (None, [])}
