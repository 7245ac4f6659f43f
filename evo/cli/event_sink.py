"""Where the events of `evo run` go: to the config's store and outlets, and to --events."""

import contextlib
from collections.abc import Callable, Iterable
from pathlib import Path

from evo.cameras.camera import Camera, CameraUpdate
from evo.cameras.event_hub import EventHub
from evo.cameras.settings import CameraSettings
from evo.cameras.tracking.events import Event
from evo.cli.console_log import log_to_console
from evo.cli.outputs import Outputs
from evo.config.schema import read_events
from evo.output.overwrite_guard import check_no_overwrite


def open_hub(
    config: Path | None,
    cameras: Iterable[CameraSettings],
    outputs: Outputs,
    stack: contextlib.ExitStack,
) -> EventHub:
    """Return a hub that `stack` closes. It does nothing unless the config has [events]."""
    hub = stack.enter_context(contextlib.closing(EventHub()))
    settings = read_events(config) if config else None
    if settings and settings.is_stated:
        check_no_overwrite({"--output": outputs.file, "--events": outputs.events}, [settings.store])
        log_to_console()
        hub.open_store(settings, cameras)
        hub.configure(settings)
    return hub


class EventSink:
    """Gives events to a hub and a file. If there is a store, the file gets them from there."""

    def __init__(self, hub: EventHub, write_event: Callable[[Event], None] | None) -> None:
        self._hub, self._write_event = hub, write_event
        self._written = 0  # the last `seq` in the file

    def admit(self, camera: Camera) -> None:
        self._hub.admit(camera)

    def record(self, camera: Camera, update: CameraUpdate) -> None:
        if self._hub.recorder:
            self._hub.record(camera, update)
            self._write_stored()
        else:
            self._write(update.events)

    def close(self) -> bool:
        """Write the last events, and those that the store could not take. Return if it took all."""
        unstored, recorder = self._hub.close(), self._hub.recorder
        self._write_stored()
        self._write(unstored)
        return not (unstored or (recorder and recorder.lost))

    def _write_stored(self) -> None:
        feed = self._hub.feed
        while self._write_event and max(self._written, feed.first_seq) < feed.last_seq:
            events, self._written = feed.read(max(self._written, feed.first_seq))
            self._write(events)

    def _write(self, events: Iterable[Event]) -> None:
        if self._write_event:
            for event in events:
                self._write_event(event)
