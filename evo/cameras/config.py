"""Reading one camera's table in a config."""

import os
import re
from collections.abc import Callable, Collection, Mapping
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

from evo._util import checks
from evo._util.documents import check_table, error_context, parse_numbers
from evo._util.tables import read_by, read_table
from evo._util.text import listing, redacted
from evo.cameras.settings import CameraSettings, Outlines
from evo.cameras.tracking.shape import Point, checked_point
from evo.errors import ConfigError
from evo.frames import color
from evo.frames.sources.opening import is_camera

_VARIABLE = re.compile(r"\$\{(?:([A-Za-z_][A-Za-z0-9_]*)\})?")

# The keyword arguments of `open_source`, besides `verify`: each one's type, and its check.
_SOURCE_OPTIONS: dict[str, tuple[type, Callable[[str, Any], object]]] = {
    **dict.fromkeys(["max_fps", "timeout", "fps"], (float, checks.positive)),
    **dict.fromkeys(["width", "height"], (int, partial(checks.whole_number, least=1))),
    "live": (bool, lambda name, value: value),
    "pixel_format": (str, partial(checks.choice, options=("nv12", "i420"))),
    "color_space": (str, partial(checks.choice, options=color.LUMA_WEIGHTS)),
    "color_range": (str, partial(checks.choice, options=color.RANGES)),
}
_TRACKER_OPTIONS = {"score": float, "patience": float}


def read_camera(table: object, folder: Path, engines: Collection[str]) -> CameraSettings:
    """Check a camera's table, and return its settings. Paths are relative to `folder`."""
    if not isinstance(table, dict):  # it may be a URL with a password, so it is not quoted
        raise ConfigError('expected a table with a source, as in { source = "rtsp://door/live" }')
    types = {
        "source": read_by(partial(_read_source, folder=folder)),
        "motion": bool,
        **dict.fromkeys(["engine", "track", "zones", "lines", "verify"], Any),
        "anchor": str,
        **{name: kind for name, (kind, _) in _SOURCE_OPTIONS.items()},
    }
    keys = read_table(table, types, required=["source"])
    if "engine" not in keys and len(engines) > 1:
        raise ConfigError(f"the key 'engine' is missing; choose {listing(map(repr, engines))}")
    options = {
        name: check(name, keys[name])
        for name, (_, check) in _SOURCE_OPTIONS.items()
        if name in keys
    }
    if "verify" in keys:
        options["verify"] = _read_verify(keys["verify"], folder)
    tracker = _read_track(keys.get("track", False))
    zones = _read_shapes("zone", keys.get("zones", {}), {"dwell": float})
    written_source = str(table["source"]).strip()
    return CameraSettings(
        keys["source"],
        redacted(written_source),
        _read_engine_name(keys.get("engine", next(iter(engines))), engines),
        source_options=tuple(sorted(options.items())),
        motion=keys.get("motion", False),
        track=tracker is not None,
        tracker_options=tuple(sorted((tracker or {}).items())),
        zones=_outlines(zones),
        lines=_outlines(_read_shapes("line", keys.get("lines", {}), {})),
        anchor=keys.get("anchor", "bottom"),
        has_variables="${" in written_source,
        dwells=tuple((name, zone["dwell"]) for name, zone in zones.items() if "dwell" in zone),
    )


def _read_engine_name(value: object, engines: Collection[str]) -> str:
    return checks.choice("engine", str(value).strip(), engines)


def _read_track(value: object) -> dict[str, Any] | None:
    """Return the tracker's arguments from true or a table, or None from false."""
    if not isinstance(value, dict):
        return {} if _read_boolean("track", value) else None
    with error_context("track"):
        return read_table(value, _TRACKER_OPTIONS)


def _read_verify(value: object, folder: Path) -> bool | str:
    if not isinstance(value, str) or value.strip().lower() in ("true", "false"):
        return _read_boolean("verify", value)
    path = _resolve(value.strip(), folder)
    if not os.path.isfile(path):  # noqa: PTH113  (Path's raises on some names)
        raise ConfigError(f"verify is true, false or a file of certificates; {path} is no file")
    return path


def _read_boolean(name: str, value: object) -> bool:
    return bool(read_table({name: value}, {name: bool})[name])


def _read_shapes(kind: str, table: object, types: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Return each zone's or line's table by its name. A bare list stands for its `points`."""
    with error_context(f"{kind}s"):
        entries = check_table(table)
    shapes = {}
    for name, entry in entries.items():
        with error_context(f"{kind} {name!r}"):
            stated = entry if isinstance(entry, dict) else {"points": entry}
            shape = read_table(stated, {"points": Any, **types}, required=["points"])
            if "dwell" in shape:
                checks.positive("dwell", shape["dwell"])
        shapes[name] = shape | {"points": _read_points(shape["points"], f"The {kind} {name!r}")}
    return shapes


def _read_points(points: object, owner: str) -> tuple[Point, ...]:
    if not isinstance(points, list):
        raise ConfigError(f"{owner} needs a list of points, as in [[0, 216], [768, 216]].")
    return tuple(checked_point(parse_numbers(point), owner) for point in points)


def _outlines(shapes: Mapping[str, Mapping[str, Any]]) -> Outlines:
    return tuple((name, shape["points"]) for name, shape in shapes.items())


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
