"""Parses a command's positional arguments, and its flags for sources and shapes."""

import re
from typing import Any

from evo._util import checks, limits
from evo.cli.options import Flags, drop_unset
from evo.errors import ConfigError


def source_arguments(flags: Flags) -> dict[str, Any]:
    """Return the keyword arguments for `open_source`."""
    live, timeout, pixel_format = map(flags.get, ("live", "timeout", "raw_format"))
    settings = drop_unset(live=live, timeout=timeout, pixel_format=pixel_format)
    settings |= {name: flags[name] for name in ("max_fps", "verify") if name in flags}
    if "ca_file" in flags:
        if flags.get("verify") is False:
            raise ConfigError("--ca-file does not go with --no-verify; give one of them.")
        settings["verify"] = str(flags["ca_file"].absolute())
    for name in flags.keys() & {"timeout", "max_fps"}:
        checks.positive(name, flags[name])
    if pixel_format is not None:
        checks.choice("raw_format", pixel_format, ("nv12", "i420"))
    if "raw_size" in flags:
        settings["width"], settings["height"] = parse_size("--raw-size", flags["raw_size"])
    return settings


def parse_size(flag: str, text: str) -> tuple[int, int]:
    """Parse a width and a height."""
    size = re.fullmatch(r"([0-9]{1,9})x([0-9]{1,9})", text.strip().lower())
    if not size:
        raise ConfigError(f"{flag} is like 1920x1080, not {text!r}.")
    width, height = (
        checks.whole_number(f"Each side of {flag}", int(side), 1, limits.SIDE)
        for side in size.groups()
    )
    return width, height


def split_model_and_inputs(arguments: list[str], flags: Flags) -> tuple[str | None, list[str]]:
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
