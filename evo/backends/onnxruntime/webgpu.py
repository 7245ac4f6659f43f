"""The backend for any Vulkan, Metal or Direct3D 12 card, through onnxruntime's WebGPU plugin."""

from dataclasses import replace

import onnxruntime_ep_webgpu as plugin

from evo.backends.hardware import UNKNOWN_VENDOR, Hardware
from evo.backends.onnxruntime.provider import describe_adapter, is_discrete, list_plugin_adapters
from evo.backends.onnxruntime.run_lock import RunLock

_lock = RunLock()  # concurrent runs crash, even in different sessions


def find(kind: str) -> list[Hardware]:
    """Register the plugin, and list one device if it offers any.

    The plugin offers every card, but ignores which one a session asks for. It always takes the
    one that the system ranks as the fastest.
    """
    adapters = list_plugin_adapters(plugin)
    if not adapters:
        return []
    hardware = describe_adapter(adapters[0], "WebGPU", _lock, has_8_bit=False)
    if len(adapters) == 1:
        return [hardware]
    likely = [adapter for adapter in adapters if is_discrete(adapter)] or adapters
    is_one_vendor = all(adapter.device.vendor_id == hardware.vendor for adapter in likely)
    vendor = hardware.vendor if is_one_vendor else UNKNOWN_VENDOR
    return [replace(hardware, name=f"The system's choice of {len(adapters)} cards", vendor=vendor)]
