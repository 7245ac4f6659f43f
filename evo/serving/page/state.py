"""Describes a service's cameras, engines and events, as the JSON that the page shows."""

from collections.abc import Sequence
from typing import Any

from evo.cameras.camera import Camera
from evo.cameras.store.query import Query
from evo.cameras.tracking.events import shape_of
from evo.cameras.tracking.line import Line
from evo.cameras.tracking.shape import Point
from evo.cameras.tracking.zone import Zone
from evo.engine.hosted import HostedEngine
from evo.serving.inference import takes_images
from evo.serving.monitoring.rates import INTERVAL_S, Sample
from evo.serving.running_camera import RunningCamera
from evo.serving.service import Service

_RECENT_EVENTS = 50


def describe_service(service: Service) -> dict[str, Any]:
    """Return all that the page shows, except the pictures. It holds no camera's address."""
    return {
        "ready": service.ready,
        "sample_seconds": INTERVAL_S,
        "cameras": [_describe_camera(camera) for camera in service.cameras.values()],
        "engines": [
            _describe_engine(name, engine, service.rates(name))
            for name, engine in service.engines.items()
        ],
        "events": [
            {"number": event.seq, **event._asdict()}
            for event in service.events.store.latest(Query(), limit=_RECENT_EVENTS)
        ],
    }


def _describe_camera(camera: RunningCamera) -> dict[str, Any]:
    frame = camera.latest.frame if camera.latest else None
    samples, stats, counts = camera.rates.samples(), camera.stats(), camera.counts
    size = (frame.width, frame.height) if frame else None
    return {
        "name": camera.name,
        "engine": camera.settings.engine,
        "state": camera.state,
        "problem": camera.problem,
        "has_given_up": camera.has_given_up,
        "size": size,
        "has_changed_size": camera.camera.has_changed_size,
        "rate": _recent_rate(samples) if samples else stats.rate,
        "dropped": stats.dropped,
        "regions": [
            {
                "name": region.name,
                "kind": "zones" if isinstance(region, Zone) else "lines",
                "points": _points_for_config(region, camera.camera),
                "counts": counts[region.name],
            }
            for region in camera.camera.regions
        ],
    }


def _points_for_config(region: Zone | Line, camera: Camera) -> Sequence[Point]:
    """Return points that will mean the same place, whichever size the camera restarts with."""
    return shape_of(region).in_picture(1, 1) if camera.has_changed_size else region.points


def _recent_rate(samples: list[Sample]) -> float:
    """Return the mean of the last few rates, which is steadier than one for a slow camera."""
    recent = samples[-3:]
    return sum(sample.rate for sample in recent) / len(recent)


def _describe_engine(name: str, engine: HostedEngine, samples: list[Sample]) -> dict[str, Any]:
    spec, device_stats = engine.spec, engine.stats().devices
    failing = {binding.name: binding.failing for binding in engine.devices}
    return {
        "name": name,
        "device_string": str(spec.devices),
        "run_mode": str(spec.run_mode),
        "takes_images": takes_images(engine),
        "rates": [sample.rate for sample in samples],
        "latencies": [sample.latency and round(sample.latency.p50, 6) for sample in samples],
        "devices": [
            {
                "name": device.name,
                "simulated": device.simulated,
                "precision": device.precision,
                "streams": device.streams,
                "failing": failing[device.name],
                "set_aside": device_stats[device.name].set_aside,
                "frames": device_stats[device.name].frames,
                "errors": device_stats[device.name].errors,
            }
            for device in engine.plan.devices
        ],
    }
