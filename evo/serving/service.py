"""A server's running engines and cameras, and how they are reloaded and drained.

The reload lock is taken before the cameras' lock. The condition that counts an engine's users is
held only for a moment, and no lock is taken under it, so an event loop may take it.
"""

import contextlib
import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, Self, TypeVar

from evo._util.documents import error_context
from evo._util.text import counted, listing, redacted, unknown
from evo.cameras.camera import Camera, CameraUpdate
from evo.cameras.event_hub import EventHub
from evo.cameras.event_settings import EventSettings
from evo.cameras.settings import CameraSettings
from evo.engine.engine_set import EngineSet
from evo.engine.hosted import HostedEngine
from evo.engine.spec import EngineSetSpec, RuntimeSpec
from evo.errors import ConfigError
from evo.serving.inference import takes_images
from evo.serving.monitoring.activity import Activity, cause_of
from evo.serving.monitoring.metrics import EngineMeter, Metrics
from evo.serving.running_camera import RunningCamera

Part = TypeVar("Part")

log = logging.getLogger("evo")


class Setup(NamedTuple):
    """What a service is to run: its engines, its cameras by name, and where their events go."""

    engines: EngineSetSpec
    cameras: Mapping[str, CameraSettings]
    events: EventSettings | None = None


class Reload(NamedTuple):
    """A reload that is `running`, or has `succeeded` or `failed`, and since which Unix time."""

    status: str
    details: str  # what it changed, or why it failed
    at: float


class Service:
    """Runs engines and cameras in one thread budget, and is the server's EngineProvider.

    `read_setup` is called at the start, and again for each reload.

    A reload replaces the mappings `engines` and `cameras`, and never changes one.
    """

    def __init__(self, read_setup: Callable[[], Setup]) -> None:
        self.engines: Mapping[str, HostedEngine] = {}
        self.cameras: Mapping[str, RunningCamera] = {}
        self.ready = True
        self.last_reload: Reload | None = None
        self.events = EventHub()
        self.metrics = Metrics(lambda: self.engines, lambda: self.cameras, self.events)
        self._read_setup = read_setup
        self._setup = Setup(EngineSetSpec({}), {})  # as it was last read
        self._engine_set = EngineSet(lambda: self._setup.engines)
        self._activities: dict[str, Activity] = {}
        self._users = Counter[HostedEngine]()
        self._users_changed = threading.Condition()
        self._closers: list[threading.Thread] = []
        self._reload_lock, self._cameras_lock = threading.Lock(), threading.Lock()
        try:
            self._load()
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def origin(self) -> Path | None:
        """The config's path, or None if there is no config."""
        return self._setup.engines.origin

    @property
    def runtime(self) -> RuntimeSpec:
        return self._setup.engines.runtime

    @contextlib.contextmanager
    def use(self, name: str) -> Iterator[HostedEngine]:
        """Keep an engine open while the block lasts. It never blocks, and may raise KeyError."""
        with self._users_changed:
            if name not in self.engines:
                raise KeyError(unknown("engine", name, self.engines))
            engine = self.engines[name]
            self._users[engine] += 1
        try:
            yield engine
        finally:
            with self._users_changed:
                self._users[engine] -= 1
                if not self._users[engine]:
                    del self._users[engine]
                    self._users_changed.notify_all()

    def activity(self, name: str) -> Activity:
        """Return what the engine of this name has done. For an unknown name, nothing is kept."""
        return self._activities.get(name) or Activity()

    def reload(self) -> bool:
        """Read the setup again and change what differs. If it is bad, log why and return False."""
        with self._reload_lock:
            if not self.ready:
                return False
            self.last_reload = Reload("running", "", time.time())
            try:
                changes = "; ".join(self._load()) or "nothing has changed"
            except Exception as error:  # a task of the user's own may raise anything
                reason = redacted(cause_of(error))
                self.last_reload = Reload("failed", reason, time.time())
                self.metrics.count_reload(succeeded=False)
                log.error("The reload failed, and nothing has changed. %s", reason)
                return False
            self.metrics.count_reload(succeeded=True)
            self.last_reload = Reload(
                "succeeded", f"{changes[0].upper()}{changes[1:]}.", time.time()
            )
            log.info("Reloaded: %s.", changes)
            return True

    def drain(self) -> None:
        """Stop the cameras, and end the events after their last ones. The engines stay open."""
        self.ready = False
        with self._cameras_lock:
            _stop_cameras(self.cameras.values())
            self.events.close()

    def close(self) -> None:
        """Drain, and close the engines once they have answered the frames that they accepted."""
        self.drain()
        with self._reload_lock:
            for closer in self._closers:
                closer.join()
            self._engine_set.close()

    def _load(self) -> list[str]:
        """Put the setup in place, and describe what has changed."""
        old_budget = self._thread_budget()
        self._setup = self._read_setup()
        with self._cameras_lock:
            if self._setup.events and self.ready:  # first, as the quickest to fail
                self.events.open_store(self._setup.events, self._setup.cameras.values())
        self._engine_set.update(check=self._prepare_cameras)
        old_engines, old_cameras = self.engines, self.cameras
        self._switch_engines(self._engine_set.engines)
        have_outlets_changed = self._switch_outlets()
        self._switch_cameras(self._prepare_cameras(self.engines))  # again, under the new budget
        self._close_when_unused(_only_in(old_engines, self.engines))
        self.metrics.remove_unused()
        changes = [
            *_describe_changes("engine", old_engines, self.engines),
            *_describe_changes("camera", old_cameras, self.cameras),
        ]
        if have_outlets_changed:
            changes.append("changed the settings for events")
        budget = self._thread_budget()
        if budget != old_budget:
            changes.append(f"the budget is now {counted(budget, 'CPU thread')}")
        return changes

    def _thread_budget(self) -> int:
        """Return the budget that all the engines share, or 0 before the first is open."""
        return max((engine.plan.cpu_threads for engine in self.engines.values()), default=0)

    def _prepare_cameras(self, engines: Mapping[str, HostedEngine]) -> dict[str, RunningCamera]:
        """Return the running cameras that can stay, and new ones that are not yet started."""
        cameras = {}
        for name, settings in self._setup.cameras.items():
            engine, old = engines[settings.engine], self.cameras.get(name)
            if old and old.can_stay(settings, engines):
                cameras[name] = old
                continue
            with error_context(f"{self.origin}: camera {name!r}"):
                if not takes_images(engine):
                    raise ConfigError(
                        f"the engine {settings.engine!r} has no recipe for images; give it a "
                        "preprocess table, or a postprocess that brings one"
                    )
                camera = Camera(name, settings, engine, engines)
            cameras[name] = RunningCamera(camera, self._record_update)
        return cameras

    def _switch_engines(self, engines: Mapping[str, HostedEngine]) -> None:
        self._activities = {name: self.activity(name) for name in engines}
        for name, engine in engines.items():
            if engine is not self.engines.get(name):
                meter = EngineMeter(name, engine, self.metrics, self._activities[name])
                engine.add_observer(meter)
                _warn_of_outages(name, engine)
        with self._users_changed:
            self.engines = engines

    def _switch_outlets(self) -> bool:
        with self._cameras_lock:
            events = self._setup.events
            return events is not None and self.ready and self.events.configure(events)

    def _switch_cameras(self, cameras: Mapping[str, RunningCamera]) -> None:
        with self._cameras_lock:
            if not self.ready:
                return
            new_cameras = _only_in(cameras, self.cameras)
            for new in new_cameras:
                if old := self.cameras.get(new.name):
                    new.camera.take_over(old.camera)
            _stop_cameras(_only_in(self.cameras, cameras))  # first: a webcam takes one reader
            self.events.keep_cameras(each.camera for each in cameras.values())
            for new in new_cameras:
                self.metrics.count_update(CameraUpdate(new.name, counts=new.camera.counts()))
                self.events.admit(new.camera)
                new.start()
            self.cameras = cameras

    def _record_update(self, camera: Camera, update: CameraUpdate) -> None:
        self.metrics.count_update(update)
        self.events.record(camera, update)
        if update.frame and update.error and not camera.has_failed:  # so it is the engine's
            self.activity(camera.settings.engine).note("failed", cause_of(update.error))

    def _close_when_unused(self, engines: Collection[HostedEngine]) -> None:
        """Close replaced engines on other threads, so that no slow client delays a reload."""

        def close(engine: HostedEngine) -> None:
            with self._users_changed:
                self._users_changed.wait_for(lambda: engine not in self._users)
            engine.close()

        self._closers = [closer for closer in self._closers if closer.is_alive()]
        for engine in engines:
            closer = threading.Thread(target=close, args=[engine], name="evo-closer", daemon=True)
            closer.start()
            self._closers.append(closer)


def _warn_of_outages(name: str, engine: HostedEngine) -> None:
    """Log the devices that were down at opening. One that is set aside has been logged already."""
    for binding in engine.devices:
        if binding.runner.outage and not binding.set_aside:
            log.warning("Engine %r cannot reach %s: %s", name, binding.name, binding.runner.outage)


def _stop_cameras(cameras: Collection[RunningCamera]) -> None:
    """Stop cameras together, since each may wait a second for a source that is silent."""
    if cameras:
        with ThreadPoolExecutor(len(cameras), "evo-camera-stop") as pool:
            list(pool.map(RunningCamera.stop, cameras))


def _only_in(first: Mapping[str, Part], second: Mapping[str, Part]) -> list[Part]:
    return [part for name, part in first.items() if part is not second.get(name)]


def _describe_changes(kind: str, old: Mapping[str, Part], new: Mapping[str, Part]) -> list[str]:
    names_by_verb = {
        "added": [name for name in new if name not in old],
        "replaced": [name for name in new if name in old and old[name] is not new[name]],
        "removed": [name for name in old if name not in new],
    }
    return [
        f"{verb} {kind}{'s' if len(names) > 1 else ''} {listing(map(repr, names), 'and')}"
        for verb, names in names_by_verb.items()
        if names
    ]
