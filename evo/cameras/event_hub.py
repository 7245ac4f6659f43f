"""Takes the cameras' updates to the event store, and from there to the outlets."""

import logging
import threading
import time
from collections.abc import Iterable, Mapping

from evo._util.text import counted
from evo.cameras.camera import Camera, CameraUpdate
from evo.cameras.event_settings import EventSettings, MqttSettings, WebhookSettings
from evo.cameras.outlets.delivery import Delivery, Outlet
from evo.cameras.outlets.mqtt_topics import CameraState
from evo.cameras.outlets.webhook import Webhook
from evo.cameras.settings import CameraSettings
from evo.cameras.snapshots import take_snapshot
from evo.cameras.store.feed import Feed
from evo.cameras.store.reader import StoreReader
from evo.cameras.store.recorder import Recorder
from evo.cameras.store.writer import Entry
from evo.cameras.tracking.events import Event
from evo.errors import ConfigError

_LAST_DELIVERIES_S = 5.0  # at the end; what is left then goes out after the next start

log = logging.getLogger("evo")


class EventHub:
    """The store and the outlets of one config. Only `record` is for several threads at once.

    recorder: None while nothing can give events, so that any number of such servers may run.
    deliveries: by the outlet's name. A change replaces the mapping, and never alters it.
    """

    def __init__(self) -> None:
        self.feed = Feed()
        self.recorder: Recorder | None = None
        self.deliveries: Mapping[str, Delivery] = {}
        self._settings: EventSettings | None = None
        self._states: dict[str, CameraState] = {}
        self._knows_all_cameras = False
        self._states_lock = threading.Lock()

    @property
    def store(self) -> StoreReader:
        return self.feed.store

    def open_store(self, settings: EventSettings, cameras: Iterable[CameraSettings]) -> None:
        """Open the store, for writing if there will be events or outlets, or raise ConfigError."""
        if self.recorder and self.recorder.path != settings.store:
            raise ConfigError(
                f"The event store is {self.recorder.path}, and changing it needs a restart."
            )
        if not self.recorder:
            self.feed.store = StoreReader(settings.store)
            if settings.outlets or any(camera.zones or camera.lines for camera in cameras):
                self.recorder = Recorder(settings.store, self.feed, settings.keep_days)

    def configure(self, settings: EventSettings) -> bool:
        """Put settings in place, after `open_store`. Return whether they differ from the last."""
        old, self._settings = self._settings, settings
        if self.recorder:
            self.recorder.keep_days = settings.keep_days
            self._switch_outlets(old.outlets if old else {}, settings.outlets, self.recorder)
        return old != settings

    def admit(self, camera: Camera) -> None:
        """Have a camera that is about to start go on from the last id in its events."""
        if self.recorder:
            camera.number_after(self.recorder.last_id(camera.name))

    def record(self, camera: Camera, update: CameraUpdate) -> None:
        """Take a camera's update, on its own thread. It waits for no disk and no receiver."""
        if not self.recorder:
            return
        has_snapshots = self._settings is not None and self._settings.snapshots
        entries = [
            Entry.of(event, take_snapshot(event, update.frame_of(event)) if has_snapshots else None)
            for event in update.events
        ]
        self.recorder.add(update.source, entries, camera.open_visits())
        state = _state_after(update)
        if state != self._states.get(update.source):
            with self._states_lock:
                self._states[update.source] = state
                self._show_states()

    def keep_cameras(self, cameras: Iterable[Camera]) -> None:
        """Take all of a config's cameras, so that the outlets forget any others."""
        with self._states_lock:
            self._states = {
                camera.name: self._states.get(camera.name)
                or _state_after(CameraUpdate(camera.name, counts=camera.counts()))
                for camera in cameras
            }
            self._knows_all_cameras = True
            self._show_states()

    def close(self) -> list[Event]:
        """Store and deliver the last events. Return those that could not be stored, once."""
        if self.feed.is_closed:
            return []
        unstored = self.recorder.finish() if self.recorder else []
        self.feed.close()
        deadline = time.monotonic() + _LAST_DELIVERIES_S
        for delivery in self.deliveries.values():
            delivery.catch_up(deadline - time.monotonic())
        for delivery in self.deliveries.values():
            delivery.stop()
            if delivery.backlog:
                left = counted(delivery.backlog, "event")
                log.warning("Left for %s until the next start: %s.", delivery.name, left)
        if self.recorder:
            self.recorder.close()
        return unstored

    def _switch_outlets(
        self,
        old: Mapping[str, WebhookSettings | MqttSettings],
        new: Mapping[str, WebhookSettings | MqttSettings],
        recorder: Recorder,
    ) -> None:
        kept = {name: each for name, each in self.deliveries.items() if old[name] == new.get(name)}
        for name in self.deliveries.keys() - kept.keys():
            self.deliveries[name].stop()  # first, so that no address has two senders
            backlog = self.deliveries[name].backlog
            if backlog and all(each.key != old[name].key for each in new.values()):
                left = counted(backlog, "event")
                log.warning("Never sent to %s, whose URL is no longer given: %s.", name, left)
        self.deliveries = {
            name: kept.get(name) or Delivery(name, each.key, self._open(each), self.feed, recorder)
            for name, each in new.items()
        }
        with self._states_lock:
            self._show_states()

    def _open(self, settings: WebhookSettings | MqttSettings) -> Outlet:
        if isinstance(settings, MqttSettings):
            from evo.cameras.outlets.mqtt import Mqtt  # which needs an extra

            return Mqtt(settings, self.feed.identity)
        return Webhook(settings)

    def _show_states(self) -> None:
        for delivery in self.deliveries.values():
            delivery.outlet.show(dict(self._states), self._knows_all_cameras)


def _state_after(update: CameraUpdate) -> CameraState:
    kinds = {name: list(counts) for name, counts in update.counts.items()}
    return CameraState(update.result is not None, update.occupancy, kinds)
