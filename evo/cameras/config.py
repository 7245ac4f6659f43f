"""Reading one camera's table in a config."""

import contextlib
import os
import re
from collections.abc import Callable, Collection, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from evo._util import checks
from evo._util.documents import error_context
from evo._util.tables import read_by, read_table
from evo._util.text import listing, redacted
from evo._util.variables import expand_variables
from evo.cameras.settings import CameraSettings, Outlines, ignored_area
from evo.cameras.tracking.shape import Point, checked_point
from evo.errors import ConfigError
from evo.frames import color
from evo.frames.sources.opening import is_camera

_POINTS = TypeAdapter(list[list[float]])
# The keyword arguments of `open_source`, besides `verify`: each one's type, and its check.
_SOURCE_OPTIONS: dict[str, tuple[type, Callable[[str, Any], object]]] = {
    **dict.fromkeys(["max_fps", "timeout", "fps"], (float, checks.positive)),
    **dict.fromkeys(["width", "height"], (int, partial(checks.whole_number, least=1))),
    "live": (bool, lambda name, value: value),
    "pixel_format": (str, partial(checks.choice, options=("nv12", "i420"))),
    "color_space": (str, partial(checks.choice, options=color.LUMA_WEIGHTS)),
    "color_range": (str, partial(checks.choice, options=color.RANGES)),
}


def read_camera(table: object, folder: Path, engines: Collection[str]) -> CameraSettings:
    """Check a camera's table, and return its settings. Paths are relative to `folder`."""
    if not isinstance(table, dict):  # it may be a URL with a password, so it is not quoted
        raise ConfigError('expected a table with a source, as in { source = "rtsp://door/live" }')
    types = {
        "source": read_by(partial(_read_source, folder=folder)),
        "motion": bool,
        **dict.fromkeys(["engine", "track", "zones", "lines", "ignore", "verify"], Any),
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
    track = keys.get("track", False)
    tracker = _read_tracker(track, engines) if isinstance(track, dict) else {}
    appearance, attributes = tracker.pop("appearance", None), tracker.pop("attributes", ())
    zones = _read_shapes("zone", keys.get("zones", {}), {"dwell": float})
    written_source = str(table["source"]).strip()
    return CameraSettings(
        keys["source"],
        redacted(written_source),
        _read_engine_name(keys.get("engine", next(iter(engines))), engines),
        source_options=tuple(sorted(options.items())),
        motion=keys.get("motion", False),
        track=isinstance(track, dict) or _read_boolean("track", track),
        tracker_options=tuple(sorted(tracker.items())),
        zones=_outlines(zones),
        lines=_outlines(_read_shapes("line", keys.get("lines", {}), {})),
        anchor=keys.get("anchor", "bottom"),
        has_variables="${" in written_source,
        dwells=tuple((name, zone["dwell"]) for name, zone in zones.items() if "dwell" in zone),
        ignore=_read_ignore(keys.get("ignore", [])),
        appearance=appearance,
        attributes=attributes,
    )


def _read_engine_name(value: object, engines: Collection[str]) -> str:
    return checks.choice("engine", str(value).strip(), engines)


def _read_tracker(table: object, engines: Collection[str]) -> dict[str, Any]:
    """Return Tracker's arguments, with names in place of engines."""

    def read_attributes(value: object) -> tuple[tuple[str, str], ...]:
        names = read_table(value, {}, others=Any)
        return tuple((name, _read_engine_name(names[name], engines)) for name in names)

    types = {
        **dict.fromkeys(["score", "patience", "similarity", "remember"], float),
        "appearance": read_by(partial(_read_engine_name, engines=engines)),
        "attributes": read_by(read_attributes),
    }
    with error_context("track"):
        keys = read_table(table, types)
        if "appearance" not in keys and (unused := keys.keys() & {"similarity", "remember"}):
            raise ConfigError(f"{min(unused)} needs appearance, the name of an embedding engine")
    return keys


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
        entries = read_table(table, {}, others=Any)
    shapes = {}
    for name, entry in entries.items():
        with error_context(f"{kind} {name!r}"):
            stated = entry if isinstance(entry, dict) else {"points": entry}
            shape = read_table(stated, {"points": Any, **types}, required=["points"])
            if "dwell" in shape:
                checks.positive("dwell", shape["dwell"])
        shapes[name] = shape | {"points": _read_points(shape["points"], f"The {kind} {name!r}")}
    return shapes


def _read_ignore(areas: object) -> tuple[tuple[Point, ...], ...]:
    """Return the points of each area in a list. One area may stand alone."""
    if not isinstance(areas, list):
        raise ConfigError("ignore is a list of areas, as in [[[0, 0], [0.2, 0], [0.2, 0.3]]].")
    first = areas[0] if areas else None
    if isinstance(first, list) and first and not isinstance(first[0], list):
        areas = [areas]
    with error_context("ignore"):
        tables = (area if isinstance(area, dict) else {"points": area} for area in areas)
        outlines = [read_table(table, {"points": Any}, ["points"])["points"] for table in tables]
    return tuple(_read_points(points, ignored_area(index)) for index, points in enumerate(outlines))


def _read_points(points: Any, owner: str) -> tuple[Point, ...]:
    if not isinstance(points, list):
        raise ConfigError(f"{owner} needs a list of points, as in [[0, 216], [768, 216]].")
    with contextlib.suppress(ValidationError):  # numbers may be in quotes
        if not any(isinstance(x, bool) for each in points if isinstance(each, list) for x in each):
            points = _POINTS.validate_python(points)
    return tuple(checked_point(point, owner) for point in points)


def _outlines(shapes: Mapping[str, Mapping[str, Any]]) -> Outlines:
    return tuple((name, shape["points"]) for name, shape in shapes.items())


def _read_source(value: object, folder: Path) -> str | int:
    """Return a URL, a webcam's number or a path, with its variables expanded."""
    if isinstance(value, bool) or not isinstance(value, str | int):
        raise ConfigError(f"expected a URL, a path or a number, not a {type(value).__name__}")
    address = expand_variables(str(value).strip())
    if not address:
        raise ConfigError("it is empty; give a URL, a path or a webcam's number")
    if re.fullmatch(r"[0-9]{1,9}", address):
        return int(address)
    return address if is_camera(address) else _resolve(address, folder)


def _resolve(path: str, folder: Path) -> str:
    return str(folder / os.path.expanduser(path))  # noqa: PTH111  (Path's raises on ~nobody)
