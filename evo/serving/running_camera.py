"""One camera of a server, on a thread of its own so that its failure harms no other."""

import logging
import threading
import time
from collections.abc import Callable, Mapping

from evo._util.text import redacted
from evo.cameras.camera import Camera, CameraUpdate
from evo.cameras.cameras import Cameras
from evo.cameras.settings import CameraSettings
from evo.engine.hosted import HostedEngine
from evo.engine.result import Result
from evo.pipeline.items import SourceStats
from evo.serving.monitoring.rates import Rates

_LOG_INTERVAL_S = 10.0

log = logging.getLogger("evo")


class RunningCamera:
    """Runs a camera and keeps its latest state, which any thread may read.

    camera: has the `engine`, the `task` that draws its values, and the `regions`.
    latest: the last update that had a frame and a result, or None before the first.
    latest_picture: the last that had a frame, even if nothing could be made of it.
    since: the Unix time at which it started.
    counts: by the name of each zone and line, its number of each kind of event.
    rates: its rate over the last minutes, with the engine's time for each frame.
    """

    def __init__(self, camera: Camera, on_update: Callable[[Camera, CameraUpdate], None]) -> None:
        self.camera, self.name, self.settings = camera, camera.name, camera.settings
        self.latest: CameraUpdate | None = None
        self.latest_picture: CameraUpdate | None = None
        self.since = time.time()
        self.counts = camera.counts()
        self.rates = Rates()
        self._on_update = on_update
        self._error: str | None = None  # of the last update
        self._has_ended = False
        self._logged_at = -_LOG_INTERVAL_S
        self._logged_error: str | None = None  # until it has recovered
        self._frames_in_flight = camera.frames_in_flight()
        self._cameras = Cameras([camera])
        self._thread = threading.Thread(target=self._run, name="evo-camera", daemon=True)

    @property
    def state(self) -> str:
        """One of starting, up, down and ended. Only a source that has an end, ends."""
        if self._error:
            return "down"
        if self._has_ended:
            return "ended"
        return "up" if self.latest else "starting"

    @property
    def problem(self) -> str | None:
        """Why the camera is down, without any password, or None if it is not."""
        return self._error

    @property
    def has_given_up(self) -> bool:
        """Whether an error has stopped it, so that only starting it again can help."""
        return self._has_ended and self._error is not None

    def can_stay(self, settings: CameraSettings, engines: Mapping[str, HostedEngine]) -> bool:
        """Return whether a reload that wants these should leave the camera running as it is."""
        if self.settings != settings or self.has_given_up:
            return False
        if any(engine is not engines[name] for name, engine in self.camera.engines.items()):
            return False
        # Only a new start lets it use the streams of a larger thread budget.
        return self._has_ended or self.camera.frames_in_flight() <= self._frames_in_flight

    def stats(self) -> SourceStats:
        """Return the camera's counts of frames, its mean rate and its lag since it started."""
        return self._cameras.stats()[self.name]

    def start(self) -> None:
        self.counts = self.camera.counts()  # which it may have taken over
        self._cameras.__enter__()
        self._thread.start()

    def stop(self) -> None:
        """Stop reading, and wait until the camera's last events have been passed on."""
        self._cameras.close()
        if self._thread.ident:
            self._thread.join()

    def _run(self) -> None:
        try:
            self._take_updates()
        except Exception as error:
            self._error = redacted(f"It stopped on {type(error).__name__}: {error}")
            log.error("Camera %r is down. %s", self.name, self._error)
            self._cameras.close()
            self._take_updates()  # its last events
        finally:
            self._has_ended = True

    def _take_updates(self) -> None:
        for update in self._cameras:
            self.counts = update.counts
            if update.frame:
                self.latest_picture = update
            if update.error is not None:
                self._note_error(redacted(str(update.error) or type(update.error).__name__))
            elif update.result:
                self.latest, self._error = update, None
                self.rates.add(engine_seconds(update.result))
                if self._logged_error:
                    self._logged_error = None
                    log.info("Camera %r is up again.", self.name)
            self._on_update(self.camera, update)

    def _note_error(self, message: str) -> None:
        """Record why the camera is down, and log it, though not for every frame or retry."""
        self._error = message
        is_due = time.monotonic() - self._logged_at >= _LOG_INTERVAL_S
        if message != self._logged_error and (is_due or self.camera.has_failed):
            self._logged_at, self._logged_error = time.monotonic(), message
            log.warning("Camera %r is down: %s", self.name, message)


def engine_seconds(result: Result) -> float:
    """Return the time that the engine took over a frame, waiting included."""
    timing = result.timing
    return timing.queued + timing.preprocess + timing.inference + timing.postprocess
