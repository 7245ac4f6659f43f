"""The backend for NVIDIA's RTX cards, through the plugin provider of TensorRT for RTX."""

import functools
import os

import onnxruntime as ort

from evo.backends.onnxruntime.cuda import card_names
from evo.backends.onnxruntime.provider import Provider, list_plugin_adapters
from evo.backends.selection.hardware import NVIDIA, Hardware, ask_in_child
from evo.errors import DeviceError


def find(kind: str) -> list[Hardware]:
    """List the cards that the plugin supports."""
    return [
        Hardware(name, "TensorRT", NVIDIA, 1, functools.partial(open_provider, number))
        for number, name in enumerate(ask_in_child(_supported_cards))
    ]


def open_provider(number: int) -> Provider:
    """Return the backend for the card at this position in the plugin's list."""
    # This variable is the only way to keep FP32 from being computed with 10 bits.
    forbids_tf32 = os.environ.setdefault("NVIDIA_TF32_OVERRIDE", "0") == "0"
    adapter = _adapters()[number]

    def configure(options: ort.SessionOptions, format: str) -> None:
        # A CUDA graph needs fixed shapes. The plugin rejects options that it does not know.
        options.add_provider_for_devices([adapter], {"enable_cuda_graph": "0"})

    precisions = {"I8": "I8 where a zero point is 0, and floats elsewhere"}
    if not forbids_tf32:
        precisions["FP32"] = "TF32 (set NVIDIA_TF32_OVERRIDE=0 for full FP32)"
    return Provider(adapter.ep_name, configure, precisions=precisions)


def _supported_cards() -> list[str]:
    """Return the name of each card that the plugin offers, of those that CUDA shows."""
    names = card_names()
    if not names:  # the plugin cannot even be loaded without NVIDIA's driver
        return []
    adapters = _adapters()
    if not adapters:
        raise DeviceError(
            f"it does not offer the {names[0]}. It needs compute capability 8.6, 8.9, or 12.0 and "
            "later, and a driver for its version of CUDA. onnxruntime-gpu runs other cards"
        )
    if len(set(names)) == 1:
        return names[:1] * len(adapters)
    # The plugin does not say which of CUDA's cards each is, and only Windows names them.
    return [
        metadata.get("Description") or f"NVIDIA's card at {metadata.get('pci_bus_id')}"
        for metadata in (adapter.device.metadata for adapter in adapters)
    ]


def _adapters() -> list[ort.OrtEpDevice]:
    """Register the plugin, which initialises CUDA, and list its devices."""
    import onnxruntime_ep_nv_tensorrt_rtx as plugin  # which loads 240 MB of libraries

    return list_plugin_adapters(plugin)
