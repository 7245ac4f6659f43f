"""The settings with which Evo uses onnxruntime."""

from pathlib import Path
from typing import TypeAlias

import onnxruntime as ort

Level: TypeAlias = ort.GraphOptimizationLevel
_FATAL_ONLY = 4  # onnxruntime would print each error that it also raises


def session_options(threads: int, level: Level) -> ort.SessionOptions:
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.graph_optimization_level = level
    options.log_severity_level = _FATAL_ONLY
    # Spin between a frame's layers, which is fastest, but never between frames.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # Without VNNI, full-range 8-bit weights would saturate; this runs them on a safe kernel.
    options.add_session_config_entry("session.x64quantprecision", "1")
    return options


def cpu_session(model: Path | bytes, options: ort.SessionOptions) -> ort.InferenceSession:
    """Whatever other providers the installed build has."""
    return ort.InferenceSession(model, options, ["CPUExecutionProvider"], enable_fallback=0)


def run_options() -> ort.RunOptions:
    options = ort.RunOptions()
    options.log_severity_level = _FATAL_ONLY
    return options
