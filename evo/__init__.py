"""Evo runs vision models on streams of frames, over every device in the machine.

Names are imported on first use, so parsing a descriptor loads no runtime.
"""

import importlib
import os
from typing import TYPE_CHECKING

# These libraries report home unless told otherwise before they are imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")
os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

if TYPE_CHECKING:
    from evo.analysis.accuracy.evaluate import evaluate
    from evo.analysis.compare.engines import compare
    from evo.analysis.predict.estimate import estimate
    from evo.cameras.tracking.line import Line
    from evo.cameras.tracking.tracker import Tracker
    from evo.cameras.tracking.zone import Zone
    from evo.config.engines import load_config
    from evo.descriptors import DeviceDescriptor, RunMode, parse_devices, parse_run_mode
    from evo.engine.engine import Engine
    from evo.engine.result import Result
    from evo.engine.runtime import Runtime
    from evo.errors import (
        ConfigError,
        DescriptorError,
        DeviceError,
        EngineClosedError,
        EvoError,
        EvoWarning,
        FormatError,
        FrameError,
        ModelError,
        SimulatedDeviceWarning,
    )
    from evo.frames.frame import Frame
    from evo.frames.recipe import Preprocess
    from evo.frames.sources import open_source
    from evo.integrations.dropin.replacing import accelerate
    from evo.integrations.dropin.session import InferenceSession
    from evo.integrations.ray_engine import RayEngine
    from evo.integrations.supervision import to_supervision
    from evo.output.draw import draw
    from evo.pipeline import Pipeline
    from evo.precision.convert import convert
    from evo.tasks.classify import Classify
    from evo.tasks.detect import Detect
    from evo.tasks.embed import Embed
    from evo.tasks.oriented import DetectOriented
    from evo.tasks.pixel_map import PixelMap
    from evo.tasks.pose import Pose
    from evo.tasks.segment import Segment
    from evo.tasks.task import Matches, Task

__all__ = [
    "Classify",
    "ConfigError",
    "DescriptorError",
    "Detect",
    "DetectOriented",
    "DeviceDescriptor",
    "DeviceError",
    "Embed",
    "Engine",
    "EngineClosedError",
    "EvoError",
    "EvoWarning",
    "FormatError",
    "Frame",
    "FrameError",
    "InferenceSession",
    "Line",
    "Matches",
    "ModelError",
    "Pipeline",
    "PixelMap",
    "Pose",
    "Preprocess",
    "RayEngine",
    "Result",
    "RunMode",
    "Runtime",
    "Segment",
    "SimulatedDeviceWarning",
    "Task",
    "Tracker",
    "Zone",
    "accelerate",
    "compare",
    "convert",
    "draw",
    "estimate",
    "evaluate",
    "load_config",
    "open_source",
    "parse_devices",
    "parse_run_mode",
    "to_supervision",
]

_HOMES = {
    "Classify": "tasks.classify",
    "Detect": "tasks.detect",
    "DetectOriented": "tasks.oriented",
    "DeviceDescriptor": "descriptors",
    "Embed": "tasks.embed",
    "Engine": "engine.engine",
    "Frame": "frames.frame",
    "InferenceSession": "integrations.dropin.session",
    "Matches": "tasks.task",
    "Pipeline": "pipeline",
    "PixelMap": "tasks.pixel_map",
    "Pose": "tasks.pose",
    "Preprocess": "frames.recipe",
    "RayEngine": "integrations.ray_engine",
    "Result": "engine.result",
    "RunMode": "descriptors",
    "Runtime": "engine.runtime",
    "Segment": "tasks.segment",
    "Task": "tasks.task",
    "Line": "cameras.tracking.line",
    "Tracker": "cameras.tracking.tracker",
    "Zone": "cameras.tracking.zone",
    "accelerate": "integrations.dropin.replacing",
    "compare": "analysis.compare.engines",
    "evaluate": "analysis.accuracy.evaluate",
    "convert": "precision.convert",
    "draw": "output.draw",
    "estimate": "analysis.predict.estimate",
    "load_config": "config.engines",
    "open_source": "frames.sources",
    "parse_devices": "descriptors",
    "parse_run_mode": "descriptors",
    "to_supervision": "integrations.supervision",
} | {name: "errors" for name in __all__ if name.endswith(("Error", "Warning"))}

if not TYPE_CHECKING:  # hidden from type checkers, so that they still catch a misspelt name

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'evo' has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(f"evo.{_HOMES[name]}"), name)
        return value


def __dir__() -> list[str]:
    return list(__all__)
