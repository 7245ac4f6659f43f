"""The backend for NVIDIA's RTX cards, through the plugin provider of TensorRT for RTX."""

import functools
import os

import onnxruntime as ort

from evo.backends.hardware import NVIDIA, Hardware, ask_in_child
from evo.backends.onnxruntime.cuda import card_names
from evo.backends.onnxruntime.provider import Provider, list_plugin_adapters
from evo.errors import DeviceError


def find(kind: str) -> list[Hardware]:
    """List the cards that the plugin supports, in CUDA's order."""
    return [
        Hardware(name, "TensorRT", NVIDIA, 1, functools.partial(open_provider, number))
        for number, name in ask_in_child(_supported_cards)
    ]


def open_provider(number: int) -> Provider:
    """Return the backend for the card with this CUDA device number."""
    adapter = _adapters()[number]

    def configure(options: ort.SessionOptions, format: str) -> None:
        # A CUDA graph needs fixed shapes. The plugin rejects options that it does not know.
        options.add_provider_for_devices([adapter], {"enable_cuda_graph": "0"})

    precisions = {"I8": "I8 where a zero point is 0, and floats elsewhere"}
    # This variable is the only switch, and Evo does not set it: it would bind PyTorch too.
    if os.environ.get("NVIDIA_TF32_OVERRIDE") != "0":
        precisions["FP32"] = "TF32 (set NVIDIA_TF32_OVERRIDE=0 for full FP32)"
    return Provider(adapter.ep_name, configure, precisions=precisions)


def _supported_cards() -> list[tuple[int, str]]:
    """Return the CUDA number and the name of each card that the plugin offers."""
    names = card_names()
    if not names:  # the plugin cannot even be loaded without NVIDIA's driver
        return []
    numbers = sorted(_adapters())
    if not numbers:
        raise DeviceError(
            f"it does not offer the {names[0]}. It needs compute capability 8.6, 8.9, or 12.0 and "
            "later, and a driver for its version of CUDA. onnxruntime-gpu runs other cards"
        )
    return [(number, names[number]) for number in numbers]


def _adapters() -> dict[int, ort.OrtEpDevice]:
    """Register the plugin, which initialises CUDA, and return its devices by CUDA number."""
    import onnxruntime_ep_nv_tensorrt_rtx as plugin  # which loads 240 MB of libraries

    adapters = list_plugin_adapters(plugin)
    return {int(adapter.ep_metadata["device_id"]): adapter for adapter in adapters}
