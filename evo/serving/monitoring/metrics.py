"""A server's Prometheus metrics. Every label's values come from the config or from a fixed list."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from time import perf_counter
from typing import Any

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
)
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from evo._util.text import redact_urls
from evo.cameras.camera import CameraUpdate
from evo.cameras.event_hub import EventHub
from evo.engine.hosted import HostedEngine
from evo.scheduling.bindings import Attempt, DeviceBinding, Observer, Request
from evo.serving.monitoring.activity import Activity
from evo.serving.monitoring.event_metrics import EventCollector
from evo.serving.running_camera import RunningCamera, engine_seconds

REFUSALS = {
    400: "bad_request",
    401: "unauthorized",
    403: "forbidden",
    404: "not_found",
    408: "timeout",
    413: "too_large",
    429: "queue_full",
    503: "unavailable",
}
_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)
_STAY_BUCKETS = (1, 2, 5, 10, 20, 30, 60, 120, 300, 600, 1200, 1800, 3600, 7200)
_OUTCOMES = "status", "backend"  # the labels that do not say whose a series is
_DEVICE_LABELS = "engine", "device", "simulated"


class Metrics:
    """Holds the counters by name, so that they go on when a reload replaces what they count."""

    def __init__(
        self,
        engines: Callable[[], Mapping[str, HostedEngine]],
        cameras: Callable[[], Mapping[str, RunningCamera]],
        events: EventHub,
    ) -> None:
        # Otherwise each series has a twin, `_created`, that holds only its start time.
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = CollectorRegistry()
        self.registry.register(_StateCollector(engines, cameras))
        self.registry.register(EventCollector(events))
        ProcessCollector(registry=self.registry)
        self._engines, self._cameras = engines, cameras
        self._labelled: list[Counter | Gauge | Histogram] = []

        engine, device, camera = ["engine"], _DEVICE_LABELS, ["camera"]
        self.frames = self._add(
            Counter, "engine_frames", "Frames that have ended, by how.", ["engine", "status"]
        )
        self.pending = self._add(
            Gauge, "engine_pending_frames", "Frames accepted and not yet ended.", engine
        )
        self.latency = self._add(
            Histogram, "engine_latency_seconds", "From a frame's arrival to its result.", engine
        )
        self.device_frames = self._add(Counter, "device_frames", "Frames run.", device)
        self.backend_frames = self._add(
            Counter, "backend_frames", "Frames run, by what ran them.", [*device, "backend"]
        )
        self.device_errors = self._add(Counter, "device_errors", "Failures and timeouts.", device)
        self.device_wait = self._add(
            Histogram, "device_wait_seconds", "A frame's time in the queue.", device
        )
        self.device_latency = self._add(
            Histogram, "device_latency_seconds", "A frame's time on the device.", device
        )
        self._camera_frames = self._add(Counter, "camera_frames", "Frames with a result.", camera)
        self._camera_errors = self._add(
            Counter, "camera_errors", "Failed frames and failed connections.", camera
        )
        self._camera_dropped = self._add(
            Counter, "camera_dropped_frames", "Frames dropped to keep up.", camera
        )
        self._camera_skipped = self._add(
            Counter, "camera_skipped_frames", "Frames not inferred, as nothing moved.", camera
        )
        self._camera_latency = self._add(
            Histogram, "camera_latency_seconds", "The engine's time for a frame.", camera
        )
        self._camera_events = self._add(
            Counter, "camera_events", "Events at zones and lines.", ["camera", "region", "kind"]
        )
        zone = ["camera", "region"]
        self._occupancy = self._add(Gauge, "zone_occupancy", "Objects in the zone now.", zone)
        self._stays = self._add(
            Histogram, "zone_stay_seconds", "The length of a visit.", zone, _STAY_BUCKETS
        )
        self._refused = Counter(
            "evo_http_refused_requests", "Requests refused.", ["reason"], registry=self.registry
        )
        self._reloads = Counter(
            "evo_reloads", "Reloads of the config.", ["status"], registry=self.registry
        )
        self._last_reload = Gauge(
            "evo_last_reload_successful", "0 if the last reload failed.", registry=self.registry
        )
        self._last_reload.set(1)
        for reason in REFUSALS.values():
            self._refused.labels(reason)
        for status in "success", "failure":
            self._reloads.labels(status)

    def count_reply(self, status: int) -> None:
        """Count an HTTP reply if it is a refusal."""
        if status in REFUSALS or 400 <= status < 500:
            self._refused.labels(REFUSALS.get(status, REFUSALS[400])).inc()

    def count_reload(self, succeeded: bool) -> None:
        self._reloads.labels("success" if succeeded else "failure").inc()
        self._last_reload.set(succeeded)

    def count_update(self, update: CameraUpdate) -> None:
        """Count a camera's update. An empty one starts the camera's series at 0."""
        camera = _label(update.source)
        self._camera_frames.labels(camera).inc(update.result is not None)
        self._camera_errors.labels(camera).inc(update.error is not None)
        self._camera_dropped.labels(camera).inc(update.dropped)
        self._camera_skipped.labels(camera).inc(update.skipped)
        latency = self._camera_latency.labels(camera)
        if update.result and not update.skipped:
            latency.observe(engine_seconds(update.result))
        if update.frame is None:
            for region, kinds in update.counts.items():
                for kind in kinds:
                    self._camera_events.labels(camera, _label(region), kind)
        for zone, occupancy in update.occupancy.items():
            self._occupancy.labels(camera, _label(zone)).set(occupancy)
            self._stays.labels(camera, _label(zone))
        for event in update.events:
            self._camera_events.labels(camera, _label(event.name), event.kind).inc()
            if event.kind == "leave":
                self._stays.labels(camera, _label(event.name)).observe(event.seconds)

    def remove_unused(self) -> None:
        """Remove the series of the engines, devices, cameras and regions that are gone."""
        used: set[tuple[str, ...]] = set()
        for name, engine in self._engines().items():
            used.add(("engine", _label(name)))
            for binding in engine.devices:
                used.add(("engine", *_device_labels(name, binding)))
        for name, camera in self._cameras().items():
            used.add(("camera", _label(name)))
            for region, kinds in camera.counts.items():
                used.add(("camera", _label(name), _label(region)))
                used.update(("camera", _label(name), _label(region), kind) for kind in kinds)
        for metric in self._labelled:
            series = {
                tuple(item for item in sample.labels.items() if item[0] != "le")
                for family in metric.collect()
                for sample in family.samples
            }
            for labels in series:
                owner = labels[0][0], *(value for key, value in labels if key not in _OUTCOMES)
                if owner not in used:
                    metric.remove(*(value for _, value in labels))

    def _add(
        self,
        kind: Any,
        name: str,
        text: str,
        labels: Iterable[str],
        buckets: Sequence[float] = _BUCKETS,
    ) -> Any:
        options = {"buckets": buckets} if kind is Histogram else {}
        metric = kind(f"evo_{name}", text, labels, registry=self.registry, **options)
        self._labelled.append(metric)
        return metric


class EngineMeter(Observer):
    """Records what one engine does in the metrics, and in its name's activity."""

    def __init__(
        self, name: str, engine: HostedEngine, metrics: Metrics, activity: Activity
    ) -> None:
        self._name, self._activity = name, activity
        self._backend_frames = metrics.backend_frames
        self._device_rates = {each: activity.device_rates(each.name) for each in engine.devices}
        self._frames: dict[str | None, Counter] = {
            status: metrics.frames.labels(_label(name), status)
            for status in ("completed", "failed", "cancelled")
        }
        self._pending = metrics.pending.labels(_label(name))
        self._latency = metrics.latency.labels(_label(name))

        def by_device(metric: Any) -> dict[DeviceBinding, Any]:
            bindings = engine.devices
            return {binding: metric.labels(*_device_labels(name, binding)) for binding in bindings}

        self._device_frames = by_device(metrics.device_frames)
        self._device_errors = by_device(metrics.device_errors)
        self._device_wait = by_device(metrics.device_wait)
        self._device_latency = by_device(metrics.device_latency)

    def request_admitted(self, request: Request) -> None:
        self._pending.inc()

    def request_finished(self, request: Request) -> None:
        self._pending.dec()
        self._frames[request.status].inc()
        if request.status == "completed":
            seconds = perf_counter() - request.received_at
            self._latency.observe(seconds)
            self._activity.rates.add(seconds)

    def call_ended(self, attempt: Attempt, now: float) -> None:
        binding, request = attempt.binding, attempt.request
        if attempt.succeeded and attempt.called_at and not request.is_probe:
            self._device_frames[binding].inc()
            self._backend_frames.labels(*_device_labels(self._name, binding), attempt.backend).inc()
            self._device_wait[binding].observe(attempt.called_at - request.queued_at)
            self._device_latency[binding].observe(now - attempt.called_at)
            self._device_rates[binding].add(now - attempt.called_at)
            self._activity.device_frames[binding.name] += 1

    def device_failed(self, binding: DeviceBinding) -> None:
        self._device_errors[binding].inc()
        self._activity.device_errors[binding.name] += 1


class _StateCollector(Collector):
    """Reads the gauges when they are scraped."""

    def __init__(
        self,
        engines: Callable[[], Mapping[str, HostedEngine]],
        cameras: Callable[[], Mapping[str, RunningCamera]],
    ) -> None:
        self._engines, self._cameras = engines, cameras

    def collect(self) -> Iterator[GaugeMetricFamily]:
        queued = GaugeMetricFamily(
            "evo_engine_queued_frames", "Frames that wait for a device.", labels=["engine"]
        )
        device_up = GaugeMetricFamily(
            "evo_device_up", "0 while the device is failing.", labels=_DEVICE_LABELS
        )
        camera_up = GaugeMetricFamily(
            "evo_camera_up", "1 while the camera's frames give results.", labels=["camera"]
        )
        for name, engine in self._engines().items():
            queued.add_metric([_label(name)], engine.count_queued())
            for binding in engine.devices:
                device_up.add_metric(_device_labels(name, binding), not binding.failing)
        for name, camera in self._cameras().items():
            camera_up.add_metric([_label(name)], camera.state == "up")
        yield from (queued, device_up, camera_up)


def _device_labels(engine: str, binding: DeviceBinding) -> tuple[str, str, str]:
    return _label(engine), binding.name, "true" if binding.simulated else "false"


def _label(name: str) -> str:
    """Return a name as valid UTF-8, and without a password if it is a URL."""
    return redact_urls(name).encode(errors="backslashreplace").decode()
