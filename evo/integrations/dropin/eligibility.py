"""Decides which sessions are left wholly to onnxruntime. Each check returns its reason, or None."""

import sys

import numpy as np
import onnxruntime as ort
from onnxruntime.capi import onnxruntime_pybind11_state as binding

from evo._util.text import listing
from evo.graph.quantisation import QUANTISED_OPERATORS
from evo.integrations.dropin.outline import Outline

_INTEGERS = [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
DTYPES = {"tensor(float)": "float32", "tensor(double)": "float64"} | {
    f"tensor({name})": name for name in ("bool", "float16", *_INTEGERS)
}
"""The types that compiled code may take and return, by onnxruntime's names for them."""

_IDLE_PROVIDER = "AzureExecutionProvider"  # it is always listed as available, and runs no node
_BUILT_IN_DOMAINS = {"", "ai.onnx", "ai.onnx.ml", "com.microsoft", "com.microsoft.nchwc"}
_RANDOM = ("Bernoulli", "Multinomial", "Random")
_DATA_FOLDER_KEY = "session.model_external_initializers_file_folder_path"
_EMPTY_MODEL = b"\x08\x07\x3a\x00\x42\x02\x10\x0d"  # IR version 7, an empty graph, opset 13


def objection_to_session(session: ort.InferenceSession) -> str | None:
    """Check what the session itself shows."""
    options = session.get_session_options()
    if sys.platform == "win32":
        return "The compiler does not run on Windows."
    if getattr(sys, "frozen", False):
        return "A frozen program has no Python in which to run the compiler."
    if others := {*session.get_providers()} - {"CPUExecutionProvider", _IDLE_PROVIDER}:
        return f"It runs on {listing(sorted(others), 'and')}."
    if options.enable_profiling:
        return "Its options ask for onnxruntime's profile."
    if options.use_deterministic_compute:
        return "Its options ask for deterministic results, and compiled code rounds differently."
    for value in *session.get_inputs(), *session.get_outputs():
        if value.type not in DTYPES:
            return f"{value.name!r} is a {value.type}."
    return None if session.get_inputs() else "It has no inputs."


def objection_to_model(outline: Outline, format: str) -> str | None:
    """Check the model's operators."""
    if custom := outline.domains - _BUILT_IN_DOMAINS:
        return f"It has custom operators, of {listing(sorted(custom), 'and')}."
    if any(name.startswith(_RANDOM) for name in outline.operators):
        return "It draws random numbers."
    if format != "I8" and any(name.startswith(QUANTISED_OPERATORS) for name in outline.operators):
        return "It is quantised, and its code would round differently. Format I8 allows that."
    return None


def objection_to_options(options: ort.SessionOptions, outline: Outline) -> str | None:
    """Check that the options put no other weights in place of the file's.

    Options cannot be asked which weights they hold, but refuse to take a name twice. They cannot
    be copied either, except by a session, which does nothing until it is initialised.
    """
    copy = binding.InferenceSession(options, _EMPTY_MODEL, False, False).session_options
    names, files = list(outline.constants), list(outline.external_files)
    value = ort.OrtValue.ortvalue_from_numpy(np.zeros(1, np.float32))
    try:
        for name in names:
            copy.add_initializer(name, value)
        copy.add_external_initializers(names, [value] * len(names))
        for name in files:
            copy.add_external_initializers_from_files_in_memory([name], [b"?"], [1])
    except RuntimeError:
        return "Its options override some of its weights."
    return "Its options move its external data." if files and _has_data_folder(options) else None


def _has_data_folder(options: ort.SessionOptions) -> bool:
    try:
        return bool(options.get_session_config_entry(_DATA_FOLDER_KEY))
    except RuntimeError:
        return False
