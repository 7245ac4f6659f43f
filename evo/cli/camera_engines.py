"""The engines that cameras need, of which --engine names only the one that runs their frames."""

from collections.abc import Iterable
from dataclasses import replace

from evo.cameras.settings import CameraSettings
from evo.config.schema import read_config
from evo.engine.spec import EngineSetSpec


def with_trackers_engines(spec: EngineSetSpec, cameras: Iterable[CameraSettings]) -> EngineSetSpec:
    """Add the engines that the cameras' trackers run on crops, as the config states them."""
    missing = [name for each in cameras for name in each.engine_names if name not in spec.engines]
    if not (missing and spec.origin):
        return spec
    stated = read_config(spec.origin, spec.runtime).engines
    return replace(spec, engines={**spec.engines, **{name: stated[name] for name in missing}})
