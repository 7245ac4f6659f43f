"""`evo check --config`: opens a config's engines, and checks its cameras without opening them."""

import contextlib
import dataclasses
import json
import os
from typing import Any

from evo._util.text import counted, escape_unprintable, listing, table
from evo.cameras.settings import CameraSettings
from evo.cli.camera_engines import with_trackers_engines
from evo.cli.console import print_text
from evo.cli.engines import cameras_of, open_engines
from evo.cli.run_cameras import create_cameras
from evo.config.schema import read_events
from evo.engine.spec import EngineSetSpec
from evo.errors import FrameError, warn
from evo.frames.files import expand


def check_config(spec: EngineSetSpec, as_json: bool) -> None:
    """Raise ConfigError at the config's first mistake, or else print its plans and cameras."""
    path, cameras = spec.origin, cameras_of(spec)
    assert path
    events = read_events(path)
    with contextlib.ExitStack() as stack:
        engines = open_engines(
            with_trackers_engines(spec, cameras.values()), stack, for_images=False
        )
        create_cameras(cameras, engines, path)
        plans = {name: engine.plan for name, engine in engines.items()}
    for name, camera in cameras.items():
        if not _has_source(camera):
            warn(f"{path}: camera {name!r}: the source {camera.shown_source} does not exist.")
    summaries = {name: _summarise(camera) for name, camera in cameras.items()}
    destinations = {"store": str(events.store), "outlets": list(events.outlets)}
    if as_json:
        details = {name: dataclasses.asdict(plan) for name, plan in plans.items()}
        print(json.dumps({"engines": details, "cameras": summaries, "events": destinations}))
        return
    amounts = f"{counted(len(plans), 'engine')} and {counted(len(cameras), 'camera')}"
    print_text(f"{path} is valid, with {amounts}.")
    for name, plan in plans.items():
        print_text(f"\nEngine {name}:\n{plan}")
    if cameras:
        header = "camera", *next(iter(summaries.values()))
        rows = [[*map(_to_cell, (name, *row.values()))] for name, row in summaries.items()]
        print_text(f"\n{table(header, rows)}")
        print_text("No camera was opened, so zones and lines have not met their pictures.")
    if events.is_stated or any(camera.zones or camera.lines for camera in cameras.values()):
        who = "Events go" if events.is_stated else "With evo serve, events go"
        outlets = f", and then to {listing(events.outlets, 'and')}" if events.outlets else ""
        print_text(f"{who} to {events.store}{outlets}.")


def _has_source(camera: CameraSettings) -> bool:
    """Return false if the source is a path that names no file."""
    try:
        return camera.file is None or any(map(os.path.exists, expand(str(camera.file))))
    except FrameError:
        return False


def _summarise(camera: CameraSettings) -> dict[str, Any]:
    return {
        "source": camera.shown_source,
        "engine": camera.engine,
        "max_fps": dict(camera.source_options).get("max_fps"),
        "motion": camera.motion,
        "track": camera.is_tracked,
        "zones": [name for name, _ in camera.zones],
        "lines": [name for name, _ in camera.lines],
    }


def _to_cell(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, list):
        value = ", ".join(value)
    return escape_unprintable(f"{value:g}" if isinstance(value, float) else value or "-")
