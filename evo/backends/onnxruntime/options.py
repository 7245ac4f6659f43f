"""Creates onnxruntime's sessions and options with Evo's settings."""

from pathlib import Path
from typing import TypeAlias

import onnxruntime as ort
from onnxruntime.capi import onnxruntime_inference_collection as original

from evo.backends.failures import is_out_of_memory

Level: TypeAlias = ort.GraphOptimizationLevel
_CPU = "CPUExecutionProvider"
_FATAL_ONLY = 4  # onnxruntime would print each error that it also raises


def session_options(threads: int, level: Level, exact_8_bit: bool = True) -> ort.SessionOptions:
    """Return the options for a session with this many threads.

    `exact_8_bit` keeps full-range 8-bit weights from saturating on a CPU without VNNI.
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
    """Create a session on the CPU alone, whatever other providers are installed.

    Running out of memory raises MemoryError, so that it is not cached as a fault of the graph.
    """
    try:
        # `evo.accelerate` replaces the class that `ort` names.
        return original.InferenceSession(model, options, [_CPU], enable_fallback=0)
    except Exception as error:  # onnxruntime's errors derive from Exception alone
        if is_out_of_memory(error):
            raise MemoryError(str(error)) from None
        raise


def run_options() -> ort.RunOptions:
    """Return the options for one run. Setting their `terminate` stops it."""
    options = ort.RunOptions()
    options.log_severity_level = _FATAL_ONLY
    return options
