"""The backend for any DirectX 12 card, through onnxruntime-directml."""

import threading

import onnxruntime as ort

from evo.backends.hardware import Hardware
from evo.backends.onnxruntime.provider import describe_adapter, list_adapters

_PROVIDER = "DmlExecutionProvider"
_lock = threading.Lock()  # DirectML allows one run at a time


def find(kind: str) -> list[Hardware]:
    """List the GPUs that the DirectML provider offers."""
    return [
        describe_adapter(adapter, "DirectML", _lock)
        for adapter in list_adapters(_PROVIDER)
        if adapter.device.type == ort.OrtHardwareDeviceType.GPU
    ]
