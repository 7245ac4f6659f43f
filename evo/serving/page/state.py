"""Describes a service's cameras and engines, as the JSON that the page shows."""

from collections.abc import Sequence
from datetime import tzinfo
from pathlib import Path
from typing import Any

from evo._util.text import redact_urls
from evo.cameras.camera import Camera
from evo.cameras.store.reader import StoreError
from evo.cameras.tracking.events import shape_of
from evo.cameras.tracking.line import Line
from evo.cameras.tracking.shape import Point
from evo.cameras.tracking.zone import Zone
from evo.engine.hosted import HostedEngine
from evo.serving.inference import is_detector, takes_images
from evo.serving.monitoring.activity import Activity
from evo.serving.monitoring.rates import INTERVAL_S
from evo.serving.page.notices import Notice, find_notices
from evo.serving.page.today import describe_today
from evo.serving.running_camera import RunningCamera
from evo.serving.service import Service

_FORMATS = {".json": "JSON", ".yaml": "YAML", ".yml": "YAML", ".toml": "TOML"}


def describe_service(service: Service, timezone: tzinfo | None) -> dict[str, Any]:
    """Return all that the page shows but pictures and history. It holds no camera's address."""
    notices, today = list(find_notices(service.last_reload, service.events)), None
    try:
        today = describe_today(service.events.store, timezone)
    except StoreError as error:
        notices.append(Notice("unreadable", "bad", "There is no history to show", str(error)))
    feed, origin = service.events.feed, service.origin
    return {
        "ready": service.ready,
        "config": origin and {"name": origin.name, "format": _FORMATS[origin.suffix.lower()]},
        "notices": [notice._asdict() for notice in notices],
        "sample_seconds": INTERVAL_S,
        "cameras": [_describe_camera(camera) for camera in service.cameras.values()],
        "engines": [
            _describe_engine(name, engine, service.activity(name))
            for name, engine in service.engines.items()
        ],
        "today": today,
        "store": {"identity": feed.identity, "last_seq": feed.last_seq},
    }


def _describe_camera(camera: RunningCamera) -> dict[str, Any]:
    frame = camera.latest_picture.frame if camera.latest_picture else None
    stats, counts = camera.stats(), camera.counts
    return {
        "name": camera.name,
        "engine": camera.settings.engine,
        "state": camera.state,
        "problem": camera.problem,
        "has_given_up": camera.has_given_up,
        "size": (frame.width, frame.height) if frame else None,
        "has_changed_size": camera.camera.has_changed_size,
        "rate": camera.rates.latest().rate or stats.rate,
        "dropped": stats.dropped,
        "since": camera.since,
        "regions": [
            _describe_region(region, camera.camera, counts[region.name])
            for region in camera.camera.regions
        ],
    }


def _describe_region(region: Zone | Line, camera: Camera, counts: dict[str, int]) -> dict[str, Any]:
    fields = {"name": region.name, "points": _points_for_config(region, camera)}
    if isinstance(region, Line):
        return fields | {"kind": "lines"}
    inside = counts["enter"] - counts["leave"]
    return fields | {"kind": "zones", "dwell": region.dwell, "inside": inside}


def _points_for_config(region: Zone | Line, camera: Camera) -> Sequence[Point]:
    """Return points that will mean the same place, whichever size the camera restarts with."""
    if not camera.has_changed_size or shape_of(region).is_in_fractions:
        return region.points
    return [(round(x, 4), round(y, 4)) for x, y in shape_of(region).in_picture(1, 1)]


def _describe_engine(name: str, engine: HostedEngine, activity: Activity) -> dict[str, Any]:
    spec, device_stats, samples = engine.spec, engine.stats().devices, activity.rates.samples()
    failing = {binding.name: binding.failing for binding in engine.devices}
    devices = []
    for device in engine.plan.devices:
        stats = device_stats[device.name]
        devices.append(
            {
                "name": device.name,
                "simulated": device.simulated,
                "precision": device.precision,
                "streams": device.streams,
                "failing": failing[device.name],
                "set_aside": stats.set_aside,
                "frames": activity.device_frames[device.name],
                "errors": activity.device_errors[device.name],
                "modelled": stats.modelled and stats.modelled.p50,
                **activity.device_rates(device.name).latest()._asdict(),
            }
        )
    return {
        "name": name,
        "model": _model_name(engine),
        "device_string": str(spec.devices),
        "run_mode": str(spec.run_mode),
        "takes_images": takes_images(engine),
        "is_detector": is_detector(engine),
        "since": activity.since,
        "troubles": {kind: trouble._asdict() for kind, trouble in activity.troubles.items()},
        "rates": [round(sample.rate, 3) for sample in samples],
        "latencies": [sample.latency and round(sample.latency, 6) for sample in samples],
        "devices": devices,
    }


def _model_name(engine: HostedEngine) -> str:
    """Return a built-in's or a hub's name, or a file's with its folder, which often says more."""
    model = engine.spec.model
    if isinstance(model, str) and not Path(model).is_absolute():
        return redact_urls(model)
    return "/".join(Path(model).parts[-2:])
