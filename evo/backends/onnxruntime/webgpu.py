"""Any Vulkan, Metal or Direct3D 12 card, through onnxruntime's WebGPU plugin."""

import functools
import threading

import onnxruntime as ort
import onnxruntime_ep_webgpu as plugin

from evo.backends.hardware import Hardware
from evo.backends.onnxruntime.provider import Provider, adapters, on_adapter

_lock = threading.Lock()  # concurrent runs crash, even in different sessions


def find(kind: str) -> list[Hardware]:
    if not adapters(plugin.get_ep_name()):  # the host program may have registered it
        ort.register_execution_provider_library("evo-webgpu", plugin.get_library_path())
    return [
        Hardware(name, "WebGPU", each.device.vendor_id, 1, functools.partial(_provider, each))
        for name, each in adapters(plugin.get_ep_name())
    ]


def _provider(adapter: ort.OrtEpDevice) -> Provider:
    return Provider(plugin.get_ep_name(), on_adapter(adapter), _lock)
