"""The backend for NVIDIA's cards, through onnxruntime-gpu."""

import ctypes
import functools
import sys
from typing import Any

import onnxruntime as ort

from evo.backends.hardware import NVIDIA, Hardware
from evo.backends.onnxruntime.provider import Provider

_PROVIDER = "CUDAExecutionProvider"
_STREAMS = 2  # one frame is copied while another computes


def find(kind: str) -> list[Hardware]:
    """List the CUDA cards, if onnxruntime has the CUDA provider."""
    if _PROVIDER not in ort.get_available_providers():
        return []
    return [
        Hardware(name, "CUDA", NVIDIA, _STREAMS, functools.partial(open_provider, number))
        for number, name in enumerate(_card_names())
    ]


def open_provider(number: int) -> Provider:
    """Return the backend for the card with this CUDA device number."""

    def configure(options: ort.SessionOptions) -> list[Any]:
        # By default, FP32 products would keep only 10 bits of each factor.
        return [(_PROVIDER, {"device_id": number, "use_tf32": 0})]

    if _PROVIDER in ort.get_available_providers():
        ort.preload_dlls()  # finds the CUDA and cuDNN that pip installed
    return Provider(_PROVIDER, configure)


def _card_names() -> list[str]:
    """Ask the driver for its cards, which it numbers as the provider does.

    Both obey CUDA_VISIBLE_DEVICES.
    """
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return []
    count, card, name = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(256)
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return []
    names = []
    for number in range(count.value):
        driver.cuDeviceGet(ctypes.byref(card), number)
        driver.cuDeviceGetName(name, len(name), card)
        names.append(name.value.decode(errors="replace"))
    return names
