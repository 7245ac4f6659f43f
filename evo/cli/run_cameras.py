"""`evo run` on cameras: tracking, skipping still frames, events, and a summary of the counts."""

import contextlib
import dataclasses
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from evo._util.documents import error_context
from evo._util.progress import tracked
from evo._util.text import escape_unprintable, table
from evo.cameras.camera import Camera, CameraUpdate
from evo.cameras.cameras import Cameras
from evo.cameras.settings import CameraSettings
from evo.cameras.tracking.events import ANCHORS
from evo.cli.camera_engines import with_trackers_engines
from evo.cli.camera_flags import cameras_of_config, cameras_of_inputs
from evo.cli.console import print_status
from evo.cli.engines import open_engines
from evo.cli.event_sink import EventSink, open_hub
from evo.cli.inputs import MAX_OPEN_VIDEOS, Inputs
from evo.cli.options import Flags
from evo.cli.outputs import Outputs
from evo.cli.run_local import RowCounts, print_totals
from evo.cli.unused_flags import warn_unused
from evo.engine.hosted import HostedEngine
from evo.engine.spec import EngineSetSpec
from evo.errors import ConfigError, warn
from evo.output.events import open_events_file
from evo.output.records import Record
from evo.output.writer import Writer
from evo.pipeline.items import PipelineStats


def run_cameras(
    spec: EngineSetSpec,
    flags: Flags,
    inputs: Inputs | None,
    outputs: Outputs,
    limit: int | None,
) -> bool:
    """Run the inputs as cameras or, without any, the config's. Return whether none failed."""
    if inputs:
        settings = cameras_of_inputs(inputs, spec.only_name, flags)
    else:
        settings = cameras_of_config(spec, flags)
    if outputs.trace:
        raise ConfigError("--trace does not go with cameras; trace a plain run of their source.")
    if inputs and not settings:
        raise ConfigError(str(inputs.unmatched[0].error))
    if not any(camera.zones or camera.lines for camera in settings.values()):
        if outputs.events:
            raise ConfigError("--events has nothing to write; add a --zone or a --line.")
        warn_unused(flags, ["track_anchor"], "there is no --zone or --line")
    elif flags.get("anchor") in ANCHORS and "track_anchor" not in flags:
        warn("--anchor places a letterboxed picture. For zones and lines, give --track-anchor.")
    with contextlib.ExitStack() as stack:
        hub = open_hub(spec.origin, settings.values(), outputs, stack)
        spec = with_trackers_engines(spec, settings.values())
        used = {
            name: spec.engines[name] for each in settings.values() for name in each.engine_names
        }
        engines = open_engines(dataclasses.replace(spec, engines=used), stack, for_images=True)
        cameras = create_cameras(settings, engines, None if inputs else spec.origin)
        group_size = MAX_OPEN_VIDEOS if inputs and not inputs.cameras else len(cameras)
        inputs = inputs or _as_inputs(cameras)
        for engine in engines.values():
            outputs.check_no_overwrite(engine.model.path, inputs)
        writers = outputs.open_writers(cameras[0].engine, inputs, stack, cameras)
        write_event = None
        if outputs.events:
            is_live = any(camera.settings.is_live for camera in cameras)
            write_event = stack.enter_context(open_events_file(outputs.events, append=is_live))
        run = _Run(cameras, writers, EventSink(hub, write_event), limit)
        try:
            for record in inputs.unmatched[:limit]:
                run.write_record(record)
            for start in range(0, len(cameras), group_size):
                run.run_group(cameras[start : start + group_size])
        finally:  # Ctrl-C is the usual end of a camera's run
            is_all_stored = run.events.close()
            run.print_summary(engines)
    return is_all_stored and not run.counts.failed


def create_cameras(
    settings: Mapping[str, CameraSettings], engines: Mapping[str, HostedEngine], config: Path | None
) -> list[Camera]:
    """Give each camera its engine, or raise ConfigError if that cannot serve it."""
    cameras = []
    for name, camera in settings.items():
        with error_context(f"{config}: camera {name!r}") if config else contextlib.nullcontext():
            engines[camera.engine].resolved.require_recipe()
            cameras.append(Camera(name, camera, engines[camera.engine], engines))
    return cameras


class _Run:
    """Writes the cameras' rows and events, and counts them."""

    def __init__(
        self,
        cameras: Sequence[Camera],
        writers: Sequence[Writer],
        events: EventSink,
        limit: int | None,
    ) -> None:
        self.counts, self.events = RowCounts(), events
        self._cameras = {camera.name: camera for camera in cameras}
        self._writers, self._limit = writers, limit
        self._marks_skipped = any(camera.settings.motion for camera in cameras)
        self._stats = PipelineStats()
        self._started = time.perf_counter()

    def run_group(self, group: Sequence[Camera]) -> None:
        """Run some cameras until they end, or the run does."""
        if self._has_reached_limit():
            return
        for camera in group:
            self.events.admit(camera)
        cameras = Cameras(group)
        try:
            with cameras:
                for update in tracked(cameras, "Running", self._limit):
                    self._write_update(update)
                    if self._has_reached_limit():
                        break
        finally:
            self._stats |= cameras.stats()
            for update in cameras:  # which are closed, so these are their last events
                self._write_events(update)

    def write_record(self, record: Record) -> None:
        if self._marks_skipped:
            record = dataclasses.replace(record, skipped=bool(record.skipped))
        for writer in self._writers:
            writer.write(record)
        self.counts.add(record.source, record.error)

    def print_summary(self, engines: Mapping[str, HostedEngine]) -> None:
        for name, engine in engines.items():
            title = f"Engine {name}:\n" if len(engines) > 1 else ""
            print_status(f"\n{title}{engine.stats()}")
        print_status(f"\n{self._stats}")
        rows = [
            (escape_unprintable(source), escape_unprintable(name), _describe_counts(counts))
            for source in self._stats
            for name, counts in self._cameras[source].counts().items()
        ]
        if rows:
            print_status(f"\n{table(('source', 'zone or line', 'events'), rows)}")
        print_totals(engines.values(), self.counts, time.perf_counter() - self._started)

    def _has_reached_limit(self) -> bool:
        return self.counts.succeeded + self.counts.failed == self._limit

    def _write_update(self, update: CameraUpdate) -> None:
        self._write_events(update)  # first, because Ctrl-C may cut the slower outputs short
        if update.ended:
            for writer in self._writers:
                writer.end_source(update.source)
            return
        camera, result = self._cameras[update.source], update.result
        if result and update.tracks is not None:
            result = dataclasses.replace(result, value=update.tracks)
        self.write_record(
            Record(
                update.source,
                result,
                update.error,
                update.frame,
                update.dropped,
                camera.task,
                camera.regions,
                update.skipped or None,
            )
        )

    def _write_events(self, update: CameraUpdate) -> None:
        self.events.record(self._cameras[update.source], update)


def _describe_counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {kind}" for kind, count in counts.items())


def _as_inputs(cameras: Iterable[Camera]) -> Inputs:
    """Return a config's cameras as Inputs, from which the outputs learn their names and files."""
    inputs = Inputs([], {})
    for camera in cameras:
        if camera.settings.file is None:
            inputs.cameras[camera.name] = camera.settings.source
        else:
            inputs.videos[camera.name] = camera.settings.file
    return inputs
