"""Turns the flags of `evo serve` into a service."""

from evo.cli.camera_engines import with_trackers_engines
from evo.cli.engines import cameras_of, read_engines
from evo.cli.options import Flags
from evo.config.schema import read_events
from evo.serving.service import Service, Setup


def open_service(model: str | None, flags: Flags) -> Service:
    """Open a model, or a config's engines and cameras. The flags also apply to each reload."""

    def read_setup() -> Setup:
        spec = read_engines(model, flags)
        cameras, events = cameras_of(spec), read_events(spec.origin) if spec.origin else None
        return Setup(with_trackers_engines(spec, cameras.values()), cameras, events)

    return Service(read_setup)
