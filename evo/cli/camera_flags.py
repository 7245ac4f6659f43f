"""Conversion of the command line's inputs and flags to cameras' settings."""

import dataclasses
import re

from evo._util import checks
from evo._util.text import redacted
from evo.cameras.settings import CameraSettings, Outlines
from evo.cameras.tracking.events import ANCHORS
from evo.cli.arguments import source_arguments
from evo.cli.engines import cameras_of
from evo.cli.inputs import Inputs
from evo.cli.options import CAMERAS, Flags, spelled
from evo.engine.spec import EngineSetSpec
from evo.errors import ConfigError

_EXAMPLES = {"zone": "table=200,150,600,150,600,432,200,432", "line": "gate=0,216,768,216"}


def first_camera_flag(flags: Flags) -> str | None:
    """Return one of the given flags that need a source's frames in order, or None."""
    return next((spelled(name) for name in CAMERAS.flags if flags.get(name)), None)


def cameras_of_inputs(inputs: Inputs, engine: str, flags: Flags) -> dict[str, CameraSettings]:
    """Return a camera for each video and stream on the command line."""
    if inputs.images:
        raise ConfigError(
            f"{first_camera_flag(flags) or '--events'} needs videos or cameras, but "
            f"{redacted(str(inputs.images[0]))} is a still image. For a folder of a video's "
            "frames, add a camera with that source and its fps to a config."
        )
    sources = {name: str(path) for name, path in inputs.videos.items()} | inputs.cameras
    return {
        name: _apply_flags(CameraSettings(source, name, engine), flags)
        for name, source in sources.items()
    }


def cameras_of_config(spec: EngineSetSpec, flags: Flags) -> dict[str, CameraSettings]:
    """Return the config's cameras, or those of the engine that --engine names."""
    path, engine = spec.origin, flags.get("engine")
    cameras = {name: _apply_flags(settings, flags) for name, settings in cameras_of(spec).items()}
    if not cameras:
        which = "" if engine is None else f" with the engine {engine!r}"
        raise ConfigError(
            f"Give at least one input: {path} has no cameras{which}, such as [cameras.door]."
        )
    return cameras


def _apply_flags(settings: CameraSettings, flags: Flags) -> CameraSettings:
    """Override a camera's settings. A zone or line redraws the one of the same name."""
    options = dict(settings.source_options) | source_arguments(flags)
    changed = dataclasses.replace(
        settings,
        source_options=tuple(sorted(options.items())),
        motion=flags.get("motion", settings.motion),
        track=flags.get("track", settings.track),
        zones=_merge_outlines(settings.zones, "zone", flags),
        lines=_merge_outlines(settings.lines, "line", flags),
        anchor=checks.choice("--track-anchor", flags.get("track_anchor", settings.anchor), ANCHORS),
    )
    if flags.get("track") is not False:
        return changed
    if changed.is_tracked:
        raise ConfigError("--no-track does not go with zones or lines, which need tracks.")
    return dataclasses.replace(changed, appearance=None, attributes=())


def _merge_outlines(configured: Outlines, kind: str, flags: Flags) -> Outlines:
    given = []
    for text in flags.get(kind, ()):
        name, _, coordinates = text.rpartition("=")
        try:
            numbers = [float(word) for word in re.findall(r"[^\s,;()\[\]]+", coordinates)]
            points = tuple(zip(numbers[::2], numbers[1::2], strict=True))
        except ValueError:
            raise ConfigError(
                f"--{kind} takes a name and pairs of x and y, in pixels or fractions, as in "
                f"{_EXAMPLES[kind]}, not {text!r}."
            ) from None
        given.append((name.strip() or kind, points))
    return (*(outline for outline in configured if outline[0] not in dict(given)), *given)
