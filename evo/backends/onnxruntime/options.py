"""The settings with which Evo uses onnxruntime."""

from pathlib import Path
from typing import TypeAlias

import onnxruntime as ort

Level: TypeAlias = ort.GraphOptimizationLevel
_FATAL_ONLY = 4  # onnxruntime would print each error that it also raises


def session_options(threads: int, level: Level, exact_8_bit: bool = True) -> ort.SessionOptions:
    """`exact_8_bit` keeps full-range 8-bit weights from saturating on a CPU without VNNI.

    onnxruntime cannot load some models with it, such as one whose nodes share an 8-bit constant.
    """
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.graph_optimization_level = level
    options.log_severity_level = _FATAL_ONLY
    # Spin between a frame's layers, which is fastest, but never between frames.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.add_session_config_entry("session.x64quantprecision", str(int(exact_8_bit)))
    return options


def cpu_session(model: Path | bytes, options: ort.SessionOptions) -> ort.InferenceSession:
    """Whatever other providers the installed build has."""
    return ort.InferenceSession(model, options, ["CPUExecutionProvider"], enable_fallback=0)


def run_options() -> ort.RunOptions:
    options = ort.RunOptions()
    options.log_severity_level = _FATAL_ONLY
    return options
