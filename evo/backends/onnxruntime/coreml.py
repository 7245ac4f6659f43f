"""The backend for a Mac's GPU, through the CoreML provider in onnxruntime's macOS build."""

import onnxruntime as ort

from evo.backends.onnxruntime.provider import Provider
from evo.backends.selection.hardware import APPLE, Hardware

_PROVIDER = "CoreMLExecutionProvider"
# The older format and the Neural Engine would both compute FP32 in FP16.
_SETTINGS = {"ModelFormat": "MLProgram", "MLComputeUnits": "CPUAndGPU"}


def find(kind: str) -> list[Hardware]:
    """List the Mac's GPU, if onnxruntime has the CoreML provider."""
    if _PROVIDER not in ort.get_available_providers():
        return []
    provider = Provider(
        _PROVIDER,
        lambda options, format: [(_PROVIDER, _SETTINGS)],
        has_8_bit=False,
        reads_external_weights=False,  # some versions fail on them, or crash
    )
    return [Hardware("This Mac's GPU", "CoreML", APPLE, 1, lambda: provider)]
