"""Options that several commands share."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from typer import Argument, Option

from evo._util.text import listing
from evo.backends.registry import BACKEND_CHOICES

DEVICES_METAVAR = "FORMAT:DEVICES"
MODEL_HELP = "An .onnx file, a built-in name such as resnet18, or hf://owner/repo/file.onnx."
_INPUTS_HELP = "An INPUT is an image, a folder, a glob, a video, a URL or a webcam's number."
MODEL_AND_INPUTS_HELP = f"MODEL: {MODEL_HELP} Leave it out with --config. {_INPUTS_HELP}"

Json = Annotated[bool, Option("--json", help="Print JSON instead of a table.")]
Profiles = Annotated[
    list[Path] | None,
    Option(
        "--profile",
        metavar="FILE",
        help="Add the simulated device that this TOML profile describes. May be repeated.",
    ),
]
RuntimeConfig = Annotated[
    Path | None,
    Option("--config", metavar="FILE", help="Also list this config's profiles and remote devices."),
]

Model = Annotated[str, Argument(metavar="MODEL", help=MODEL_HELP)]
ModelOrConfig = Annotated[
    str | None, Argument(metavar="MODEL", help=f"{MODEL_HELP} Leave it out with --config.")
]
ModelAndInputs = Annotated[
    list[str],
    Argument(metavar="MODEL INPUT", help=MODEL_AND_INPUTS_HELP),
]
ModelAndAnyInputs = Annotated[
    list[str] | None,
    Argument(
        metavar="MODEL INPUT",
        help=f"{MODEL_AND_INPUTS_HELP} Without inputs, random tensors are used.",
    ),
]
SampleLimit = Annotated[
    int, Option(min=1, metavar="N", help="Read at most this many frames, and reuse them in turn.")
]
Shapes = Annotated[
    list[str] | None,
    Option(
        "--shape",
        metavar="[NAME=]1x3xHxW",
        help="The shape of an input whose size the model leaves free. May be repeated.",
    ),
]
Seconds = Annotated[
    float, Option(metavar="SECONDS", help="About how long to measure for, in total.")
]
CpuThreads = Annotated[
    int, Option(min=0, metavar="N", help="Use at most this many CPU threads. 0 lets Evo choose.")
]


class Flag(NamedTuple):
    """The type and help text of a shared option."""

    kind: Any
    help: str
    metavar: str | None = None


class FlagGroup(NamedTuple):
    """Options that --help shows together, under one title."""

    title: str
    flags: dict[str, Flag]

    def only(self, *names: str) -> "FlagGroup":
        """Return a group of some of these options, for a command that has no use for the rest."""
        return FlagGroup(self.title, {name: self.flags[name] for name in names})


ENGINE = FlagGroup(
    "Engine",
    {
        "devices": Flag(
            str,
            "The number format and the devices, such as FP16:GPU,CPU. Default: FP32:CPU, or "
            "I8:CPU for a quantised model.",
            DEVICES_METAVAR,
        ),
        "run_mode": Flag(
            str,
            "latency or throughput, with any parameters, as in 'throughput:cpu_threads(4)'. "
            "Default: throughput. With --config, the engine's own, or else latency.",
            "MODE",
        ),
        "dispatch": Flag(
            str,
            "How frames are shared among devices: round-robin (the default), priority or "
            "earliest-finish.",
            "POLICY",
        ),
        "simulate": Flag(
            str, "When to simulate a device: missing (the default), never or always.", "WHEN"
        ),
        "backend": Flag(
            str,
            f"What runs the model on the CPU: {listing(BACKEND_CHOICES, 'or')}. Default: auto.",
            "NAME",
        ),
        "split_at": Flag(
            list[str],
            "Cut the model at this tensor, and give the layers after it to the next device. "
            "May be repeated.",
            "TENSOR",
        ),
        "calibration": Flag(
            str,
            "Typical frames, with which a float model is quantised to I8 and a conversion is "
            "checked: a folder, a glob or a video.",
            "FRAMES",
        ),
        "device_timeout": Flag(
            float, "A device counts as hung after this long on one frame. Default: 30.", "SECONDS"
        ),
        "config": Flag(
            Path,
            "Take the engine from this TOML, YAML or JSON file, in place of MODEL. Other options "
            "override it.",
            "FILE",
        ),
        "engine": Flag(str, "Use only this one of the config's engines.", "NAME"),
    },
)
TASK = FlagGroup(
    "Task",
    {
        "task": Flag(
            str,
            "What to make of the outputs: auto, none, classify, detect, segment, pose, embed, "
            "pixel-map or package.module:Name. Default: the task that the model's files state, "
            "if any.",
            "NAME",
        ),
        "classify": Flag(bool, "Rank classes, as --task classify does."),
        "top": Flag(int, "How many of the best classes to give. Default: 5.", "N"),
        "detect": Flag(
            str,
            "Find boxes, reading the outputs as this family's: yolox, yolov8 (also yolo11 and "
            "yolo26), yolov5, detr, yunet or ultraface.",
            "DECODER",
        ),
        "score": Flag(
            float, "Keep objects that score above this. Default: the family's own.", "0..1"
        ),
        "iou": Flag(
            float,
            "Drop a box that overlaps a better one by more than this. Default: the family's own.",
            "0..1",
        ),
        "classes": Flag(
            str, "Keep only objects of these classes, such as car,bus or 2,5.", "CLASS,..."
        ),
        "labels": Flag(
            Path, "A text, JSON or YAML file of class names. Default: the model's own.", "FILE"
        ),
    },
)
SOURCES = FlagGroup(
    "Video sources",
    {
        "live": Flag(
            bool,
            "When the model falls behind, drop all but the newest frame. Default: on for streams "
            "and webcams, off for files.",
        ),
        "timeout": Flag(
            float, "Reconnect to a stream that is silent for this long. Default: 5.", "SECONDS"
        ),
        "max_fps": Flag(float, "Take at most this many frames for each second of video.", "FPS"),
        "verify": Flag(
            bool,
            "Refuse an https or rtsps server whose certificate is not trusted. Default: on.",
        ),
        "ca_file": Flag(
            Path,
            "Trust the certificates in this PEM file: a self-signed camera's own, or its "
            "authority's.",
            "FILE",
        ),
        "raw_size": Flag(
            str,
            "The frame size of a raw video whose name does not give it, or the size to ask of a "
            "webcam.",
            "WxH",
        ),
        "raw_format": Flag(str, "The pixel format of a raw video: nv12 or i420.", "NAME"),
    },
)
CAMERAS = FlagGroup(
    "Tracking and counting",
    {
        "track": Flag(bool, "Give each object an id that lasts from frame to frame."),
        "zone": Flag(
            list[str],
            "Count the visits to a polygon, given by its corners in pixels or fractions: "
            "door=0,0,90,0,90,200,0,200. May be repeated.",
            "NAME=X,Y,...",
        ),
        "line": Flag(
            list[str],
            "Count the objects that cross a line, given by its ends in pixels or fractions. May be "
            "repeated.",
            "NAME=X,Y,X,Y",
        ),
        "track_anchor": Flag(
            str,
            "The point of a box that zones and lines follow: bottom (the default) or center.",
            "POINT",
        ),
        "motion": Flag(bool, "Reuse the last result while the picture has not changed."),
        "events": Flag(
            Path,
            "Write the zones' and lines' events to this file: CSV if .csv, or else JSON Lines.",
            "FILE",
        ),
    },
)
PREPROCESSING = FlagGroup(
    "Preprocessing (the model's own recipe comes before these defaults)",
    {
        "width": Flag(int, "The input's width, if the model leaves it free.", "PIXELS"),
        "height": Flag(int, "The input's height, if the model leaves it free.", "PIXELS"),
        "fit": Flag(
            str,
            "How the picture is fitted to the input: stretch (the default), letterbox, "
            "center-crop or short-side.",
            "NAME",
        ),
        "color": Flag(
            str,
            "The channels that the model takes: rgb (the default), bgr, gray or yuv444.",
            "NAME",
        ),
        "layout": Flag(str, "NCHW or NHWC. Default: read from the input's shape.", "NAME"),
        "scale": Flag(
            str, "Multiply pixel values by this, such as 1 or 1/255 (the default).", "N[,N,N]"
        ),
        "mean": Flag(str, "Subtract this after scaling. Default: 0.", "N[,N,N]"),
        "std": Flag(str, "Divide by this after subtracting the mean. Default: 1.", "N[,N,N]"),
        "interpolation": Flag(
            str,
            "How to resize: nearest, linear (the default), cubic, area, linear-antialias or "
            "cubic-antialias.",
            "NAME",
        ),
        "anchor": Flag(
            str, "For letterbox: where the picture goes, center (the default) or top-left.", "NAME"
        ),
        "pad": Flag(str, "For letterbox: the border's pixel value.", "N[,N,N]"),
        "crop_fraction": Flag(float, "For center-crop: the share of the side to keep.", "0..1"),
        "short_side": Flag(int, "For short-side: resize the short side to this.", "PIXELS"),
        "long_side": Flag(int, "For short-side: the most that the long side may be.", "PIXELS"),
        "multiple_of": Flag(int, "For short-side: round both sides to a multiple of this.", "N"),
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
