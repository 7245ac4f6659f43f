"""The backend for any DirectX 12 card, through onnxruntime-directml."""

import onnxruntime as ort

from evo.backends.onnxruntime.provider import describe_adapter, list_adapters
from evo.backends.onnxruntime.run_lock import RunLock
from evo.backends.selection.hardware import Hardware

_PROVIDER = "DmlExecutionProvider"
_lock = RunLock()  # DirectML allows one run at a time


def find(kind: str) -> list[Hardware]:
    """List the GPUs that the DirectML provider offers."""
    if _PROVIDER not in ort.get_available_providers():
        return []
    return [
        describe_adapter(adapter, "DirectML", _lock)
        for adapter in list_adapters(_PROVIDER)
        if adapter.device.type == ort.OrtHardwareDeviceType.GPU
    ]
