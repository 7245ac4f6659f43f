"""Options that several commands share."""

import dataclasses
import inspect
import re
import shlex
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from typer import Argument, Option
from typer.models import OptionInfo

from evo._util.options import in_command
from evo.engine.spec import EngineSpec
from evo.errors import ConfigError
from evo.frames.recipe import Preprocess

DEVICES_METAVAR = "FORMAT:DEVICES"
MODEL_HELP = "An .onnx file, a built-in name such as resnet18, or hf://owner/repo/file.onnx."
_INPUTS_HELP = "An INPUT is an image, a folder, a glob, a video, a URL or a webcam's number."
MODEL_AND_INPUTS_HELP = f"MODEL: {MODEL_HELP} Leave it out with --config. {_INPUTS_HELP}"
_ADVISED_TASK = re.compile(r"Try (--task|--detect) ([\w-]+)")  # in an error's message

Json = Annotated[bool, Option("--json", help="Print JSON instead of a table.")]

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


def _flags_of(options: type) -> dict[str, Flag]:
    """Return a flag for each of a dataclass's fields that `option` made."""
    kinds: dict[Any, Any] = {
        int | None: int,
        float: float,
        float | None: float,
        tuple[str, ...]: list[str],
    }
    return {
        field.name: Flag(kinds.get(field.type, str), **field.metadata)
        for field in dataclasses.fields(options)
        if field.metadata
    }


ENGINE = FlagGroup("Engine", _flags_of(EngineSpec))
CONFIG = FlagGroup(
    "Config",
    {
        "config": Flag(
            Path,
            "Take the engine from this TOML, YAML or JSON file, in place of MODEL. Other options "
            "override it.",
            "FILE",
        ),
        "engine": Flag(str, "Use only this one of the config's engines.", "NAME"),
        "profile": Flag(
            list[Path],
            "Add the simulated device that this TOML profile describes. May be repeated.",
            "FILE",
        ),
    },
)
TASK = FlagGroup(
    "Task",
    {
        "task": Flag(
            str,
            "What to make of the outputs: auto, none, classify, detect, oriented, segment, pose, "
            "embed, pixel-map or package.module:Name. Default: the task that the model's files "
            "state, if any.",
            "NAME",
        ),
        "classify": Flag(bool, "Rank classes, as --task classify does."),
        "top": Flag(int, "How many of the best classes to give. Default: 5.", "N"),
        "detect": Flag(
            str,
            "Find boxes, reading the outputs as this family's: yolox, yolov8 (also yolo11 and "
            "yolo26), yolov5, detr, scrfd, yunet or ultraface.",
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
            Path, "A text, CSV, JSON or YAML file of class names. Default: the model's own.", "FILE"
        ),
        "set": Flag(
            list[str],
            "Give the task an argument that has no flag of its own, as in output=logits. May be "
            "repeated.",
            "KEY=VALUE",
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
    "Preprocessing (the model's own recipe comes before these defaults)", _flags_of(Preprocess)
)
MODEL_GROUPS = CONFIG, ENGINE, TASK, PREPROCESSING
"""The options of every command that takes a model."""

Flags = dict[str, Any]
"""The shared options that were given, by their names."""


def with_flag_groups(*groups: FlagGroup) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Add shared options to a command, whose first argument is then those that were given."""
    shared = [
        inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=Option(
                None,
                *[spelled(name)] if name == "classify" else [],  # which has no opposite
                help=help,
                metavar=metavar,
                rich_help_panel=panel,
            ),
            annotation=kind | None,
        )
        for panel, flags in groups
        for name, (kind, help, metavar) in flags.items()
    ]

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        _, *own = inspect.signature(command).parameters.values()
        names = [parameter.name for parameter in shared]
        names += [
            each.name for each in own if isinstance(each.annotation.__metadata__[0], OptionInfo)
        ]
        spellings = {name: spelled(name) for name in names} | {"decoder": "--detect"}

        def with_flags(**arguments: Any) -> None:
            typed = {"decoder" if name == "detect" else name for name in drop_unset(**arguments)}
            flags = {parameter.name: arguments.pop(parameter.name) for parameter in shared}
            try:
                with in_command(spellings, typed & spellings.keys()):
                    command(drop_unset(**flags), **arguments)
            except ConfigError as error:
                # A config may have several engines, and a flag would change them all.
                if not flags.get("config") and (advised := _ADVISED_TASK.search(str(error))):
                    error.args = (f"{error}\n\n    {_command_with(*advised.groups())}",)
                raise

        with_flags.__name__, with_flags.__doc__ = command.__name__, command.__doc__
        with_flags.__annotations__ = {
            parameter.name: parameter.annotation for parameter in (*own, *shared)
        }
        with_flags.__signature__ = inspect.Signature([*own, *shared])  # type: ignore[attr-defined]
        return with_flags

    return decorate


def _command_with(flag: str, value: str) -> str:
    """Return the running command, with this flag in place of any that names a task."""
    kept, typed = [], iter(sys.argv[1:])
    for argument in typed:
        if argument in ("--task", "--detect"):
            next(typed, None)
        elif argument.partition("=")[0] not in ("--task", "--detect", "--classify"):
            kept.append(argument)
    end = kept.index("--") if "--" in kept else len(kept)
    return shlex.join(["evo", *kept[:end], flag, value, *kept[end:]])


def spelled(name: str) -> str:
    """Return a parameter's name as it is typed on the command line."""
    return {"shapes": "--shape", "as_json": "--json"}.get(name, f"--{name.replace('_', '-')}")


def drop_unset(**flags: Any) -> dict[str, Any]:
    """Return the keyword arguments that are neither None nor an empty list."""
    return {name: value for name, value in flags.items() if value not in (None, [])}
