"""The backend for any Vulkan, Metal or Direct3D 12 card, through onnxruntime's WebGPU plugin."""

import threading

import onnxruntime as ort
import onnxruntime_ep_webgpu as plugin

from evo.backends.hardware import Hardware
from evo.backends.onnxruntime.provider import describe_adapter, list_adapters

_lock = threading.Lock()  # concurrent runs crash, even in different sessions


def find(kind: str) -> list[Hardware]:
    """Register the plugin, and list the devices that it offers."""
    provider = plugin.get_ep_name()
    if not list_adapters(provider):  # the host program may have registered it
        ort.register_execution_provider_library("evo-webgpu", plugin.get_library_path())
    return [describe_adapter(adapter, "WebGPU", _lock) for adapter in list_adapters(provider)]
