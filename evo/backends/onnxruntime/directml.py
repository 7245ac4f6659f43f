"""Any DirectX 12 card, through onnxruntime-directml."""

import functools
import threading

import onnxruntime as ort

from evo.backends.hardware import Hardware
from evo.backends.onnxruntime.provider import Provider, adapters, on_adapter

_NAME = "DmlExecutionProvider"
_lock = threading.Lock()  # DirectML allows one run at a time


def find(kind: str) -> list[Hardware]:
    return [
        Hardware(name, "DirectML", each.device.vendor_id, 1, functools.partial(_provider, each))
        for name, each in adapters(_NAME)
        if each.device.type == ort.OrtHardwareDeviceType.GPU
    ]


def _provider(adapter: ort.OrtEpDevice) -> Provider:
    return Provider(_NAME, on_adapter(adapter), _lock)
