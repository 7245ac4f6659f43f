"""Reading one camera's table in a config."""

import os
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any
from urllib.parse import quote

from evo._util import checks
from evo._util.documents import check_table, error_context, parse_numbers
from evo._util.text import listing, redacted
from evo.cameras.settings import CameraSettings, Outlines
from evo.cameras.tracking.shape import checked_point
from evo.errors import ConfigError
from evo.frames import color
from evo.frames.sources.opening import is_camera

_VARIABLE = re.compile(r"\$\{(?:([A-Za-z_][A-Za-z0-9_]*)\})?")
_OWN_KEYS = "source", "engine", "motion", "track", "zones", "lines", "anchor"


def read_camera(table: object, folder: Path, engines: Collection[str]) -> CameraSettings:
    """Check a camera's table, and return its settings. Paths are relative to `folder`."""
    if not isinstance(table, dict):  # it may be a URL with a password, so it is not quoted
        raise ConfigError('expected a table with a source, as in { source = "rtsp://door/live" }')
    option_readers = _source_option_readers(folder)
    keys = check_table(table, [*_OWN_KEYS, *option_readers], required=["source"])
    with error_context("source"):
        source = _read_source(keys["source"], folder)
    if "engine" not in keys and len(engines) > 1:
        raise ConfigError(f"the key 'engine' is missing; choose {listing(map(repr, engines))}")
    engine = str(keys.get("engine", next(iter(engines)))).strip()
    options = {
        name: option_readers[name](name, keys[name])
        for name in sorted(keys.keys() & option_readers.keys())
    }
    track = keys.get("track", False)
    with error_context("track"):
        tracker = check_table(track, ("score", "patience")) if isinstance(track, dict) else {}
    return CameraSettings(
        source,
        redacted(str(keys["source"]).strip()),
        checks.choice("engine", engine, engines),
        source_options=tuple(options.items()),
        motion=_read_boolean("motion", keys.get("motion", False)),
        track=isinstance(track, dict) or _read_boolean("track", track),
        tracker_options=tuple((name, parse_numbers(tracker[name])) for name in sorted(tracker)),
        zones=_read_outlines("zone", keys.get("zones", {})),
        lines=_read_outlines("line", keys.get("lines", {})),
        anchor=parse_numbers(keys.get("anchor", "bottom")),
        has_variables="${" in str(keys["source"]),
    )


def _source_option_readers(folder: Path) -> dict[str, Callable[[str, Any], object]]:
    """Return a function of a key and its value for each of `open_source`'s keyword arguments."""

    def positive(name: str, value: object) -> float:
        return checks.positive(name, parse_numbers(value))

    def size(name: str, value: object) -> int:
        return checks.whole_number(name, parse_numbers(value), 1)

    def one_of(options: Collection[str]) -> Callable[[str, object], str]:
        return lambda name, value: checks.choice(name, parse_numbers(value), options)

    def verify(name: str, value: object) -> bool | str:
        if not isinstance(value, str) or value.strip().lower() in ("true", "false"):
            return _read_boolean(name, value)
        path = _resolve(value.strip(), folder)
        if not os.path.isfile(path):  # noqa: PTH113  (Path's raises on some names)
            raise ConfigError(f"verify is true, false or a file of certificates; {path} is no file")
        return path

    return {
        "max_fps": positive,
        "timeout": positive,
        "fps": positive,
        "width": size,
        "height": size,
        "live": _read_boolean,
        "verify": verify,
        "pixel_format": one_of(("nv12", "i420")),
        "color_space": one_of(color.LUMA_WEIGHTS),
        "color_range": one_of(color.RANGES),
    }


def _read_source(value: object, folder: Path) -> str | int:
    """Return a URL, a webcam's number or a path, with its variables expanded."""
    if isinstance(value, bool) or not isinstance(value, str | int):
        raise ConfigError(f"expected a URL, a path or a number, not a {type(value).__name__}")
    address = _VARIABLE.sub(_expand_variable, str(value).strip())
    if not address:
        raise ConfigError("it is empty; give a URL, a path or a webcam's number")
    if re.fullmatch(r"[0-9]{1,9}", address):
        return int(address)
    return address if is_camera(address) else _resolve(address, folder)


def _expand_variable(match: re.Match[str]) -> str:
    """Return a variable's value, percent-encoded if it is a URL's credential or a query's value."""
    name = match[1]
    if name is None:
        raise ConfigError("a variable is written as ${NAME}, with letters, digits and _ alone")
    if name not in os.environ:
        raise ConfigError(f"the environment variable {name} is not set")
    before, after = match.string[: match.start()], match.string[match.end() :]
    value = os.environ[name]
    if re.fullmatch(r"[^/]+://[^/]*", before) and re.match(r"[^/]*@", after):
        is_whole_login = before.endswith("://") and after.startswith("@")  # user:password
        return quote(os.fsencode(value), safe=":" if is_whole_login else "")
    if re.search(r"[?&][^?&=/]+=$", before):
        return quote(os.fsencode(value), safe="")
    return value


def _resolve(path: str, folder: Path) -> str:
    return str(folder / os.path.expanduser(path))  # noqa: PTH111  (Path's raises on ~nobody)


def _read_boolean(name: str, value: object) -> bool:
    text = str(value).strip().lower()
    if text not in ("true", "false"):
        raise ConfigError(f"{name} must be true or false, not {value!r:.60}")
    return text == "true"


def _read_outlines(kind: str, table: object) -> Outlines:
    """Return the name and the points of each zone, or of each line."""
    with error_context(f"{kind}s"):
        entries = check_table(table)
    outlines = []
    for name, shape in entries.items():
        owner, points = f"The {kind} {name!r}", shape
        if isinstance(shape, dict):
            with error_context(f"{kind} {name!r}"):
                points = check_table(shape, ["points"], required=["points"])["points"]
        if not isinstance(points, list):
            raise ConfigError(f"{owner} needs a list of points, as in [[0, 216], [768, 216]].")
        outlines.append((name, tuple(checked_point(parse_numbers(xy), owner) for xy in points)))
    return tuple(outlines)
