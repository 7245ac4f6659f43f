"""The backend for any Vulkan, Metal or Direct3D 12 card, through onnxruntime's WebGPU plugin."""

from dataclasses import replace

import onnxruntime as ort
import onnxruntime_ep_webgpu as plugin

from evo.backends.onnxruntime.provider import describe_adapter, is_discrete, list_plugin_adapters
from evo.backends.onnxruntime.run_lock import RunLock
from evo.backends.selection import cards
from evo.backends.selection.hardware import UNKNOWN_VENDOR, Hardware, ask_in_child
from evo.backends.smoke_test import run_smoke_test
from evo.errors import DeviceError

_lock = RunLock()  # concurrent runs crash, even in different sessions


def find(kind: str) -> list[Hardware]:
    """Register the plugin, and list one device if it offers any.

    The plugin offers every card, but ignores which one a session asks for. It always takes the
    one that the system ranks as the fastest. It also offers what may be no GPU at all, such as a
    virtual machine's display, which counts only if a model runs on it.
    """
    offered = list_plugin_adapters(plugin)
    adapters = [adapter for adapter in offered if _is_card(adapter)]
    if not adapters:
        if not (offered and _works()):
            return []
        adapters = offered[:1]
    hardware = describe_adapter(adapters[0], "WebGPU", _lock, has_8_bit=False)
    if len(adapters) == 1:
        return [hardware]
    likely = [adapter for adapter in adapters if is_discrete(adapter)] or adapters
    is_one_vendor = all(adapter.device.vendor_id == hardware.vendor for adapter in likely)
    vendor = hardware.vendor if is_one_vendor else UNKNOWN_VENDOR
    return [replace(hardware, name=f"The system's choice of {len(adapters)} cards", vendor=vendor)]


def _is_card(adapter: ort.OrtEpDevice) -> bool:
    """Return whether an adapter is surely a GPU that this process is meant to use."""
    device = adapter.device
    address = device.metadata.get("pci_bus_id")
    is_gpu = device.type == ort.OrtHardwareDeviceType.GPU and device.vendor_id in cards.MAKERS
    return is_gpu and not (address and cards.is_withheld(address))


def _works() -> bool:
    """Try the plugin in a child process, since that starts a driver, which may crash."""
    try:
        return ask_in_child(_runs_a_model)
    except DeviceError:
        return False


def _runs_a_model() -> bool:
    return any(
        run_smoke_test(describe_adapter(adapter, "WebGPU", _lock).open(), "FP32") is None
        for adapter in list_plugin_adapters(plugin)[:1]
    )
